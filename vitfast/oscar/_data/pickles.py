"""Pickles and `torch.save` files, read with an allow-list so that none can run code.

A tensor is not loaded but located, in either of torch's formats. `torch.load` can map only the newer one.
"""

import codecs
import collections
import math
import pickle
import struct
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitfast.oscar._files import PathLike

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
}


class _Storage:
    __slots__ = ("dtype", "size", "start")

    def __init__(self, dtype: torch.dtype, size: int) -> None:
        self.dtype, self.size, self.start = dtype, size, -1  # `start` is its byte offset in the file


class StoredTensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, path: Path) -> Tensor:
        dtype = self.storage.dtype
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=dtype)
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if (
            min(self.offset, *self.strides) < 0
            or max(self.offset + span, math.prod(self.shape)) > self.storage.size
        ):
            raise ValueError("a tensor does not fit its storage")
        with path.open("rb") as file:
            file.seek(self.storage.start + self.offset * dtype.itemsize)
            file.readinto(data := bytearray(span * dtype.itemsize))
        return torch.frombuffer(data, dtype=dtype).as_strided(self.shape, self.strides)


class _NumpyType:
    """Stands in for a NumPy scalar's dtype, whose own unpickling trusts the file."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[object, str]) -> None:
        self.code = state[1] + self.code


def _numpy_scalar(kind: _NumpyType, data: bytes | str) -> Any:
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, kind.code)[0].item()


_ALLOWED = {
    "argparse.Namespace": SimpleNamespace,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": collections.defaultdict,
    "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],
    "numpy.dtype": _NumpyType,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.device": lambda *_: None,
    "torch._utils._rebuild_tensor_v2": lambda *args: StoredTensor(*args[:4]),
    **{f"torch.{name}": dtype for name, dtype in _DTYPES.items()},
    **{
        f"{module}.{k.__name__}": k for module in ("builtins", "__builtin__") for k in (float, int, list, set)
    },
    "__builtin__.long": int,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="latin1")  # for files of Python 2
        self._storages = storages

    def find_class(self, module: str, name: str) -> object:
        if (found := _ALLOWED.get(f"{module}.{name}")) is None:
            raise ValueError(f"it names {module}.{name}, and only plain data and tensors are read")
        return found

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, _, size, *view = reference
        if any(view):
            raise ValueError("it has a view of a storage, which PyTorch stopped writing in 2018")
        return self._storages.setdefault(key, _Storage(dtype, size))


def load_pickle(path: PathLike) -> Any:
    """What `pickle.dump` or `torch.save` wrote, with a `StoredTensor` for each tensor."""
    storages: dict[str, _Storage] = {}
    with open(path, "rb") as file:
        zipped = file.read(4) == b"PK\3\4"
        file.seek(0)
        try:
            value = _load_zip(file, storages) if zipped else _load_stream(file, storages)
            end = file.seek(0, 2)
            if not all(0 <= s.start <= end - s.size * s.dtype.itemsize for s in storages.values()):
                raise ValueError("it is cut short")
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{path} cannot be read: {error}") from error
    return value


def _load_zip(file: IO[bytes], storages: dict[str, _Storage]) -> Any:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].split("/")[0]
        with archive.open(f"{root}/data.pkl") as stream:
            value = _Unpickler(stream, storages).load()
        for key, storage in storages.items():
            entry = archive.getinfo(f"{root}/data/{key}")
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was compressed after torch.save wrote it")
            file.seek(entry.header_offset + 26)  # the lengths of the two fields that end the entry's header
            storage.start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    return value


def _load_stream(file: IO[bytes], storages: dict[str, _Storage]) -> Any:
    """A plain pickle, or torch's older format: five pickles, then each storage after its 8-byte size."""
    if (first := _Unpickler(file, storages).load()) != _LEGACY_MAGIC:
        return first
    _, _, value, keys = (_Unpickler(file, storages).load() for _ in range(4))
    position = file.tell()
    for storage in map(storages.__getitem__, keys):
        storage.start = position + 8
        position = storage.start + storage.size * storage.dtype.itemsize
    return value
