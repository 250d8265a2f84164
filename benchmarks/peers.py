"""The strongest forms of the peers."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

Inputs = dict[str, torch.Tensor]

_SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa_forms(work: Callable[[], Any], device: str) -> dict[str, Callable[[], Any]]:
    """`work` calls SDPA: as torch dispatches it, and on a GPU through each back end that accepts it."""
    forms = {"SDPA": work}
    for name, backend in _SDPA_BACKENDS.items() if device == "cuda" else ():
        forced = functools.partial(_through, backend, work)
        try:
            forced()
        except RuntimeError:
            continue
        forms[f"SDPA {name}"] = forced
    return forms


def flex_form(work_of: Callable[[Any], Callable[[], Any]], device: str) -> dict[str, Callable[[], Any]]:
    """FlexAttention, on a GPU. It has no dropout."""
    if device == "cpu":
        return {}
    torch.compiler.reset()
    return {"FlexAttention": work_of(torch.compile(flex_attention, dynamic=False))}


def _through(backend: SDPBackend, work: Callable[[], Any]) -> Any:
    with sdpa_kernel(backend):
        return work()


def eager_and_compiled(
    name: str, function: Callable[..., Any], device: str, on_cpu: bool = False
) -> dict[str, Callable[..., Any]]:
    """Compiling for a CPU takes minutes, so it is kept for the rows that ask."""
    if device == "cpu" and not on_cpu:
        return {name: function}
    torch.compiler.reset()
    return {name: function, f"{name}, compiled": torch.compile(function, dynamic=False)}


def quantized(path: Path) -> Path:
    """ONNX Runtime's own int8: weights ahead of time, and activations at each call."""
    quantization = pytest.importorskip("onnxruntime.quantization")
    quantization.quantize_dynamic(path, narrow := path.with_suffix(".int8.onnx"), per_channel=True)
    return narrow


def exported(model: torch.nn.Module, inputs: Inputs, path: Path) -> Path:
    """An ONNX file of the model's first output, for exactly these shapes."""

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(inputs, values, strict=True)))[0]

    torch.onnx.export(
        FirstOutput().eval(), tuple(inputs.values()), path, input_names=list(inputs), verbose=False
    )
    return path


def onnx_runtime_forms(
    path: Path | str, inputs: Inputs, fused_for: Any = None, name: str = "ONNX Runtime"
) -> dict[str, Callable[[], Any]]:
    """With every graph optimisation; given a BERT's config, also after its optimiser for transformers."""
    runtime = pytest.importorskip("onnxruntime")
    options, arrays = runtime.SessionOptions(), {key: value.numpy() for key, value in inputs.items()}
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3

    def form(model: Any) -> Callable[[], Any]:
        session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda: torch.from_numpy(session.run(None, arrays)[0])

    forms = {name: form(str(path))}
    if fused_for is not None:
        forms[f"{name}, optimised"] = form(
            _optimised(str(path), fused_for.num_attention_heads, fused_for.hidden_size)
        )
    return forms


@functools.lru_cache(maxsize=1)
def _optimised(path: str, heads: int, width: int) -> bytes:
    from onnxruntime.transformers.optimizer import optimize_model

    return optimize_model(path, "bert", heads, width).model.SerializeToString()


def openvino_form(
    path: Path | str, inputs: Inputs, precision: str | None = None
) -> dict[str, Callable[[], Any]]:
    """Compiled for these shapes alone. For int8, NNCF calibrates it on these inputs."""
    name = "OpenVINO" + {None: "", "bfloat16": ", bf16", "int8": ", int8"}[precision]
    return {name: _openvino(path, inputs, precision, is_static=True)(inputs)}


def openvino_for_any_shape(path: Path | str, calibration: Inputs) -> Callable[[Inputs], Callable[[], Any]]:
    """In int8."""
    return _openvino(path, calibration, "int8", is_static=False)


def _openvino(
    path: Path | str, inputs: Inputs, precision: str | None, is_static: bool
) -> Callable[[Inputs], Callable[[], Any]]:
    def arrays_of(batch: Inputs) -> dict[str, Any]:
        return {name: value.numpy() for name, value in batch.items()}

    with mock.patch.dict(os.environ, CI="true"):  # or they send usage reports, from their import on
        core = pytest.importorskip("openvino").Core()
        model = core.read_model(path)
        if is_static:
            model.reshape({name: list(value.shape) for name, value in inputs.items()})
        if precision == "int8":
            nncf = pytest.importorskip("nncf")
            dataset, kind = nncf.Dataset([arrays_of(inputs)]), nncf.ModelType.TRANSFORMER
            model = nncf.quantize(model, dataset, subset_size=1, model_type=kind)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # so that it has as many threads as torch
    }
    if precision != "int8":  # between its int8 products, it takes the processor's fastest type
        settings["INFERENCE_PRECISION_HINT"] = "bf16" if precision else "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def work_for(batch: Inputs) -> Callable[[], Any]:
        arrays = arrays_of(batch)
        return lambda: torch.from_numpy(request.infer(arrays, share_outputs=True)[0])

    return work_for
