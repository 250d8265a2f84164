"""ONNX Runtime and OpenVINO on a CPU, where installed. Both run one export, for any batch and length."""

import importlib
import importlib.util
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

from vitfast._extras import import_extra
from vitfast.training import Batch

Way = Callable[[Batch], Tensor]

# Without these, the peers may send usage reports from their import on.
_NO_REPORTS = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}


def peers_of(model: nn.Module, batch: Batch) -> dict[str, Way]:
    """One that cannot run the model is left out, with the reason on standard error."""
    installed = {name: make for name, (module, make) in _PEERS.items() if importlib.util.find_spec(module)}
    ways: dict[str, Way] = {}
    with tempfile.TemporaryDirectory() as folder, _hushed():
        path = Path(folder, "model.onnx")
        for name, make in installed.items():
            try:
                if not path.exists():
                    _export(model, batch, path)
                (way := make(path))(batch)
                ways[name] = way
            except Exception as error:  # of any kind, from three libraries
                reason = " ".join(str(error).split())
                left_out = name if path.exists() else " and ".join(installed)
                print(f"vitfast: left out: {left_out}. {reason:.300}", file=sys.stderr)
                if not path.exists():
                    break
    return ways


@contextmanager
def _hushed() -> Iterator[None]:
    with warnings.catch_warnings(), mock.patch.dict(os.environ, _NO_REPORTS):
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(logging.NOTSET)


def _export(model: nn.Module, batch: Batch, path: Path) -> None:
    import_extra("onnxscript", "bench")
    batch = {name: torch.cat([x, x]) for name, x in batch.items()}  # a size of 1 would be fixed
    free = torch.export.Dim.DYNAMIC
    shapes = {
        name: dict.fromkeys(range(2 if x.dim() == 2 and "input_ids" in batch else 1), free)
        for name, x in batch.items()
    }
    torch.onnx.export(
        model,
        (),
        path,
        kwargs={"inputs": batch},
        input_names=list(batch),
        dynamic_shapes={"inputs": shapes},
        verbose=False,
    )


def _onnx_runtime(path: Path) -> Way:
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda batch: torch.from_numpy(session.run(None, {name: batch[name].numpy() for name in names})[0])


def _onnx_runtime_int8(path: Path) -> Way:
    quantization = importlib.import_module("onnxruntime.quantization")
    model = importlib.import_module("onnx").load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their old shapes
    has = torch.cpu.get_capabilities().get
    saturates = has("avx2") and not (has("avx_vnni") or has("avx512_vnni"))  # its makers then advise 7 bits
    quantization.quantize_dynamic(
        model,
        narrow := path.with_stem("int8"),
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=bool(saturates),
        use_external_data_format=True,
    )
    return _onnx_runtime(narrow)


def _openvino(path: Path) -> Way:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # so that it has as many threads as torch
    }
    compiled = importlib.import_module("openvino").Core().compile_model(path, "CPU", settings)
    request, names = compiled.create_infer_request(), [entry.any_name for entry in compiled.inputs]
    return lambda batch: torch.from_numpy(request.infer({name: batch[name].numpy() for name in names})[0])


_PEERS = {
    "ONNX Runtime": ("onnxruntime", _onnx_runtime),
    "ONNX Runtime, int8": ("onnxruntime", _onnx_runtime_int8),
    "OpenVINO": ("openvino", _openvino),
}
