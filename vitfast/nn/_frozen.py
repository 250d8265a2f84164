"""What `freeze` leaves on a module: a mark, and packed copies of matrices."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.nn._weight_watch import WeightWatch
from vitfast.ops import Dense, Product

Model = TypeVar("Model", bound=nn.Module)

PRECISIONS = (None, "float32", "bfloat16", "int8")


class PackedWeights:
    """The weights of some products in one precision: a copy for each output, however many steps share it."""

    def __init__(self, products: Sequence[Product], precision: str | None) -> None:
        cuts = {_key(dense, product): dense for product in products for dense in product.weights}
        cut_biases = [dense.bias for key, dense in cuts.items() if key[1] > 1 and dense.bias is not None]
        self.watch = WeightWatch([*(dense.weight for dense in cuts.values()), *cut_biases])  # type: ignore[list-item]
        self.precision = precision
        self.programs: dict[Any, Any] = {}  # those that read these copies, by their form
        precisions = _precisions(products, precision)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), ops.without_subclass_functions():
            arena = ops.Arena(sum(_packed_bytes(cuts[key].weight, precisions[key]) for key in cuts))
            self._copies = {key: _pack(cuts[key], key[1], precisions[key], arena) for key in cuts}

    def serve(self, precision: str | None) -> bool:
        return precision == self.precision and self.watch.stands()

    def in_place_of(self, product: Product) -> Product:
        weights: list[Dense] = []
        for dense in product.weights:
            if (copies := self._copies.get(_key(dense, product))) is None:
                return product  # another thread has just replaced it, which the next call notices
            weights += copies if len(copies) > 1 else [Dense(copies[0].weight, dense.bias)]
        return product._replace(weights=tuple(weights))


def _precisions(products: Sequence[Product], precision: str | None) -> dict[tuple[int, int, int], str | None]:
    """A gated MLP is never int8. In ModernBERT's, that rounding tips which tokens get huge activations."""
    least = "bfloat16" if precision == "int8" else precision
    gated = {product.outs[0] for product in products if product.gated}
    return {
        _key(dense, product): least if product.gated or product.x in gated else precision
        for product in products
        for dense in product.weights
    }


def _packed_bytes(weight: Any, precision: str | None) -> int:
    return weight.numel() * (getattr(torch, precision) if precision else weight.dtype).itemsize


def _pack(dense: Any, parts: int, precision: str | None, arena: ops.Arena) -> list[Dense]:
    """Nothing that it keeps is a view of a parameter, which would be an alias, and outlive a move."""
    weight = dense.weight.float() if precision == "float32" else dense.weight
    narrow = None if precision == "float32" else precision
    biases = [None] * parts if parts == 1 or dense.bias is None else dense.bias.clone().chunk(parts)
    pairs = zip(weight.chunk(parts), biases, strict=True)
    return [Dense(ops.PackedWeight(rows, narrow, _arena=arena), bias) for rows, bias in pairs]


def _key(dense: Dense, product: Product) -> tuple[int, int, int]:
    """The weight, the parts that it is cut into, and the bias that is cut with it."""
    parts = (2 if product.gated else len(product.outs)) // len(product.weights)
    return id(dense.weight), parts, id(dense.bias) if parts > 1 else 0


class Frozen:
    """A module's mark: what was asked for, and what to go back to. Packed copies are never pickled."""

    def __init__(
        self, precision: str | None, cuda_graphs: bool, was_training: bool, trained: Sequence[str]
    ) -> None:
        self.precision, self.cuda_graphs = precision, cuda_graphs
        self.was_training, self.trained = was_training, trained
        self.prepared: dict[Any, Any] = {}  # by a module that is no part of an encoder

    def __reduce__(self) -> tuple[object, ...]:
        return Frozen, (self.precision, self.cuda_graphs, self.was_training, self.trained)

    def precision_for(self, x: Tensor) -> str | None:
        """Under bf16 autocast, the weights are kept in bf16 instead of cast at each call."""
        is_cast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
        in_bf16 = is_cast and torch.get_autocast_dtype("cpu") == torch.bfloat16
        return self.precision or ("bfloat16" if in_bf16 else None)


def mark_frozen(model: nn.Module, precision: str | None, cuda_graphs: bool) -> None:
    for module in model.modules():
        trained = [name for name, p in module.named_parameters(recurse=False) if p.requires_grad]
        earlier = module.__dict__.get("_frozen")
        before = (earlier.was_training, earlier.trained) if earlier else (module.training, trained)
        module.__dict__["_frozen"] = Frozen(precision, cuda_graphs, *before)
        module.__dict__.pop("_kept_encoder", None)
    model.eval().requires_grad_(False)


def unfreeze(model: Model) -> Model:
    """Undo `freeze`, in place, and return the model, which stays fused.

    Packed weights and CUDA graphs are dropped. Each module goes back to the mode that it had, and each
    parameter that asked for gradients does so again.

    Args:
        model: a frozen model, or a module that holds one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        module.__dict__.pop("_kept_encoder", None)
        if frozen := module.__dict__.pop("_frozen", None):
            module.training = frozen.was_training
            for name, parameter in module.named_parameters(recurse=False):
                if name in frozen.trained:
                    parameter.requires_grad_()
    return model
