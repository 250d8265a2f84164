"""What the subclasses of transformers' models share."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from vitfast import ops
from vitfast.io import staged_folder
from vitfast.nn import _gate as gate
from vitfast.nn._adapter import Adapter
from vitfast.nn._cache import KeyValueCache
from vitfast.nn._encode import encode
from vitfast.nn._encoder import Encoder, encoder_of, of_layer
from vitfast.nn._gate import Refusal
from vitfast.nn._inputs import attention_mask_4d
from vitfast.nn._layouts import Encoded, Rows, visible_keys
from vitfast.nn._outputs import model_output

_OUTPUTS = "output_attentions", "output_hidden_states"
_OUR_KEYWORDS = "skip_padding", "head_mask", "_rows"
_HARMLESS = *_OUTPUTS, "return_dict", "use_cache", "num_items_in_batch", "token_type_ids"


class DropIn:
    """Mixed in before a `PreTrainedModel`."""

    _original: ClassVar[Any]  # the class of transformers that it stands for

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        original = cls.__bases__[-1]
        if original.__name__ == cls.__name__ and not issubclass(original, DropIn):
            cls._original = original
            cls._adopt_original()

    @classmethod
    def _adopt_original(cls) -> None:
        """`Trainer` and `pipeline` read the signature of `forward` to decide what to pass it."""
        shared = cls.forward  # type: ignore[attr-defined]

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return shared(self, *args, **kwargs)

        functools.update_wrapper(forward, cls._original.forward, assigned=("__doc__",), updated=())
        cls.forward = forward  # type: ignore[attr-defined]

    @classmethod
    def is_custom_code(cls) -> bool:
        return False  # or transformers would not rename checkpoint keys as it does for the parent class

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """As transformers', but it fetches no kernels from the Hub unless asked: they would displace ours."""
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        return super().from_pretrained(*args, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """As transformers', but a failure leaves the folder's earlier checkpoint whole."""
        if kwargs.get("push_to_hub"):
            kwargs.setdefault("repo_id", Path(save_directory).name)
        with staged_folder(save_directory) as stage:
            super().save_pretrained(stage, *args, **kwargs)  # type: ignore[misc]


class Embedded(NamedTuple):
    """What a family makes of its inputs, in the terms of `encode`."""

    hidden: Tensor | Mapping[str, Tensor]
    mask: Tensor | None = None  # as the caller gave it
    bias: Tensor | None = None
    rotary: Mapping[str, tuple[Tensor, Tensor]] = {}
    pooled_at: int | Tensor = 0
    cache: KeyValueCache | None = None


class Fused(DropIn):
    """A base model of transformers on the encoder. A family gives its `_adapter`, `_embed` and `_output`.

    `_embed` may take the `encoder`, and inputs by name. A call with any other input is left to the original.
    """

    _adapter: ClassVar[Adapter]
    _embed: Callable[..., Embedded]
    _pooler: ClassVar[type[nn.Module] | None] = None  # the class of `pooler`, which reads only the first row
    _ties_last_hidden_state: ClassVar[bool] = False  # whether the last of `hidden_states` has the final norm
    _tuple_has_pooler: ClassVar[bool] = False  # whether an output as a tuple has None for a missing pooler
    _heeds_is_decoder: ClassVar[bool] = True  # whether that option of its config makes attention causal
    _parts_texts: ClassVar[bool] = False  # whether `_embed` keeps texts apart that `position_ids` pack
    _positional: ClassVar[tuple[str, ...]]  # the parameters of the original's `forward`
    _embedded: ClassVar[tuple[str, ...]]  # and those of `_embed`
    _skip_padding = False  # set by `fuse`
    config: Any

    @classmethod
    def _adopt_original(cls) -> None:
        super()._adopt_original()
        cls._positional = tuple(inspect.signature(cls._original.forward).parameters)[1:]
        cls._embedded = tuple(inspect.signature(cls._embed).parameters)[1:]

    def forward(
        self,
        *args: Any,
        head_mask: Tensor | None = None,
        skip_padding: bool | None = None,
        _rows: Rows = "all",
        **kwargs: Any,
    ) -> Any:
        inputs = dict(**dict(zip(self._positional, args, strict=False)), **kwargs) if args else kwargs
        config = self.config
        encoder, outputs = encoder_of(self), output_options(config, inputs)
        skips = self._skip_padding if skip_padding is None else skip_padding
        if refusal := self._refusal(encoder, inputs, outputs):
            if head_mask is not None:
                raise ValueError(f"head_mask cannot be applied to this model: {refusal.reason}")
            ops.announce_fallback(
                f"{config.model_type} runs on transformers' own forward pass: {refusal.reason}"
            )
            output = self._run_original(inputs, _rows, skips)
        else:
            hidden, mask, bias, rotary, pooled_at, cache = embedded = self._embed(
                *[encoder if name == "encoder" else inputs.get(name) for name in self._embedded]
            )
            if isinstance(_rows, str) and not (_rows == "first" and self._only_pools()):
                _rows = "visible" if skips else "all"
            tokens = hidden if isinstance(hidden, Tensor) else next(iter(hidden.values()))
            encoded = encode(
                *(encoder, hidden, attention_mask_4d(mask, tokens)),
                rows=_rows,
                pooled_at=pooled_at,
                bias=bias,
                rotary=rotary,
                head_mask=head_mask,
                cache=cache,
                own_mask=functools.partial(_own_mask, config, tokens, mask),
                **outputs,
            )
            if encoded.hidden_states and self._ties_last_hidden_state:
                encoded = encoded._replace(hidden_states=(*encoded.hidden_states[:-1], encoded.hidden))
            output = self._output(encoded, embedded)
            if any(outputs.values()):
                output.hidden_states, output.attentions = encoded.hidden_states, encoded.attentions
        as_dict = inputs.get("return_dict")
        return output if (config.return_dict if as_dict is None else as_dict) else self._as_tuple(output)

    def _refusal(self, encoder: Encoder, inputs: dict[str, Any], outputs: dict[str, Any]) -> Refusal | None:
        """Why only the original's forward pass can answer this call."""
        known, config, mask = self._embedded + _HARMLESS, self.config, inputs.get("attention_mask")
        if unknown := [name for name, value in inputs.items() if value is not None and name not in known]:
            return Refusal(f"it was given {', '.join(unknown)}")
        if not all(isinstance(wanted, bool) for wanted in outputs.values()):
            return Refusal("it was asked for some layers' outputs only")
        if (
            outputs.get("output_hidden_states")
            and getattr(config, "tie_last_hidden_states", None) is not None
        ):
            return Refusal("its config sets tie_last_hidden_states")
        if encoder.has_pattern and mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            return Refusal("it was given a ready-made attention_mask")
        if not gate.is_unpatched(self._original):
            return Refusal(f"the code of {self._original.__name__} is patched")
        has_positions = inputs.get("position_ids") is not None
        if has_positions and not self._parts_texts and "flash" in (config._attn_implementation or ""):
            return Refusal("flash attention may take its position_ids for several texts")
        if encoder.refusal or not encoder.refused:
            return encoder.refusal
        if has_positions or any(outputs.values()):
            return of_layer(encoder.refused[0])
        return gate.attention_refusal(config, causal=False)

    def _run_original(self, inputs: dict[str, Any], rows: Rows, skips: bool) -> Any:
        output = self._original.forward(self, **inputs | {"return_dict": True})
        hidden, mask = output.last_hidden_state, inputs.get("attention_mask")
        if isinstance(rows, Tensor):
            output.last_hidden_state = hidden[rows]
        elif skips and isinstance(mask, Tensor) and mask.shape[-1] == hidden.shape[1]:
            # With more keys, only a cache knows which are these tokens: a static one has room after them.
            visible = visible_keys(attention_mask_4d(mask, hidden))
            output.last_hidden_state = hidden.masked_fill(~visible[..., None], 0)
        return output

    def _only_pools(self: Any) -> bool:
        """Whether a head that reads one row is the only reader."""
        pooler = self._modules.get("pooler")
        return not gate.is_hooked(self) and (pooler is None or gate.is_plain(pooler, self._pooler))

    def _output(self: Any, encoded: Encoded, embedded: Embedded) -> Any:
        from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling

        if self._pooler is None:
            return model_output(BaseModelOutput, encoded.hidden)
        return model_output(BaseModelOutputWithPooling, encoded.hidden, pool(self.pooler, encoded))

    def _as_tuple(self, output: Any) -> tuple[Any, ...]:
        has_gap = self._tuple_has_pooler and output.pooler_output is None
        return (output[0], None, *output[1:]) if has_gap else output.to_tuple()


class ReadsFirstRow(DropIn):
    """A head that keeps transformers' forward pass, and tells its base model that it reads one row."""

    _reader: ClassVar[tuple[str, type[nn.Module]] | None] = None  # a module that is given all the rows

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        reader = dict([self._reader] if self._reader else [])
        is_known = gate.is_unpatched(self._original) and not gate.container_refusal(self, reader)
        if is_known and isinstance(self.base_model, Fused):
            kwargs["_rows"] = "first"
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class ForwardsOptions(DropIn):
    """A head that would drop the keywords which only our base model takes."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        head = self
        if torch.compiler.is_compiling():  # which cannot follow the copy below
            kwargs.pop("_rows", None)
        if options := {name: kwargs.pop(name) for name in _OUR_KEYWORDS if name in kwargs}:
            head = object.__new__(type(self))  # for this call alone, since threads may share the model
            base = functools.partial(self.base_model, **options)
            vars(head).update(vars(self), **{self.base_model_prefix: base})
        return self._original.forward(head, *args, **kwargs)


_constructed: set[type] = set()


def adopt(module: Any, kind: type) -> None:
    """Turn a model into its drop-in subclass."""
    # transformers records a class's hidden states only once it has built one.
    if issubclass(kind, DropIn) and type(module) is not kind and kind not in _constructed:
        with torch.device("meta"):
            kind(copy.deepcopy(module.config))  # type: ignore[call-arg]
        _constructed.add(kind)
    module.__class__ = kind


def pool(pooler: nn.Module | None, encoded: Encoded) -> Tensor | None:
    """For a pooler that is given whole sequences, of which transformers' own reads the first row."""
    if pooler is None:
        return None
    is_usual = type(pooler).__module__.startswith("transformers.") and not gate.is_hooked(pooler)
    is_cut = not encoded.is_whole and (is_usual or encoded.positions is not None)
    return pooler(encoded.first[:, None] if is_cut else encoded.hidden)


def output_options(config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: getattr(config, name) if options.get(name) is None else options[name] for name in _OUTPUTS}


def _own_mask(config: Any, hidden: Tensor, mask: Tensor | None) -> Any:
    from transformers.masking_utils import create_bidirectional_mask

    mask = mask[:, None].bool() if mask is not None and mask.dim() == 3 else mask
    return create_bidirectional_mask(config, hidden, mask)
