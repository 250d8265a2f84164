"""A model may be changed while other threads serve it."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch

import vitfast
from tests.support.families import build, inputs_for
from tests.support.twins import assert_close
from vitfast.nn import _encoder


@pytest.mark.parametrize("prepare", [vitfast.fuse, vitfast.freeze])
@torch.no_grad()
def test_a_reload_just_after_the_gate_has_looked_is_seen(prepare):
    ours, other, inputs, lower = prepare(build("bert")), build("bert"), inputs_for("bert"), _encoder.lower
    ours.load_state_dict(copy.deepcopy(ours.state_dict()), assign=True)
    reloads = [copy.deepcopy(other.state_dict())]

    def lower_and_reload(*args):
        stages = lower(*args)
        if reloads:
            ours.load_state_dict(reloads.pop(), assign=True)
        return stages

    with mock.patch.object(_encoder, "lower", lower_and_reload):
        ours(**inputs)
    assert not reloads
    assert_close(ours(**inputs)[0], other(**inputs)[0])


@contextlib.contextmanager
def serving(model, inputs):
    stop, served, failures = threading.Event(), threading.Semaphore(0), []

    def serve():
        while not stop.is_set():
            try:
                with torch.no_grad():
                    model(**inputs)
            except Exception as error:
                failures.append(error)
            served.release()

    threads = [threading.Thread(target=serve) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield served.acquire
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not failures


def reload(model, source):
    model.load_state_dict(copy.deepcopy(source.state_dict()), assign=True)


def copy_in(model, source):
    model.load_state_dict(source.state_dict())


def swap_storage(model, source):
    for parameter, other in zip(model.parameters(), source.parameters(), strict=True):
        parameter.data = other.data.clone()


@pytest.mark.parametrize("change", [reload, copy_in, swap_storage])
@pytest.mark.parametrize("prepare", [vitfast.fuse, vitfast.freeze])
@torch.no_grad()
def test_the_last_weights_are_those_in_use(prepare, change):
    sources, inputs = [build("bert"), build("bert")], inputs_for("bert")
    ours = prepare(copy.deepcopy(sources[0]))
    for turn in range(1, 7):
        with serving(ours, inputs) as wait_for_a_call:
            wait_for_a_call()
            change(ours, sources[turn % 2])
        assert_close(ours(**inputs)[0], sources[turn % 2](**inputs)[0])
