"""The detector that a training run starts from: random, an ImageNet classifier's, or an earlier detector."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vitfast.io import check_memory
from vitfast.vinvl._checkpoints import (
    ATTRIBUTE_STAGE,
    BOX_STAGE,
    LabelMap,
    local_copy,
    only_file,
    read_weights,
)
from vitfast.vinvl._coco import plain_name
from vitfast.vinvl._config import BLOCKS, Config, make_config
from vitfast.vinvl._model import AttrRCNN

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # red first
_BATCH_NORM_EPSILON = 1e-5
_ADVICE = "The backbone is a ResNet or ResNeXt 50, 101 or 152 with timm's or torchvision's keys"


def new_detector(cfg: Config, overrides: Mapping[str, Any], names: LabelMap) -> AttrRCNN:
    counts = {
        "MODEL.ROI_BOX_HEAD.NUM_CLASSES": len(names.classes) + 1,
        "MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES": len(names.attributes) + 1,
    }
    cfg = make_config(cfg, {**overrides, **counts})
    with torch.device("meta"):
        weights = sum(param.numel() for param in AttrRCNN(cfg).parameters())
    check_memory(f"a detector of {weights:,} weights", 4 * weights, "the widths in MODEL.RESNETS")
    model = AttrRCNN(cfg)
    model.label_map = names if model.cfg.MODEL.ATTRIBUTE_ON else LabelMap(names.classes, {})
    return model


def from_imagenet(name: str, cfg: Config, overrides: Mapping[str, Any], names: LabelMap) -> AttrRCNN:
    """The classifier settles depth and width. Its last stage becomes the detector's stage 5."""
    path = local_copy(name, ["model.safetensors"], _ADVICE)
    if (file := only_file(path, "model.safetensors", "*.pth") if path.is_dir() else path) is None:
        raise FileNotFoundError(f"{name} holds no model.safetensors or .pth file. {_ADVICE}")
    weights = read_weights(file)
    model = new_detector(make_config(cfg, _architecture(name, weights)), overrides, names)
    state = {}
    for key, own in model.state_dict().items():
        source = re.sub(r"^(backbone\.body\.(stem\.)?|.*\.feature_extractor\.head\.)", "", key)
        if source == key:
            continue
        if source not in weights or weights[source].shape != own.shape:
            raise ValueError(f"{name} has no {source} of shape {tuple(own.shape)}. {_ADVICE}")
        state[key] = weights[source].float() + (_BATCH_NORM_EPSILON if key.endswith("running_var") else 0)
    # The first convolution takes over the classifier's normalisation and its order of colours.
    stem = "backbone.body.stem.conv1.weight"
    state[stem] = (state[stem] / (255 * torch.tensor(_IMAGENET_STD)).view(3, 1, 1)).flip(1)
    model.load_state_dict(state, strict=False)
    return model


def _architecture(name: str, weights: dict[str, Tensor]) -> dict[str, Any]:
    blocks = [{key.split(".")[1] for key in weights if key.startswith(f"layer{i}.")} for i in (1, 2, 3)]
    body = {counts: body for body, counts in BLOCKS.items()}.get(tuple(map(len, blocks)))  # type: ignore[arg-type]
    if (
        body is None
        or not {"conv1.weight", "layer1.0.conv2.weight", "layer1.0.conv3.weight"} <= weights.keys()
    ):
        raise ValueError(f"{name} is another kind of network. {_ADVICE}")
    inner, per_group = weights["layer1.0.conv2.weight"].shape[:2]
    return {
        "MODEL.BACKBONE.CONV_BODY": body,
        "MODEL.RESNETS.NUM_GROUPS": inner // per_group,
        "MODEL.RESNETS.WIDTH_PER_GROUP": per_group,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
        "MODEL.RESNETS.STEM_OUT_CHANNELS": len(weights["conv1.weight"]),
        "MODEL.RESNETS.RES2_OUT_CHANNELS": len(weights["layer1.0.conv3.weight"]),
        "INPUT.TO_BGR255": True,
        "INPUT.PIXEL_MEAN": tuple(round(255 * mean, 3) for mean in reversed(_IMAGENET_MEAN)),
        "INPUT.PIXEL_STD": (1, 1, 1),
    }


def from_detector(name: str, overrides: Mapping[str, Any], names: LabelMap) -> AttrRCNN:
    """The outputs of classes and attributes carry over by name. New ones, and a new head, start fresh."""
    earlier = AttrRCNN.from_pretrained(name)
    model, stored = new_detector(earlier.cfg, overrides, names), earlier.state_dict()
    before = earlier.label_map or LabelMap({}, {})
    classes, attributes = (_shared_ids(*tables) for tables in zip(names, before, strict=True))
    by_name = {"cls_score": classes, "cls_embedding": classes, "attr_score": attributes}
    if not model.cfg.MODEL.CLS_AGNOSTIC_BBOX_REG:
        by_name["predictor.bbox_pred"] = (4 * classes[..., None] + torch.arange(4)).flatten(1)
    for key, own in model.state_dict().items():
        source = stored.get(key, stored.get(key.replace(ATTRIBUTE_STAGE, BOX_STAGE)))
        if source is None and key.startswith("attribute."):
            continue
        ids = next((ids for layer, ids in by_name.items() if f".{layer}." in key), None)
        if source is None or source.shape[ids is not None :] != own.shape[ids is not None :]:
            raise ValueError(
                f"{name} has no {key} of shape {tuple(own.shape)}: these settings change the network"
            )
        if ids is None:
            own.copy_(source)
        else:
            own[ids[0]] = source[ids[1]]
    return model


def _shared_ids(now: dict[int, str], before: dict[int, str]) -> Tensor:
    """(2,n): the ids now and before of the background and of each name that both have."""
    earlier = {plain_name(name): index for index, name in before.items()}
    pairs = ((index, earlier.get(plain_name(name))) for index, name in now.items())
    return torch.tensor([(0, 0), *(pair for pair in pairs if pair[1] is not None)]).T
