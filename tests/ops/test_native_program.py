"""The native interpreter, against what each step means."""

import copy
import itertools
import math
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import vitfast
from tests.support import amx
from tests.support.programs import (
    RandomProgram,
    dense,
    encoder,
    exactly,
    network_exactly,
    offsets_of,
    random_network,
)
from tests.support.targets import CPU_TARGETS
from vitfast import ops
from vitfast.nn import run_by_ops
from vitfast.ops import steps as s
from vitfast.ops._program import assembler
from vitfast.ops._program.schedule import Reach


@pytest.fixture(params=CPU_TARGETS)
def cpu(request, fences):
    with request.param.active():
        yield request.param


@pytest.fixture
def on_threads(monkeypatch):
    """Runs a program on so many threads, however little work it is."""
    monkeypatch.setattr(assembler, "THREAD_WORK", 1)

    def run(count, program, batch):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: count)
            return program(batch, torch.float32)

    return run


def batch_of(tokens, lengths=None, **fields):
    lengths = [len(tokens)] if lengths is None else lengths
    return s.Batch({"x0": tokens}, len(lengths), offsets_of(lengths), **fields)


def run(steps, batch, dtype=torch.float32):
    return ops.NativeProgram(steps, "out")(batch, dtype)


def assert_near(found, exact, tolerance):
    """Here and there a value rounds the other way, and the difference spreads."""
    assert found.shape == exact.shape
    assert (found - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_on_both_interpreters_and_any_number_of_threads(cpu, on_threads, seed):
    case = RandomProgram(seed, [(None,), (None, torch.float32)][seed % 2])
    program = ops.NativeProgram(case.steps, case.result)
    found = on_threads(1, program, case.batch)
    torch.testing.assert_close(found, exactly(case.steps, case.result, case.batch), atol=5e-5, rtol=1e-5)
    torch.testing.assert_close(found, run_by_ops(case.steps, case.result, case.batch), atol=5e-5, rtol=1e-5)
    for count in (2, 3, [4, 6, 16, 64][seed % 4]):
        assert torch.equal(on_threads(count, program, case.batch), found)


@pytest.mark.parametrize("cpu", [*CPU_TARGETS, *amx.TARGETS], indirect=True)
@pytest.mark.parametrize("seed", range(12, 20))
def test_a_random_program_in_mixed_precisions(cpu, on_threads, seed):
    case = RandomProgram(seed, [("bfloat16", "int8"), (*ops.PRECISIONS, torch.bfloat16)][seed % 2])
    program = ops.NativeProgram(case.steps, case.result)
    found = on_threads(1, program, case.batch)
    assert_near(found, exactly(case.steps, case.result, case.batch), 0.015)
    assert torch.equal(on_threads(2 + seed % 5, program, case.batch), found)


@pytest.mark.parametrize(
    ("seed", "precision"), [*enumerate([None] * 8 + ["bfloat16", "int8", "int8", "bfloat16"])]
)
def test_random_convolutions(cpu, on_threads, seed, precision):
    steps, result, batch, weights = random_network(seed, precision)
    program, exact = ops.NativeProgram(steps, result), network_exactly(steps, result, batch, weights)
    found = on_threads(1, program, batch)
    assert program.grid(*batch.grid or (1, 1)) == exact.shape[1:3]
    if precision is None:
        torch.testing.assert_close(found, exact.flatten(0, 2), atol=5e-5, rtol=1e-5)
    else:  # against weights that are not rounded
        assert_near(found, exact.flatten(0, 2), 0.03)
    for count in (2, 7):
        assert torch.equal(on_threads(count, program, batch), found)


@pytest.mark.parametrize("precision", ops.PRECISIONS)
@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_a_resnext_block_on_regions_with_dead_channels(cpu, on_threads, width, precision):
    steps, weights, channels = [s.RoiAlign(("0",), "map", "boxes", 7, 0, relu=True)], {}, 4 * width
    for size, stride, groups in (3, 2, 4), (1, 1, 1), (3, 1, 4), (1, 1, 1):
        weight = torch.randn(channels, channels // groups, size, size) * (2 * groups / channels) ** 0.5 / size
        weights[kernel := ops.PackedKernel(weight, groups, precision)] = weight
        names, bias = ((str(len(steps)),), str(len(steps) - 1)), torch.randn(channels)
        steps.append(s.Convolution(*names, kernel, bias, stride, size // 2, relu=True))
    boxes = torch.cat([torch.zeros(9, 1), 3 * torch.rand(9, 2), 3 + 9 * torch.rand(9, 2)], 1)
    batch = s.Batch({"map": torch.randn(1, 9, 11, channels) + torch.randn(channels), "boxes": boxes}, 9)
    found = on_threads(1, program := ops.NativeProgram(steps, "4"), batch)
    assert_near(found, network_exactly(steps, "4", batch, weights).flatten(0, 2), 0.02 if precision else 1e-6)
    assert torch.equal(on_threads(3, program, batch), found)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_leaving_zeros_out_changes_no_bit(cpu, precision):
    kernel, x = ops.PackedKernel(torch.randn(70, 300, 1, 1), 1, precision), torch.randn(75, 300)
    x = (x + 3 * torch.randn(300) - 1).relu().index_fill(0, torch.arange(16, 40), 0)
    batch = s.Batch({"x": x}, 1, grid=(5, 15))
    whole = run([s.Product(("out",), "x", (s.Dense(kernel.matrix),))], batch)
    assert torch.equal(run([s.Convolution(("out",), "x", kernel)], batch), whole)


@pytest.mark.parametrize("precision", [*ops.PRECISIONS, torch.float32])
def test_a_sequences_bits_depend_neither_on_its_batch_nor_on_threads(cpu, on_threads, precision):
    program = ops.NativeProgram(encoder(precision=precision), "out")
    lengths = [30, 7, 7, 0, 60, *[41] * 20]
    tokens = torch.randn(sum(lengths), 64)
    tokens[30], tokens[37:44] = math.nan, 0
    alone = torch.cat([on_threads(1, program, batch_of(part)) for part in tokens.split(lengths)])
    assert alone.isnan().all(1).nonzero()[:, 0].tolist() == list(range(30, 37))
    assert (~alone.isfinite()).sum() == 7 * 64
    for count in (1, 2, 3):  # two take passes of their own, and three share each pass
        found = on_threads(count, program, batch_of(tokens, lengths))
        torch.testing.assert_close(found, alone, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("precisions", [(None, torch.float32), ("bfloat16", torch.bfloat16)])
def test_plain_weights_give_what_packed_ones_do(cpu, precisions):
    def encoded(precision):
        torch.manual_seed(0)
        steps = encoder(2, width=70, head_width=14, precision=precision)
        return run(steps, batch_of(torch.randn(126, 70), [5, 120, 1]))

    torch.testing.assert_close(*map(encoded, precisions), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("precision", ops.PRECISIONS)
def test_many_sequences_of_which_some_are_empty_or_have_no_chosen_row(on_threads, precision):
    torch.manual_seed(0)
    lengths = [0, *torch.randint(40, (90,)).tolist(), 0]
    counts = [min(length, index % 3) for index, length in enumerate(lengths)]
    rows = [
        first + row for first, count in zip(offsets_of(lengths), counts, strict=False) for row in range(count)
    ]
    steps = encoder(precision=precision)
    steps[1:3] = [
        s.Pick(("picked q",), "q0"),
        s.Pick(("picked x",), "x0"),
        steps[1]._replace(q="picked q"),
        steps[2]._replace(residual="picked x"),
    ]
    fields = {"chosen": torch.stack(rows).long(), "chosen_offsets": offsets_of(counts)}
    batch = batch_of(torch.randn(sum(lengths), 64), lengths, mask=torch.randn(92, 1, 1, 40), **fields)
    program = ops.NativeProgram(steps, "out")
    found = on_threads(1, program, batch)
    assert_near(found, exactly(steps, "out", batch), 0.015 if precision else 1e-5)
    for count in (3, 8):
        assert torch.equal(on_threads(count, program, batch), found)


def test_decoding_with_a_cache_gives_what_a_causal_pass_does(cpu, on_threads):
    steps, tokens, cache = encoder(2), torch.randn(3, 9, 64), torch.full((2, 2, 3, 2, 10, 32), math.nan)
    mask = torch.ones(9, 9, dtype=torch.bool).tril()[None, None]
    program, parts = ops.NativeProgram(steps, "out"), []
    for first, end in itertools.pairwise([0, 5, 6, 8, 9]):
        inputs, stored = {"x0": tokens[:, first:end].flatten(0, 1)}, s.Stored(*cache, first)
        batch = s.Batch(inputs, 3, mask=mask[:, :, first:end, :end], stored=stored)
        parts.append(on_threads(3, program, batch).view(3, -1, 64))
    expected = exactly(steps, "out", batch_of(tokens.flatten(0, 1), [9] * 3, mask=mask))
    torch.testing.assert_close(torch.cat(parts, 1).flatten(0, 1), expected, atol=5e-5, rtol=1e-5)
    assert cache[..., :9, :].isfinite().all()
    assert cache[..., 9, :].isnan().all()


def test_strided_bf16_tokens_and_no_tokens(cpu):
    steps, tokens = encoder(), torch.randn(64, 7).bfloat16().T
    assert torch.equal(
        run(steps, batch_of(tokens), tokens.dtype), run(steps, batch_of(tokens.float())).bfloat16()
    )
    assert run(steps, batch_of(tokens[:0], [])).shape == run(steps, batch_of(tokens[:0])).shape == (0, 64)


@pytest.mark.parametrize(("precision", "waits", "slots"), [(None, 5, 3), ("int8", 7, 5)])
def test_a_layer_has_few_barriers_and_no_memory_of_its_own(precision, waits, slots):
    def plan(layers):
        assembly = assembler.Assembly(encoder(layers, precision=precision), "out", {"x0": 64}, lambda t: t)
        found = [instruction.wait for instruction in assembly.instructions]
        return torch.tensor([found.count(Reach.TEAM), found.count(Reach.CREW), len(assembly.slots)])

    assert plan(3)[2] == slots
    assert (plan(3) - plan(2)).tolist() == [2, waits, 0]


def test_weights_in_an_arena_are_those_outside_it_and_each_is_saved_alone():
    weights, arena = torch.randn(3, 500, 600), ops.Arena(2_500_000)  # which has room for two
    packed = [ops.PackedWeight(weight, _arena=arena).operand.values for weight in weights]
    del arena
    assert packed[1].data_ptr() == packed[0].data_ptr() + packed[0].nbytes
    for weight, values in zip(weights, packed, strict=True):
        assert torch.equal(values, ops.PackedWeight(weight).operand.values)
        assert values.untyped_storage().nbytes() == values.nbytes


def one_product():
    weight = torch.nn.Parameter(torch.randn(96, 64))
    return weight, ops.NativeProgram([s.Product(("out",), "x0", (s.Dense(weight),), gated=True)], "out")


def test_it_follows_a_tensor_that_moves_and_keeps_no_old_memory():
    (weight, program), batch = one_product(), batch_of(torch.randn(5, 64))
    before, old = program(batch, torch.float32), weakref.ref(weight.untyped_storage())
    weight.data = (2 * weight.data).T.contiguous().T
    assert old() is None
    torch.testing.assert_close(program(batch, torch.float32), 4 * before)
    weight.data.zero_()
    assert not program(batch, torch.float32).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: setattr(weight, "data", weight.data.bfloat16()),
        lambda weight: setattr(weight, "data", weight.data[:48]),
        lambda weight: weight.untyped_storage().resize_(0),
        lambda weight: weight.untyped_storage().resize_(64),
    ],
)
def test_a_tensor_that_no_longer_fits_makes_it_stale(change):
    (weight, program), batch = one_product(), batch_of(torch.randn(5, 64))
    program(batch, torch.float32)
    change(weight)
    with pytest.raises(ops.StaleProgram):
        program(batch, torch.float32)


def test_calls_from_several_threads_while_a_weight_moves():
    steps, done = encoder(hidden=2048, precision=torch.float32), threading.Event()
    program, weight = ops.NativeProgram(steps, "out"), steps[4].weights[0].weight
    batches = [batch_of(torch.randn(length, 64)) for length in range(1, 120, 5)]
    expected = [program(batch, torch.float32) for batch in batches]

    def move():
        while not done.wait(0.001):
            weight.data = weight.data.clone()
            torch.full_like(weight, math.nan)  # where it has just been

    with ThreadPoolExecutor(4) as pool:
        pool.submit(move)
        try:
            found = list(pool.map(lambda batch: program(batch, torch.float32), batches))
        finally:
            done.set()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


HARDSHIPS = """
import os, resource, signal, psutil, pytest, torch
from tests.ops.test_native_program import batch_of, encoder, exactly, ops

torch.set_num_threads(6)  # more than OpenMP grants
steps, batch, process = encoder(hidden=4096), batch_of(torch.randn(100, 64)), psutil.Process()
program = ops.NativeProgram(steps, "out")
before = program(batch, torch.float32)
torch.testing.assert_close(before, exactly(steps, "out", batch), atol=5e-5, rtol=1e-5)

if not os.fork():
    signal.alarm(60)
    os._exit(not torch.equal(program(batch, torch.float32), before))
assert os.wait()[1] == 0

resident = process.memory_info().rss
program(batch_of(torch.zeros(1, 64).expand(4000, -1)), torch.float32)  # in 65 MB
assert process.memory_info().rss - resident < 30e6

signal.signal(signal.SIGALRM, signal.default_int_handler)
endless = ops.NativeProgram(encoder(2, hidden=16384), "out")
for length in (1, 20_000):  # passes that threads take alone, and that they share. Each would take minutes
    many = batch_of(torch.zeros(1, 64).expand(4_000_000, -1), [length] * (4_000_000 // length))
    signal.setitimer(signal.ITIMER_REAL, 1)
    with pytest.raises(KeyboardInterrupt):
        endless(many, torch.bfloat16)

resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**29, -1))
with pytest.raises(MemoryError):
    program(batch_of(torch.zeros(1, 64).expand(200_000, -1)), torch.float32)
assert torch.equal(program(batch, torch.float32), before)
"""


@pytest.mark.slow
def test_few_threads_a_fork_a_huge_call_an_interrupt_and_a_failed_allocation():
    env = os.environ | {"OMP_THREAD_LIMIT": "2"}
    subprocess.run([sys.executable, "-c", HARDSHIPS], env=env, check=True, timeout=120)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": {}}, "no input 'x0'"),
        ({"inputs": {"x0": torch.ones(6, 63)}}, "must have shape"),
        ({"inputs": {"x0": torch.ones(6, 1, 64)}}, "matrix"),
        ({"inputs": {"x0": torch.ones(6, 64).double()}}, "dtype"),
        ({"inputs": {"x0": torch.ones(6, 64, device="meta")}}, "CPU"),
        *(({"offsets": value}, "offsets") for value in (ints(0, 3, 7), ints(1, 3, 6), ints(0, 8, 6), ints())),
        ({"offsets": ints(0, 3, 6).long()}, "offsets"),
        ({"offsets": None, "sequences": 4}, "as many rows"),
        ({"sequences": -1}, "negative"),
        *(
            ({"mask": torch.ones(shape)}, "mask")
            for shape in ((2, 1, 3, 2), (3, 1, 1, 3), (3, 3), (1, 3, 1, 3))
        ),
        ({"bias": torch.ones(1, 2, 2, 3)}, "bias must"),
        ({"chosen": None}, "chosen rows must"),
        ({"chosen": ints(3, 4).long()}, "own sequence"),
        ({"chosen": ints(0, 3)}, "int64"),
        ({"chosen_offsets": ints(0, 2)}, "offsets"),
        ({"stored": s.Stored(*torch.ones(2, 1, 2, 2, 4, 32), 2)}, "no room"),
        ({"stored": s.Stored(torch.ones(1, 2, 2, 4, 32), None, 0)}, "cache must be"),
        ({"stored": s.Stored(*torch.ones(2, 1, 1, 2, 4, 32), 0)}, "cache must be"),
        ({"stored": s.Stored(*torch.ones(2, 0, 2, 2, 4, 32), 0)}, "cache must be"),
        ({"stored": s.Stored(*torch.ones(2, 1, 2, 2, 4, 32), 0), "offsets": ints(0, 2, 6)}, "one length"),
    ],
)
def test_a_wrong_batch_is_an_error(fields, message):
    program = ops.NativeProgram([*encoder(), s.Pick(("picked",), "out")], "picked")
    batch = batch_of(torch.ones(6, 64), [3, 3], chosen=ints(0, 3).long())
    with pytest.raises((TypeError, ValueError), match=message):
        program(batch._replace(**fields), torch.float32)


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_id_outside_its_table_is_an_index_error(wrong):
    with pytest.raises(IndexError, match="index out of range"):
        run([s.Embed(("out",), ("x0",), (torch.ones(5, 8),), (None,))], batch_of(torch.tensor([0, wrong])))


@pytest.mark.parametrize(
    "box", [[2, 0, 0, 1, 1], [-1, 0, 0, 1, 1], [0, 0, math.nan, 1, 1], [0, 0, 0, 1e9, 1]]
)
def test_a_wrong_box_is_an_error(box):
    batch = s.Batch({"map": torch.ones(2, 3, 3, 4), "boxes": torch.tensor([box], dtype=torch.float32)}, 1)
    with pytest.raises(ValueError, match="box must"):
        run([s.RoiAlign(("out",), "map", "boxes", 2, 0)], batch)


@pytest.mark.parametrize(
    ("index", "fields", "message"),
    [
        (0, {"activation": "gelu"}, "no epilogue"),
        (0, {"weights": (dense(64, 64),) * 2}, "one weight, or 3"),
        (0, {"x": "a0"}, "read before it is written"),
        (1, {"head_width": 24}, "head width"),
        (1, {"slot": -1}, "negative"),
        (3, {"outs": ("b0", "q0")}, "written twice"),
        (2, {"weights": (dense(64, 64)._replace(bias=torch.ones(3)),)}, "bias must have shape"),
        (3, {"weight": torch.ones(3)}, "weight must have shape"),
        (3, {"width": 48}, "must divide"),
        (3, {"dropout_p": 0.1}, "dropout"),
        (4, {"activation": "tanh"}, "activation"),
        (4, {"gated": True}, "packed weight"),
        (5, {"residual": "wide0"}, "must be 64 wide"),
        (5, {"x": "b0"}, "weight must have shape"),
    ],
)
def test_a_malformed_program_is_an_error(index, fields, message):
    steps = encoder()
    steps[index] = steps[index]._replace(**fields)
    with pytest.raises(ValueError, match=message):
        run(steps, batch_of(torch.ones(2, 64)))


def test_obstacles_are_named():
    steps = encoder()
    assert ops.native_obstacle(steps) is None
    for step, word in [
        (s.Call(("y",), ("out",), torch.sin), "called"),
        (steps[1]._replace(dropout_p=0.5), "dropout"),
        (steps[3]._replace(bias=torch.ones(64).double()), "float64"),
        (steps[3]._replace(bias=torch.ones(64, device="meta")), "CPU"),
        (steps[2]._replace(weights=(dense(64, 64, torch.float16),)), "torch multiplies"),
    ]:
        assert word in ops.native_obstacle([*steps, step])
    with vitfast.backend("reference"):
        assert "back end" in ops.native_obstacle(steps)
    with pytest.raises(TypeError, match="copied"):
        copy.deepcopy(ops.NativeProgram(steps, "out"))
