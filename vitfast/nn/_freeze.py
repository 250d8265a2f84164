"""Inference only, by request: the one place where anything derived from weights is kept."""

from typing import TypeVar

from torch import nn

from vitfast.nn._modules import FrozenLinear
from vitfast.ops._derived import Derived

Model = TypeVar("Model", bound=nn.Module)


def freeze(model: Model) -> Model:
    """Prepare a model for inference, in place, and return it.

    The model goes into eval mode and stops asking for gradients. From their first call on, its linear layers
    keep their weights packed for the processor, or cast for autocast, beside the originals; Q, K and V become
    one product. The detector folds its batch norms. Parameter names and checkpoints stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FrozenLinear
            module.derived = Derived()  # type: ignore[assignment]
        elif type(module).__module__.startswith("vitfast.") and hasattr(module, "_freeze"):
            module._freeze()  # type: ignore[operator]
    return model.eval().requires_grad_(False)
