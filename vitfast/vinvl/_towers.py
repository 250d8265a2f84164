"""A frozen CLIP or SigLIP: pictures and texts to unit vectors, whose product is their similarity."""

import os
import warnings
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from vitfast.io import check_finite, check_source, load_complete, loading, whole_characters
from vitfast.training import fingerprint

_FAMILIES = "clip", "siglip"
_ARITHMETIC = "num_attention_heads", "hidden_act", "layer_norm_eps"  # which the weights do not tell
_MOST_SCALED_PIXELS = 10**8


class Towers:
    """`identity` is a digest of all that decides a picture's vector."""

    def __init__(
        self, name: str | os.PathLike[str], device: torch.device, dtype: torch.dtype, precision: str | None
    ) -> None:
        # Extraction alone should not pay for importing transformers.
        import transformers

        from vitfast import freeze

        check_source(name)
        with loading(name, "config"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in _FAMILIES:
            raise ValueError(f"{name} is a {config.model_type}, but the encoder must be a CLIP or a SigLIP")
        with loading(name, "tokenizer or image processor"):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # Pillow's, so that a picture's vector does not depend on whether torchvision is installed.
            self._processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
            preparation, _ = self._processor.get_image_processor_dict(name)
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise ValueError(f"{name} holds no tokenizer")
        model = load_complete(transformers.AutoModel, name, dtype=dtype)
        weights = (x for key, x in sorted(model.state_dict().items()) if key.startswith("vis"))
        arithmetic = [getattr(config.vision_config, field) for field in _ARITHMETIC]
        self.identity = fingerprint(weights, arithmetic, preparation, precision or "float32")
        self.width: int = (
            config.projection_dim if config.model_type == "clip" else config.vision_config.hidden_size
        )
        self._name, self._length = name, config.text_config.max_position_embeddings
        self._model = freeze(model.to(device), precision=precision)

    def prepare(self, picture: Image.Image, name: object) -> Tensor:
        """(3,H,W), as the model's own processor makes it. Several threads may call it."""
        short, long = sorted(picture.size)
        if (self._processor.size.get("shortest_edge") or 0) ** 2 * long / short > _MOST_SCALED_PIXELS:
            raise ValueError(
                f"{name} is {picture.width} x {picture.height}, which is too narrow to be scaled"
            )
        return self._processor(picture, return_tensors="pt").pixel_values[0]

    @torch.inference_mode()
    def pictures(self, pixels: Sequence[Tensor]) -> Tensor:
        batch = torch.stack(list(pixels)).to(self._model.device, self._model.dtype)
        return self._unit(self._model.get_image_features(pixel_values=batch).pooler_output)

    @torch.inference_mode()
    def text(self, text: str) -> Tensor:
        """SigLIP learnt on texts that were padded to its full length, with no mask. To CLIP it is all one."""
        text = whole_characters(text)
        if len(self._tokenizer(text, verbose=False).input_ids) > self._length:
            warnings.warn(f"{self._name} reads only {self._length} tokens of {text!r:.60}", stacklevel=3)
        options = {"padding": "max_length", "padding_side": "right", "truncation": True}
        ids = self._tokenizer(text, max_length=self._length, return_tensors="pt", **options).input_ids
        return self._unit(self._model.get_text_features(input_ids=ids.to(self._model.device)).pooler_output)[
            0
        ]

    def _unit(self, vectors: Tensor) -> Tensor:
        return F.normalize(check_finite(vectors.float().cpu(), str(self._name)), dim=-1)
