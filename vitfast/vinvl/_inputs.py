"""Pictures to the detector's tensors, and the checks on what `forward` is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._config import Config


def resized(size: tuple[int, int], short_side: int, longest: int) -> tuple[int, int]:
    """The (width, height) that a picture is scaled to."""
    short, long = sorted(size)
    if long / short * short_side > longest:
        short_side = round(longest * short / long)
    scaled = (short_side, int(short_side * long / short)) if short_side else (1, longest)
    return scaled if size[0] < size[1] else scaled[::-1]


def prepare(cfg: Config, image: Image.Image, size: tuple[int, int] | None = None) -> Tensor:
    """An RGB picture to (3,H,W), scaled to `size` or else as for testing."""
    settings = cfg.INPUT
    size = size or resized(image.size, settings.MIN_SIZE_TEST, settings.MAX_SIZE_TEST)
    pixels = torch.from_numpy(np.asarray(image.resize(size, Image.Resampling.BILINEAR), dtype=np.float32))
    pixels = pixels.flip(2) if settings.TO_BGR255 else pixels / 255
    return (
        pixels.sub_(torch.tensor(settings.PIXEL_MEAN)).div_(torch.tensor(settings.PIXEL_STD)).permute(2, 0, 1)
    )


def as_batch(images: Any, multiple: int, device: torch.device) -> tuple[Tensor, list[tuple[int, int]]]:
    """A channels-last batch, zero-padded at the right and bottom, and each image's (width, height)."""
    if hasattr(images, "image_sizes"):  # the original's ImageList
        return images.tensors.to(device), [(width, height) for height, width in images.image_sizes]
    images = [images] if isinstance(images, Tensor) and images.dim() != 4 else list(images)
    if not images:
        raise ValueError("images is empty")
    for image in images:
        if not (isinstance(image, Tensor) and image.is_floating_point()):
            found = image.dtype if isinstance(image, Tensor) else type(image).__name__
            raise TypeError(f"images must be float tensors, not {found}; RegionExtractor takes pictures")
        if image.dim() != 3 or len(image) != 3 or not image.numel():
            raise ValueError(f"each of images must have shape (3, H, W), not {tuple(image.shape)}")
    sizes = [(image.shape[2], image.shape[1]) for image in images]
    width, height = (max(side) + -max(side) % (multiple or 1) for side in zip(*sizes, strict=True))
    batch = images[0].new_zeros(len(images), height, width, 3, device=device).permute(0, 3, 1, 2)
    for index, image in enumerate(images):
        batch[index, :, : image.shape[1], : image.shape[2]] = image
    return batch, sizes


def checked_targets(
    cfg: Config, targets: Sequence[BoxList] | None, sizes: list[tuple[int, int]], training: bool
) -> list[BoxList]:
    if targets is None or len(targets) != len(sizes):
        reason = "training" if training else "MODEL.RPN.FORCE_BOXES"
        raise ValueError(f"{reason} needs targets: a BoxList for each of the {len(sizes)} image(s)")
    ranges = {"labels": (1, 1, cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES)} if training else {}
    if training and cfg.MODEL.ATTRIBUTE_ON:
        ranges["attributes"] = (2, 0, cfg.MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES)
    targets = [target.convert("xyxy") for target in targets]
    for index, (target, size) in enumerate(zip(targets, sizes, strict=True)):
        name, boxes = f"targets[{index}]", target.bbox
        if tuple(target.size) != size:
            raise ValueError(f"{name} has size {target.size}, but its image has {size}: use resize({size})")
        if not (boxes.abs() <= 16 * max(size)).all():
            raise ValueError(f"{name} has a box that is not finite, or reaches far outside its image")
        if training and not (boxes[:, 2:] > boxes[:, :2] - 1).all():
            raise ValueError(f"{name} has a box whose x2 or y2 comes before its x1 or y1")
        for field, (rank, least, end) in ranges.items():
            values = target.extra_fields.get(field)
            if not isinstance(values, Tensor) or values.dim() != rank or len(values) != len(boxes):
                raise ValueError(f"{name} needs a field {field!r}: a {rank}-D tensor with a row for each box")
            if not ((values >= least) & (values < end)).all():
                raise ValueError(f"{name} has {field} outside {least} to {end - 1}")
    return targets
