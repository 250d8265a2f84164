"""Whether a module is still as it was built, so that a kernel may stand in for calling it."""

from typing import TypeGuard, TypeVar

from torch import Tensor, nn
from torch.nn import functional as F

from vitfast.ops._derived import Derived
from vitfast.ops._ladder import linear

Kind = TypeVar("Kind", bound=nn.Module)

# Layers from these packages treat each token alone, so they may be given packed tokens.
_TOKENWISE_PACKAGES = (
    *("torch.", "transformers.", "peft.", "bitsandbytes.", "torchao."),
    *("timm.layers.activations", "timm.layers.layer_scale", __name__),
)


class FrozenLinear(nn.Linear):
    """What `freeze` makes of a linear layer."""

    derived: Derived

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, derived=self.derived)


def is_hooked(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if module._forward_hooks:  # transformers leaves its own behind, idle unless its forward pass runs
        hooks = module._forward_hooks.values()
        if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
            return True
    return "forward" in module.__dict__


def is_plain(module: object, kind: type[Kind]) -> TypeGuard[Kind]:
    found = nn.Linear if type(module) is FrozenLinear else type(module)
    return found is kind and not is_hooked(module)  # type: ignore[arg-type]


def is_exact_gelu(module: nn.Module) -> bool:
    if is_plain(module, nn.GELU):
        return module.approximate == "none"
    is_wrapper = type(module).__name__ == "GELUActivation" and is_tokenwise(module)  # transformers'
    return is_wrapper and module.act is F.gelu


def is_tokenwise(module: nn.Module) -> bool:
    """Whether nobody can tell if `module` is given only some of the tokens, in another shape."""
    if is_hooked(module) or not type(module).__module__.startswith(_TOKENWISE_PACKAGES):
        return False
    return not module._modules or all(is_tokenwise(child) for child in module.children())
