"""What programs import from maskrcnn_benchmark and scene_graph_benchmark, beside the detector."""

import os
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from yacs.config import CfgNode

from vitfast.io import read_settings, read_text
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._checkpoints import load_weights
from vitfast.vinvl._config import DEFAULTS, check_known, flatten, make_config, parsed
from vitfast.vinvl._inputs import prepare, resized

_FOR_SCRIPTS = {  # which the detector does not read
    "MODEL.DEVICE": "cuda" if torch.cuda.device_count() else "cpu",
    "MODEL.WEIGHT": "",
    "DATALOADER.NUM_WORKERS": 4,
    "DATASETS.TRAIN": (),
    "DATASETS.TEST": (),
    "DATASETS.LABELMAP_FILE": "",
    "TEST.IMS_PER_BATCH": 8,
    "DATA_DIR": "./datasets",
    "OUTPUT_DIR": ".",
}
_OF_SCENE_GRAPHS = "MODEL.ATTRIBUTE_ON", "MODEL.ROI_ATTRIBUTE_HEAD."


class Settings(CfgNode):
    """The original lists hundreds of keys, mostly for other networks. Here a file may bring its own, and
    `AttrRCNN` checks them."""

    def merge_from_file(self, cfg_filename: str | os.PathLike[str]) -> None:
        if not isinstance(tree := read_settings(cfg_filename, "yaml"), dict):
            raise ValueError(f"{cfg_filename}: expected a detector's settings")
        self.merge_from_other_cfg(tree)

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        if len(cfg_list) % 2:
            raise ValueError(f"expected keys and values in turn, but {cfg_list[-1]!r} has no value")
        given = dict(zip(cfg_list[::2], cfg_list[1::2], strict=True))
        check_known(flatten(given), flatten(self))
        self.merge_from_other_cfg(given)

    def merge_from_other_cfg(self, cfg_other: Mapping[str, Any]) -> None:
        for key, value in flatten(cfg_other).items():
            *sections, name = key.split(".")
            node = self
            for section in sections:
                node = node.setdefault(section, Settings())
            node[name] = parsed(value)


cfg, sg_cfg = Settings(), Settings()
cfg.merge_from_other_cfg(flatten(DEFAULTS) | _FOR_SCRIPTS)
sg_cfg.merge_from_other_cfg(
    {key: x for key, x in flatten(DEFAULTS).items() if key.startswith(_OF_SCENE_GRAPHS)}
)


class DetectronCheckpointer:
    """Fills a detector from a file. Unlike the original, it refuses one that would leave a weight random.

    Args:
        cfg: the settings, which are not read.
        model: an `AttrRCNN`, on any device.
        save_dir: a folder, whose file `last_checkpoint` may name the latest weights.
    """

    def __init__(self, cfg: object, model: nn.Module, save_dir: str | os.PathLike[str] = "") -> None:
        self.cfg, self.model, self.save_dir = cfg, model, save_dir

    def load(self, f: str | os.PathLike[str] | None = None, use_latest: bool = True) -> dict[str, Any]:
        """Load the weights, in place. It returns an empty dict: an optimizer's state is not read.

        Args:
            f: a .pth or .safetensors file.
            use_latest: prefer the file that `last_checkpoint` names, if there is one.
        """
        if use_latest and (latest := Path(self.save_dir, "last_checkpoint")).is_file():
            f = read_text(latest).strip()
        if not f:
            warnings.warn("no checkpoint was named, so the detector's weights stay as they are", stacklevel=2)
            return {}
        model = self.model.module if hasattr(self.model, "module") else self.model
        assert isinstance(model, nn.Module)
        anchors = {key: x for key, x in model.state_dict().items() if ".anchor_generator." in key}
        load_weights(model, Path(f), anchors)
        return {}


def build_transforms(
    cfg: Mapping[str, Any], is_train: bool = False
) -> Callable[..., tuple[Tensor, BoxList | None]]:
    """A function from a PIL picture and its `target`, if any, to the detector's input and the scaled target.

    Args:
        cfg: the detector's settings.
        is_train: take one of the training sizes, and flip at random.
    """
    return _Transform(cfg, is_train)


class _Transform:  # a class, so that a data loader can send it to its workers
    def __init__(self, settings: Mapping[str, Any], training: bool) -> None:
        self.cfg, self.training = make_config(settings), training

    def __call__(self, image: Image.Image, target: BoxList | None = None) -> tuple[Tensor, BoxList | None]:
        settings, size = self.cfg.INPUT, None
        if self.training:
            size = resized(image.size, random.choice(settings.MIN_SIZE_TRAIN), settings.MAX_SIZE_TRAIN)
        pixels = prepare(self.cfg, image.convert("RGB"), size)
        flips = self.training and random.random() < settings.HORIZONTAL_FLIP_PROB_TRAIN
        if target is not None:
            corners = target.convert("xyxy").resize(pixels.shape[:0:-1])
            if flips:
                corners.bbox[:, [0, 2]] = pixels.shape[2] - 1 - corners.bbox[:, [2, 0]]
            target = corners.convert(target.mode)
        return pixels.flip(2) if flips else pixels, target


def set_seed(seed: int, n_gpu: int = 0) -> None:
    """Seed Python, NumPy and torch.

    Args:
        seed: a whole number.
        n_gpu: is not read. Every GPU is seeded.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
