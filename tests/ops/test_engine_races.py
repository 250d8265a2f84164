"""The engine's own source, under ThreadSanitizer."""

import os
import subprocess

import pytest
import torch

from tests.support import engine
from tests.support.programs import RandomProgram, encoder, offsets_of, random_network
from vitfast import ops
from vitfast.ops import steps as s
from vitfast.ops._program import assembler

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    sources = [*engine.SOURCES, engine.CSRC / "cpu/engine/run.cpp", engine.HERE / "replay.cpp"]
    path = tmp_path_factory.mktemp("engine") / "replay"
    program = engine.build(path, sources, "-Og -g1 -fsanitize=thread", "-fsanitize=thread")

    def run(*arguments):
        env = os.environ | {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
        return subprocess.run([program, *map(str, arguments)], env=env, capture_output=True, timeout=300)

    return run


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Where a call is recorded. It takes every thread, however little work it is."""
    monkeypatch.setattr(assembler, "THREAD_WORK", 1)
    return tmp_path / "call"


@pytest.fixture
def check(replay, call):
    def run(steps, result, batch, threads):
        expected = engine.record(call, steps, result, batch).numpy().tobytes()
        for count in threads:
            found = replay(call, count)
            assert (found.returncode, found.stderr.decode()) == (0, "")
            assert found.stdout == expected

    return run


def tokens(*lengths):
    return s.Batch({"x0": torch.randn(sum(lengths), 64)}, len(lengths), offsets_of(lengths))


@pytest.mark.parametrize("seed", range(24))
def test_a_random_program(check, seed):
    case = RandomProgram(seed, (*ops.PRECISIONS, torch.float32)[: 3 + seed % 2])
    check(case.steps, case.result, case.batch, (2, 3, [4, 6, 16, 64][seed % 4]))


@pytest.mark.parametrize("seed", range(6))
def test_random_convolutions(check, seed):
    check(*random_network(seed, ops.PRECISIONS[seed % 3])[:3], (2, 5))


@pytest.mark.parametrize("lengths", [[70] * 9, [8] * 100], ids=["shared", "side by side"])
def test_several_passes(check, lengths):
    check(encoder(precision="int8"), "out", tokens(*lengths), [2])


def test_tiles_from_the_counter(check):
    check(encoder(hidden=1024, precision="int8"), "out", tokens(1100), [2])


def test_decoding(check):
    stored = s.Stored(*torch.randn(2, 2, 3, 2, 10, 32), 5)
    check(encoder(2), "out", tokens(2, 2, 2)._replace(stored=stored), (2, 5))


@pytest.mark.parametrize("precision", ops.PRECISIONS)
def test_a_layer_races_without_any_one_of_its_barriers(replay, call, precision):
    steps = encoder(width=96, precision=precision)
    engine.record(call, steps, "out", s.Batch({"x0": torch.randn(12, 96)}, 1))
    with engine.TARGET.active():
        instructions = assembler.Assembly(steps, "out", {"x0": 96}, lambda tensor: tensor).instructions
    barriers = [index for index, instruction in enumerate(instructions) if index and instruction.wait]
    assert len(barriers) >= 7
    for index in barriers:
        assert b"ThreadSanitizer: data race" in replay(call, 2, index).stderr, instructions[index].kind
