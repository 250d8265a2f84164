import os
import re
from contextlib import redirect_stdout

import pytest

from vitfast import _C
from vitfast.cli import main
from vitfast.ops._add_layer_norm import native
from vitfast.ops._backends import KERNELS


def test_info_names_each_ops_back_end(capsys, monkeypatch):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert _C.instruction_set() in out
    assert all(re.search(rf"^{op} +cpu +native", out, re.MULTILINE) for op in KERNELS)

    monkeypatch.setenv("VITFAST_BACKEND", "reference")
    main(["info"])
    assert re.search(r"attention +cpu +reference +forced", capsys.readouterr().out)


@pytest.mark.slow
def test_selftest_fails_a_broken_kernel_and_only_that(capsys, monkeypatch):
    forward = native.forward
    monkeypatch.setattr(
        native, "forward", lambda problem, out, *rest: (forward(problem, out, *rest), out.mul_(1.1))
    )
    assert main(["selftest"]) == 1
    verdicts = re.findall(r"^(ok|FAILED) +(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert {op for verdict, op in verdicts if verdict == "FAILED"} == {"add_layer_norm"}
    assert {"attention", "patch_embed"} <= {op for verdict, op in verdicts if verdict == "ok"}


def test_a_closed_pipe_ends_a_command_quietly(capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        assert main(["info"]) == 141
    assert not capsys.readouterr().err
