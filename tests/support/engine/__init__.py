"""The engine outside Python: a call is written to a file, and a program of its own runs that."""

import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from tests.support.targets import Target
from vitfast import _C, ops

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
SOURCES = [
    CSRC / "cpu" / name for name in ("kernels/attention.cpp", "product/blocked.cpp", "product/units.cpp")
]
# The widest vectors, since they reach farthest past the end of a row.
TARGET = Target("native", "cpu", [name for name in _C.instruction_sets() if name != "amx"][-1])
_VECTORS = {"plain": "LANES=4", "avx2": "LANES=8", "avx512": "LANES=16", "neon": "LANES=4 -DVITFAST_NEON"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int32, torch.int64)


def build(program, sources, compiling, linking):
    """With GCC, whose OpenMP replay.cpp stands in for."""
    isa = TARGET.instruction_set.removesuffix("_bf16")
    common = "g++ -std=c++20 -march=native -fopenmp -fno-strict-aliasing -ffp-contract=off -w -c"
    command = f"{common} -DVITFAST_ISA={isa} -DVITFAST_{_VECTORS[isa]} {compiling}".split()

    def compiled(source):
        target = program.with_name(f"{source.stem}.o")
        subprocess.run([*command, f"-I{CSRC}", f"-I{HERE}", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(2) as pool:
        subprocess.run(["g++", *pool.map(compiled, sources), *linking.split(), "-o", program], check=True)
    return program


def record(path, steps, result, batch):
    """Writes what recording.h reads, and returns the call's result."""
    with (
        TARGET.active(),
        mock.patch.object(_C, "Program", wraps=_C.Program) as made,
        mock.patch.object(_C, "run_program", wraps=_C.run_program) as ran,
    ):
        found = ops.NativeProgram(steps, result)(batch, torch.float32)
        fields = [_C.features(), *made.call_args.args[0], *ran.call_args.args[1][:-1]]
    path.write_bytes(b"".join(map(_bytes_of, [*fields, torch.full_like(found, torch.nan)])))
    return found


def _bytes_of(field):
    if not isinstance(field, torch.Tensor):
        return struct.pack("d", -1 if field is None else field)
    tensor = field.flatten() if field.dim() > 4 else field  # a cache
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    values = storage[tensor.storage_offset() * tensor.itemsize :].numpy().tobytes()
    layout = (number for pair in zip(tensor.shape, tensor.stride(), strict=True) for number in pair)
    return (
        b"".join(map(_bytes_of, (tensor.dim(), _DTYPES.index(tensor.dtype), *layout, len(values)))) + values
    )
