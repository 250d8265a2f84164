"""How a picture becomes a model's input: by the model's own image processor."""

import copy
import inspect
import os

import numpy as np
import transformers
from PIL import Image
from torch import nn
from transformers import BaseImageProcessor, PreTrainedConfig

from vitfast.io import PIXELS, Range, check_limits, loading
from vitfast.training import Batch

Box = tuple[float, float, float, float]

_FACTOR = Range(1e-6, 1e6)
PROCESSOR_LIMITS = {"image_mean": Range(-1e6, 1e6), "image_std": _FACTOR, "rescale_factor": _FACTOR}
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_MODES = {1: "L", 3: "RGB"}


class Pixels:
    """An image processor, known to give every picture one shape.

    Attributes:
        size: the width and height of what it gives, or None if it gives patches of any arrangement.
    """

    def __init__(self, processor: BaseImageProcessor, channels: int = 3) -> None:
        if channels not in _MODES:
            raise ValueError(f"the model must take pictures of 1 or 3 channels, not {channels}")
        self.processor, self.channels = processor, channels
        wide, tall = (self(Image.new("RGB", size))["pixel_values"].shape for size in ((12, 8), (8, 12)))
        if wide != tall:
            raise ValueError("the model's image processor must resize or crop all pictures to one shape")
        self.size = (wide[2], wide[1]) if len(wide) == 3 else None

    def __call__(self, image: Image.Image, **options: bool) -> Batch:
        """With no dimension for the batch."""
        found = self.processor(image.convert(_MODES[self.channels]), return_tensors="pt", **options)
        return {name: values[0] for name, values in found.items()}

    def of_part(self, image: Image.Image, box: Box, mirrored: bool) -> Batch:
        """The whole of `box`, unless the processor cannot be told not to crop again, as timm's."""
        options = {}
        if self.size and hasattr(self.processor, "do_resize"):
            resample, options = self.processor.resample, {"do_resize": False, "do_center_crop": False}
            image = image.convert(_MODES[self.channels]).resize(self.size, resample, box)
        else:
            image = image.crop(box)
        return self(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image, **options)

    def at_side(self, side: int) -> "Pixels":
        """For squares of this side. A crop keeps its share of the picture."""
        if self.size == (side, side):
            return self
        processor = copy.deepcopy(self.processor)
        if self.size is None or not getattr(processor, "size", None):
            raise ValueError("the size of this model's pictures cannot be changed")
        square = type(processor.size)(height=side, width=side)
        if processor.do_center_crop:
            sides = {
                name: round(value * side / min(self.size)) for name, value in dict(processor.size).items()
            }
            processor.size, processor.crop_size = type(square)(**sides), square
        else:
            processor.size = square
        return Pixels(processor, self.channels)


def pixels_for(model: nn.Module, name: str, side: int | None = None) -> Pixels:
    """By the processor of the checkpoint `name`, at `side` or at the only size that the model takes."""
    config = vision_config(model.config)
    side = side or (config.image_size if has_fixed_size(model) else None)
    if side is not None and not isinstance(side, int):
        raise ValueError("the model must take square pictures")
    if config.model_type in ("vit", "vit-bert") and not _has_processor(name):
        return Pixels(image_processor(config), config.num_channels)
    processor = load_processor(name)
    if side and getattr(processor, "do_resize", True) is False:
        # This changes no picture that the model could take as it is.
        processor.do_resize, processor.size = True, type(processor.size)(height=side, width=side)
    with loading(name, "image processor"):
        pixels = Pixels(processor, getattr(config, "num_channels", 3))
    return pixels.at_side(side) if side else pixels


def vision_config(config: PreTrainedConfig) -> PreTrainedConfig:
    return getattr(config, "vision_config", config)


def has_fixed_size(model: nn.Module) -> bool:
    """transformers' sign of it is that other sizes must be asked for."""
    models = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return any("interpolate_pos_encoding" in inspect.signature(part.forward).parameters for part in models)


def load_processor(name: str) -> BaseImageProcessor:
    with loading(name, "image processor"):
        processor = transformers.AutoImageProcessor.from_pretrained(
            name, backend="pil", trust_remote_code=False
        )
        for field in ("size", "crop_size"):
            sides = dict(getattr(processor, field, None) or {})
            check_limits(sides, dict.fromkeys(sides, PIXELS), f"{field}.")
        check_limits(fields := processor.to_dict(), PROCESSOR_LIMITS)
        if fields.get("do_normalize") and None in (fields.get("image_mean"), fields.get("image_std")):
            raise ValueError("do_normalize needs image_mean and image_std")
    return processor


def normalisation_of(name: str) -> tuple[float | list[float], float | list[float]]:
    """A ViT's mean and deviation of pixels from 0 to 1: numbers, or one for each channel."""
    if not _has_processor(name):
        return 0.5, 0.5
    processor = load_processor(name)
    white = round(255 * (processor.rescale_factor if processor.do_rescale else 1), 6)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return (np.array(mean) / white).tolist(), (np.array(std) / white).tolist()


def image_processor(config: PreTrainedConfig) -> BaseImageProcessor:
    """ViT's own: the whole picture, between -1 and 1."""
    halves, size = [0.5] * config.num_channels, {"height": config.image_size, "width": config.image_size}
    return transformers.ViTImageProcessorPil(size=size, image_mean=halves, image_std=halves)


def _has_processor(name: str) -> bool:
    return not os.path.isdir(name) or any(
        os.path.exists(os.path.join(name, file)) for file in _PROCESSOR_FILES
    )
