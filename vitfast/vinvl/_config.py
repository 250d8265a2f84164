"""The detector's settings, under the names and with the defaults of scene_graph_benchmark."""

import ast
import copy
import difflib
import os
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vitfast.io import CLASSES, PIXELS, SHARE, Range, read_settings
from vitfast.ops import CONVENTIONS

BLOCKS = {"R-50-C4": (3, 4, 6), "R-101-C4": (3, 4, 23), "R-152-C4": (3, 8, 36)}
STRIDE = 16

DEFAULTS = {
    "MODEL": {
        "ATTRIBUTE_ON": False,
        "CLS_AGNOSTIC_BBOX_REG": False,
        "NMS_CONVENTION": "torchvision",
        "BACKBONE": {"CONV_BODY": "R-50-C4", "FREEZE_CONV_BODY_AT": 2},
        "RESNETS": {
            "NUM_GROUPS": 1,
            "WIDTH_PER_GROUP": 64,
            "STRIDE_IN_1X1": True,
            "STEM_OUT_CHANNELS": 64,
            "RES2_OUT_CHANNELS": 256,
            "RES5_DILATION": 1,
        },
        "RPN": {
            "ANCHOR_SIZES": (32.0, 64.0, 128.0, 256.0, 512.0),
            "ASPECT_RATIOS": (0.5, 1.0, 2.0),
            "STRADDLE_THRESH": 0.0,
            "FG_IOU_THRESHOLD": 0.7,
            "BG_IOU_THRESHOLD": 0.3,
            "BATCH_SIZE_PER_IMAGE": 256,
            "POSITIVE_FRACTION": 0.5,
            "PRE_NMS_TOP_N_TRAIN": 12000,
            "POST_NMS_TOP_N_TRAIN": 2000,
            "PRE_NMS_TOP_N_TEST": 6000,
            "POST_NMS_TOP_N_TEST": 1000,
            "NMS_THRESH": 0.7,
            "MIN_SIZE": 0.0,
            "FORCE_BOXES": False,
        },
        "ROI_HEADS": {
            "FG_IOU_THRESHOLD": 0.5,
            "BG_IOU_THRESHOLD": 0.5,
            "BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0),
            "BATCH_SIZE_PER_IMAGE": 512,
            "POSITIVE_FRACTION": 0.25,
            "SCORE_THRESH": 0.05,
            "NMS": 0.5,
            "DETECTIONS_PER_IMG": 100,
            "MIN_DETECTIONS_PER_IMG": 0,
            "NMS_FILTER": 0,
        },
        "ROI_BOX_HEAD": {
            "NUM_CLASSES": 81,
            "POOLER_RESOLUTION": 14,
            "POOLER_SAMPLING_RATIO": 0,
            "FORCE_BOXES": False,
        },
        "ROI_ATTRIBUTE_HEAD": {
            "SHARE_BOX_FEATURE_EXTRACTOR": True,
            "NUM_ATTRIBUTES": 401,
            "CLS_EMD_DIM": 256,
            "ATTR_EMD_DIM": 512,
            "MAX_NUM_ATTR_PER_IMG": 100,
            "MAX_NUM_ATTR_PER_OBJ": 16,
            "POSTPROCESS_ATTRIBUTES_THRESHOLD": 0.0,
            "LOSS_WEIGHT": 0.5,
        },
    },
    "INPUT": {
        "MIN_SIZE_TRAIN": (800,),
        "MAX_SIZE_TRAIN": 1333,
        "MIN_SIZE_TEST": 800,
        "MAX_SIZE_TEST": 1333,
        "PIXEL_MEAN": (102.9801, 115.9465, 122.7717),
        "PIXEL_STD": (1.0, 1.0, 1.0),
        "TO_BGR255": True,
        "HORIZONTAL_FLIP_PROB_TRAIN": 0.5,
    },
    "DATALOADER": {"SIZE_DIVISIBILITY": 0},
    "TEST": {"OUTPUT_FEATURE": False, "IGNORE_BOX_REGRESSION": False},
}

# Where the released detector departs from the defaults.
X152C4 = {
    "MODEL.ATTRIBUTE_ON": True,
    "MODEL.BACKBONE.CONV_BODY": "R-152-C4",
    "MODEL.RESNETS.NUM_GROUPS": 32,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 300,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 384,
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.2,
    "MODEL.ROI_HEADS.MIN_DETECTIONS_PER_IMG": 10,
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 1595,
    "MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES": 525,
    "MODEL.ROI_ATTRIBUTE_HEAD.POSTPROCESS_ATTRIBUTES_THRESHOLD": 0.05,
    "INPUT.MIN_SIZE_TEST": 600,
    "INPUT.MAX_SIZE_TEST": 1000,
    "INPUT.PIXEL_MEAN": (103.530, 116.280, 123.675),
}

GIVEN_BOXES = {"MODEL.RPN.FORCE_BOXES": True, "MODEL.ROI_BOX_HEAD.FORCE_BOXES": True}

REGIONS = Range(1, 10**5)  # of one picture
LIMITS = {  # of every number in `DEFAULTS`, by the last part of its key
    name: allowed
    for allowed, names in {
        SHARE: "FG_IOU_THRESHOLD BG_IOU_THRESHOLD POSITIVE_FRACTION NMS NMS_THRESH SCORE_THRESH "
        "POSTPROCESS_ATTRIBUTES_THRESHOLD HORIZONTAL_FLIP_PROB_TRAIN",
        PIXELS: "MIN_SIZE_TRAIN MAX_SIZE_TRAIN MIN_SIZE_TEST MAX_SIZE_TEST",
        REGIONS: "BATCH_SIZE_PER_IMAGE POST_NMS_TOP_N_TRAIN POST_NMS_TOP_N_TEST DETECTIONS_PER_IMG",
        CLASSES: "NUM_CLASSES NUM_ATTRIBUTES MAX_NUM_ATTR_PER_OBJ",
        Range(1, 10**7): "PRE_NMS_TOP_N_TRAIN PRE_NMS_TOP_N_TEST",
        Range(0, 10**7): "MIN_DETECTIONS_PER_IMG MAX_NUM_ATTR_PER_IMG",
        Range(1, 4096): "NUM_GROUPS WIDTH_PER_GROUP STEM_OUT_CHANNELS RES2_OUT_CHANNELS "
        "CLS_EMD_DIM ATTR_EMD_DIM",
        Range(1, 64): "RES5_DILATION POOLER_RESOLUTION",
        Range(0, 64): "FREEZE_CONV_BODY_AT POOLER_SAMPLING_RATIO NMS_FILTER",
        Range(0, 1024): "SIZE_DIVISIBILITY",
        Range(1e-3, 1e5): "ANCHOR_SIZES BBOX_REG_WEIGHTS PIXEL_STD",
        Range(0.01, 100.0): "ASPECT_RATIOS",
        Range(0, 1e5): "MIN_SIZE LOSS_WEIGHT PIXEL_MEAN",
        Range(-1e9, 1e9): "STRADDLE_THRESH",
    }.items()
    for name in names.split()
}

# Other values of these keys select networks that are not built here.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "MODEL.META_ARCHITECTURE": ("AttrRCNN", "GeneralizedRCNN"),
    "MODEL.NMS_CONVENTION": CONVENTIONS,
    "MODEL.BACKBONE.CONV_BODY": tuple(BLOCKS),
    "MODEL.RESNETS.TRANS_FUNC": ("BottleneckWithFixedBatchNorm",),
    "MODEL.RESNETS.STEM_FUNC": ("StemWithFixedBatchNorm",),
    "MODEL.RESNETS.STAGE_WITH_DCN": ((False,) * 4,),
    "MODEL.RPN.ANCHOR_STRIDE": ((STRIDE,),),
    "MODEL.RPN.RPN_HEAD": ("SingleConvRPNHead",),
    "MODEL.ROI_HEADS.NMS_FILTER": (0, 1, 2),
    "MODEL.ROI_BOX_HEAD.FEATURE_EXTRACTOR": ("ResNet50Conv5ROIFeatureExtractor",),
    "MODEL.ROI_BOX_HEAD.PREDICTOR": ("FastRCNNPredictor",),
    "MODEL.ROI_BOX_HEAD.POOLER_SCALES": ((1 / STRIDE,),),
    **dict.fromkeys(("MODEL.RPN.USE_FPN", "MODEL.ROI_HEADS.USE_FPN", "TEST.BBOX_AUG.ENABLED"), (False,)),
    **{f"MODEL.{part}_ON": (False,) for part in ("MASK", "KEYPOINT", "RETINANET", "RELATION")},
    "MODEL.RPN_ONLY": (False,),
    "TEST.OUTPUT_ATTRIBUTE_FEATURE": (False,),
    # These come only in the dumps of the authors' own code.
    **dict.fromkeys(("MODEL.BACKBONE.USE_BN", "MODEL.RESNETS.USE_SE"), (False,)),
    "MODEL.RESNETS.BATCHNORM_EPS": (0,),
    "MODEL.ROI_HEADS.NMS_TYPE": ("nms",),
    "MODEL.ROI_HEADS.VOTING.ENABLED": (False,),
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": ("ROIAlign",),
    "TEST.BOX_ACTIVATION_FUNC": ("softmax",),
}
_OLDER_SPELLINGS = {
    "MODEL.ROI_HEADS.NM_FILTER": "MODEL.ROI_HEADS.NMS_FILTER",
    "INPUT.FLIP_PROB_TRAIN": "INPUT.HORIZONTAL_FLIP_PROB_TRAIN",
}
_SCRIPT_KEYS = ("MODEL.WEIGHT", "MODEL.DEVICE", "SOLVER.", "TEST.", "DATA", "OUTPUT_DIR")
_AUGMENTATIONS = {
    f"INPUT.{name}" for name in ("BRIGHTNESS", "CONTRAST", "SATURATION", "HUE", "VERTICAL_FLIP_PROB_TRAIN")
}
_LENGTHS = {"MODEL.ROI_HEADS.BBOX_REG_WEIGHTS": 4, "INPUT.PIXEL_MEAN": 3, "INPUT.PIXEL_STD": 3}
_LONGEST_LIST = 256


class Config(dict[str, Any]):
    """Nested settings, read and set as attributes: `cfg.MODEL.RPN.NMS_THRESH`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def load_config(
    path: str | os.PathLike[str] | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    """The settings in one of the original's yaml files, or in JSON of the same nesting.

    Args:
        path: None gives the settings of the released X152-C4.
        overrides: by dotted key, such as `{"MODEL.ROI_HEADS.NMS_FILTER": 1}`.
    """
    if path is None:
        return make_config(X152C4, overrides)
    tree = read_settings(path, "json" if Path(path).suffix.lower() == ".json" else "yaml")
    try:
        if not isinstance(tree, dict) or "MODEL" not in {str(key).upper() for key in tree}:
            raise ValueError("expected a detector's settings, with a MODEL section")
        cfg = make_config(tree)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return make_config(cfg, overrides)


def make_config(tree: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Config:
    """A checked copy of `tree`, with defaults filled in. Keys that the detector never reads are kept."""
    defaults, given, changes = flatten(DEFAULTS), flatten(tree), flatten(overrides or {})
    check_known(changes, given)
    given |= changes
    cfg = Config()
    for key, value in (defaults | given).items():
        value = _checked(key, parsed(value), defaults[key]) if key in defaults else parsed(value)
        if value not in _CHOICES.get(key, (value,)):
            raise ValueError(f"{key} must be {' or '.join(map(repr, _CHOICES[key]))}, not {value!r}")
        if key not in defaults and key not in _CHOICES:
            _refuse_misspelling(key, defaults)
        *sections, name = key.split(".")
        node = cfg
        for section in sections:
            node = node.setdefault(section, Config())
            if not isinstance(node, Config):
                raise ValueError(f"{key}: {section} is a value, not a section")
        if not isinstance(node.get(name), Config):
            node[name] = copy.deepcopy(value)
        elif value is not None:
            raise ValueError(f"{key} is a section, so it cannot be {value!r}")
    return cfg


def check_known(keys: Iterable[str], present: Container[str]) -> None:
    defaults = flatten(DEFAULTS)
    for key in keys:
        if not (
            key in {*defaults, *_CHOICES, *_AUGMENTATIONS} or key in present or key.startswith(_SCRIPT_KEYS)
        ):
            close = difflib.get_close_matches(key, defaults, 1, 0.3)
            raise ValueError(f"there is no setting {key}" + (f"; did you mean {close[0]}?" if close else ""))


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key. The original reads nested keys alone, so one that is there hides any other spelling."""

    def leaves(node: Mapping[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        for name, value in node.items():
            below = *path, str(name).strip().upper()
            yield from leaves(value, below) if isinstance(value, Mapping) else [(below, value)]

    found = list(leaves(tree, ()))
    nested = {".".join(path): value for path, value in found if "." not in "".join(path)}
    flat = {}
    for path, value in found:
        key = _OLDER_SPELLINGS.get(spelt := ".".join(path), spelt)
        flat[key] = nested.get(key, value)
        if flat[key] is not value and parsed(flat[key]) != parsed(value):
            kind = "flat key" if spelt == key else "older key"
            warnings.warn(
                f"the {kind} {spelt} = {value!r:.40} is ignored, as in the original: the nested "
                f"{key} is {flat[key]!r:.40}",
                stacklevel=3,
            )
    return flat


def parsed(value: Any) -> Any:
    """The original's files hold Python literals, such as `(32, 64)`, which yaml reads as text."""
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # the parser's own depth
            return {"true": True, "false": False}.get(value.strip().lower(), value)
    return tuple(value) if isinstance(value, list) else value


def _checked(key: str, value: Any, default: Any) -> Any:
    if isinstance(default, tuple):
        values = value if isinstance(value, tuple) else (value,)
        if not 0 < len(values) == _LENGTHS.get(key, len(values)) <= _LONGEST_LIST:
            wanted = _LENGTHS.get(key, f"1 to {_LONGEST_LIST}")
            raise ValueError(f"{key} must hold {wanted} numbers, not {value!r:.80}")
        return tuple(_checked(key, item, default[0]) for item in values)
    kinds, wanted = {
        bool: ((bool,), "True or False"),
        int: ((int,), "a whole number"),
        float: ((int, float), "a number"),
        str: ((str,), "text"),
    }[type(default)]
    if type(value) not in kinds:
        raise ValueError(f"{key} must be {wanted}, not {value!r:.80}")
    return value if isinstance(value, (bool, str)) else LIMITS[key.rpartition(".")[2]].check(key, value)


def _refuse_misspelling(key: str, defaults: Mapping[str, Any]) -> None:
    """A setting that is silently ignored changes the features without a trace."""
    if ".FPN_" not in key and (close := difflib.get_close_matches(key, defaults, 1, 0.94)):
        raise ValueError(f"there is no setting {key}; did you mean {close[0]}?")
