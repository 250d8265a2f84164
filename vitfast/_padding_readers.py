"""Which encoders of a sentence-transformers model have their padded positions read."""

from torch import nn

_LIBRARY = "sentence_transformers"
# Its modules that treat each token alone, or read only those that the mask shows.
_BLIND_TO_PADDING = {
    *("Transformer", "MLMTransformer", "CLIPModel", "Router", "StaticEmbedding", "SparseStaticEmbedding"),
    *("Pooling", "SpladePooling", "WeightedLayerPooling", "WordWeights"),
    *("Dense", "Dropout", "LayerNorm", "Normalize", "SparseAutoEncoder"),
}


def padding_readers(model: nn.Module) -> dict[nn.Module, str]:
    """Each module in a pipeline that may read padding, with the reason."""
    readers: dict[nn.Module, str] = {}
    for pipeline in model.modules():
        is_pipeline = any(kind.__module__.startswith(_LIBRARY) for kind in type(pipeline).__mro__)
        if is_pipeline and (reason := _reason(pipeline)):
            readers |= dict.fromkeys(pipeline.modules(), reason)
    return readers


def _reason(module: nn.Module) -> str | None:
    if type(module).__name__ == "MultiVectorEncoder" or getattr(module, "query_expansion", None):
        return "query expansion, as in ColBERT, scores padded positions"
    is_router = type(module).__name__ == "Router"
    stages = [s for s in module.modules() if isinstance(s, nn.Sequential)] if is_router else [module]
    for part in (part for stage in stages if isinstance(stage, nn.Sequential) for part in stage):
        if not type(part).__module__.startswith(_LIBRARY) or type(part).__name__ not in _BLIND_TO_PADDING:
            return f"the {type(part).__name__} after it may read padded positions"
    return None
