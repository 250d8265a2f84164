"""Whether a module is still as it was built, so that a kernel may stand in for calling it."""

from typing import TypeGuard, TypeVar

from torch import nn

Kind = TypeVar("Kind", bound=nn.Module)

# Layers from these packages treat each token alone, so they may be given packed tokens.
_TOKENWISE_PACKAGES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "torchao.")


def is_hooked(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if module._forward_hooks:  # transformers leaves its own behind, idle unless its forward pass runs
        hooks = module._forward_hooks.values()
        if any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in hooks):
            return True
    return "forward" in module.__dict__


def is_plain(module: object, kind: type[Kind]) -> TypeGuard[Kind]:
    return type(module) is kind and not is_hooked(module)


def is_tokenwise(module: nn.Module) -> bool:
    """Whether nobody can tell if `module` is given only some of the tokens, in another shape."""
    if is_hooked(module) or not type(module).__module__.startswith(_TOKENWISE_PACKAGES):
        return False
    return not module._modules or all(is_tokenwise(child) for child in module.children())
