"""A mask over a model's parameters, which says for each element whose gradient it follows."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vitfast.ops._backends import choose
from vitfast.ops._checks import FLOATS, check_number, check_tensor
from vitfast.ops._gradient_mask import op, reference
from vitfast.ops._gradient_mask.bits import WORD_BITS, unpack, words_for
from vitfast.ops._torch_state import is_eager

SCOPES = ("global", "tensor")
FORMAT_VERSION = 1

Gradients = Sequence[Tensor | None]


class GradientMask:
    """One bit per element of `params`: set for the text gradient, clear for the image gradient.

    All bits start set. Methods take one gradient per parameter, in the order of `params`, and None counts
    as zeros. The mask moves to the device of the gradients that it is given.

    Args:
        params: the shared parameters. Only their shapes are kept.
        scope: "global" ranks all elements together when pruning; "tensor" ranks within each parameter.
    """

    def __init__(self, params: Iterable[Tensor], scope: str = "global") -> None:
        if scope not in SCOPES:
            raise ValueError(f"scope must be one of {SCOPES}, not {scope!r}")
        params = _listed("params", params)
        for index, param in enumerate(params):
            check_tensor(f"params[{index}]", param)
        if not params:
            raise ValueError("params is empty")
        self._scope = scope
        self._shapes = [param.shape for param in params]
        self._counts = [param.numel() for param in params]
        *self._offsets, words = itertools.accumulate(map(words_for, self._counts), initial=0)
        self._words = self._all_set(words).to("cpu" if params[0].is_meta else params[0].device)
        self._cleared = 0

    def __repr__(self) -> str:
        return f"GradientMask({len(self._shapes)} tensors, scope={self._scope!r}, sparsity={self.sparsity:g})"

    @property
    def sparsity(self) -> float:
        """The share of all elements that follow the image gradient."""
        return self._cleared / max(sum(self._counts), 1)

    def to_dense(self) -> list[Tensor]:
        """A new bool tensor for each parameter."""
        return [
            unpack(self._words, offset, shape.numel()).view(shape)
            for offset, shape in zip(self._offsets, self._shapes, strict=True)
        ]

    @torch.no_grad()
    def merge_(self, text_grads: Gradients, image_grads: Gradients) -> list[Tensor | None]:
        """Overwrite the text gradients with the image gradients wherever the mask is clear.

        A text gradient that cannot hold its result (None, expanded, or the same memory as another) is
        replaced by a new tensor, in the list `text_grads` too. A pair of None stays None.

        Args:
            text_grads, image_grads: one gradient for each parameter, from each of the two losses.

        Returns:
            The merged gradients.
        """
        texts, images = self._one_each("text_grads", text_grads), self._one_each("image_grads", image_grads)
        if is_eager() and op.merge_if_plain(texts, images, self._words, self._encoded_shapes):
            return texts
        self._merge(range(len(texts)), texts, images, "text_grads[{}]", "image_grads[{}]")
        if isinstance(text_grads, list):
            text_grads[:] = texts
        return texts

    @torch.no_grad()
    def merge_one_(self, index: int, text_grad: Tensor | None, image_grad: Tensor | None) -> Tensor | None:
        """`merge_` for parameter `index` alone, so that each image gradient can go as soon as it is made.

        Args:
            index: the parameter's place in `params`.
            text_grad, image_grad: its two gradients.

        Returns:
            The merged gradient: `text_grad` itself, unless that could not hold it.
        """
        if not 0 <= operator.index(index) < len(self._shapes):
            raise IndexError(f"index must be between 0 and {len(self._shapes) - 1}, not {index}")
        texts = [text_grad]
        if is_eager():
            words, shape = self._words[self._offsets[index] :], self._each_encoded_shape[index]
            if op.merge_if_plain(texts, [image_grad], words, shape):
                return text_grad
        self._merge([index], texts, [image_grad], "text_grad", "image_grad")
        return texts[0]

    @torch.no_grad()
    def prune_(self, text_grads: Gradients, fraction: float) -> None:
        """Clear round(fraction * all elements) more bits, or all that are left: those of smallest |gradient|.

        Ties go by parameter order, then by rising index. With scope "tensor", each parameter clears that
        share of its own elements.

        Args:
            text_grads: one gradient for each parameter.
            fraction: from 0 to 1.

        Raises:
            ValueError: a gradient is infinite or NaN where the mask is set. The mask is left as it was.
        """
        grads = self._one_each("text_grads", text_grads)
        fraction = check_number("fraction", fraction, 0, 1)
        like = self._admit("text_grads[{}]", range(len(grads)), grads, None)
        groups = self._counts if self._scope == "tensor" else [sum(self._counts)]
        quotas = [round(fraction * count) for count in groups]
        prune_ = reference.prune_ if self._backend("mask_prune", like) == "reference" else op.prune_
        cleared = int(prune_(self._words, grads, self._counts, quotas))
        if cleared == reference.NON_FINITE:
            raise ValueError("text_grads has non-finite values (infinity or NaN), so the mask is unchanged")
        self._cleared += cleared

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the mask as CPU tensors, which safetensors and `torch.save` both store."""
        return {
            "version": torch.tensor(FORMAT_VERSION, device="cpu"),
            "shapes": self._encoded_shapes.clone(),
            "bits": self._words.to("cpu", copy=True).view(torch.uint8),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take the bits of a mask over parameters of the same shapes. On an error nothing changes.

        Args:
            state: what `state_dict` returned.
        """
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("state is not a GradientMask's state_dict: it has no 'version'")
        if (version := int(state["version"])) != FORMAT_VERSION:
            raise ValueError(f"state has format version {version}; this vitfast reads {FORMAT_VERSION}")
        check_tensor("state['shapes']", state.get("shapes"), ("entries",), (torch.int64,))
        if not torch.equal(state["shapes"].cpu(), self._encoded_shapes):
            raise ValueError("state is of a mask over parameters of other shapes, or in another order")
        check_tensor("state['bits']", state.get("bits"), (4 * len(self._words),), (torch.uint8,))
        words = torch.empty_like(self._words, device="cpu")
        words.view(torch.uint8).copy_(state["bits"])
        if (words & ~self._all_set(len(words))).any():
            raise ValueError("state['bits'] is damaged: bits are set past the end of a parameter")
        self._words.copy_(words)  # in place, for the CUDA graphs that read it
        self._cleared = sum(self._counts) - int.from_bytes(words.numpy().tobytes()).bit_count()

    def _all_set(self, length: int) -> Tensor:
        words = torch.full((length,), -1, dtype=torch.int32, device="cpu")
        for offset, count in zip(self._offsets, self._counts, strict=True):
            if count % WORD_BITS:
                words[offset + count // WORD_BITS] = (1 << count % WORD_BITS) - 1
        return words

    @functools.cached_property
    def _encoded_shapes(self) -> Tensor:
        return torch.tensor([n for shape in self._shapes for n in (len(shape), *shape)], device="cpu")

    @functools.cached_property
    def _each_encoded_shape(self) -> tuple[Tensor, ...]:
        return self._encoded_shapes.split([1 + len(shape) for shape in self._shapes])

    def _one_each(self, name: str, grads: Gradients) -> list[Tensor | None]:
        listed = _listed(name, grads)
        if len(listed) != len(self._shapes):
            raise ValueError(f"{name} has {len(listed)} entries, for {len(self._shapes)} parameters")
        return listed

    def _admit(
        self, name: str, indices: Iterable[int], grads: Gradients, like: Tensor | None
    ) -> Tensor | None:
        """Check gradients, on the device of `like`. Returns one that can stand for all in `choose`."""
        device = None if like is None else like.device
        for index, grad in zip(indices, grads, strict=True):
            if grad is None:
                continue
            shape = self._shapes[index]
            # A model has hundreds of gradients, so the usual case is told without a call or a message.
            if not (
                type(grad) is Tensor
                and grad.device == device
                and grad.layout is torch.strided
                and not grad.is_nested
                and grad.dtype in FLOATS[:3]
                and grad.shape == shape
            ):
                check_tensor(name.format(index), grad, shape, device=device)
                if like is None or grad.dtype == torch.float64:
                    like, device = grad, grad.device
        return like

    def _backend(self, op_name: str, like: Tensor | None) -> str:
        """Moves the mask to the device of `like`, and chooses the back end there."""
        if like is None:
            like = self._words
        elif like.is_meta:
            raise ValueError("gradients on the meta device have no values to merge or rank")
        elif like.device != self._words.device:
            self._words = self._words.to(like.device)
        return choose(op_name, like)

    def _merge(
        self, indices: Sequence[int], texts: list[Any], images: Gradients, text_name: str, image_name: str
    ) -> None:
        like = self._admit(image_name, indices, images, self._admit(text_name, indices, texts, None))
        merge_ = reference.merge_ if self._backend("masked_grad_merge", like) == "reference" else op.merge_
        present: list[int] = []
        taken: set[int] = set()
        for i, (text, image) in enumerate(zip(texts, images, strict=True)):
            if text is None:
                if image is None:
                    continue
                texts[i] = image.new_zeros(image.shape)
            elif image is not None and image.dtype != text.dtype:
                check_tensor(image_name.format(indices[i]), image, dtypes=(text.dtype,))
            elif _shares_memory(text, taken):
                texts[i] = text.clone(memory_format=torch.contiguous_format)
            present.append(i)
        if present:
            offsets = [self._offsets[indices[i]] for i in present]
            merge_([texts[i] for i in present], [images[i] for i in present], self._words, offsets)


def _listed(name: str, tensors: Iterable[Any]) -> list[Any]:
    if isinstance(tensors, (Tensor, Mapping)) or not isinstance(tensors, Iterable):
        raise TypeError(f"{name} must be a list of tensors, not {type(tensors).__name__}")
    return list(tensors)


def _shares_memory(grad: Tensor, taken: set[int]) -> bool:
    """Autograd returns an expanded tensor for a sum, and one tensor twice for the terms of an addition."""
    if not grad.is_contiguous() and any(n > 1 and grad.stride(i) == 0 for i, n in enumerate(grad.shape)):
        return True
    if torch.compiler.is_compiling():
        return False
    repeated = (address := grad.data_ptr()) in taken and grad.numel() > 0
    taken.add(address)
    return repeated
