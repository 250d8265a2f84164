"""Detectors with random weights whose outputs vary enough to tell a right answer from a wrong one."""

import torch

from vitfast.vinvl import AttrRCNN, LabelMap, load_config
from vitfast.vinvl._layers import FrozenBatchNorm2d

NARROW = {
    "MODEL.BACKBONE.CONV_BODY": "R-50-C4",
    "MODEL.RESNETS.NUM_GROUPS": 2,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 4,
    "MODEL.RPN.ANCHOR_SIZES": (16, 32, 64),
    "MODEL.RPN.POST_NMS_TOP_N_TEST": 30,
    "MODEL.RPN.POST_NMS_TOP_N_TRAIN": 30,
    "MODEL.ROI_BOX_HEAD.NUM_CLASSES": 7,
    "MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES": 20,
    "MODEL.ROI_ATTRIBUTE_HEAD.CLS_EMD_DIM": 8,
    "MODEL.ROI_ATTRIBUTE_HEAD.ATTR_EMD_DIM": 8,
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.MAX_SIZE_TEST": 128,
    "INPUT.MIN_SIZE_TRAIN": (48, 64),
}
EXTRACTING = {
    "MODEL.ROI_HEADS.NMS_FILTER": 2,
    "TEST.OUTPUT_FEATURE": True,
    "TEST.IGNORE_BOX_REGRESSION": True,
}


@torch.no_grad()
def random_detector(overrides=None, base=NARROW, seed=0):
    torch.manual_seed(seed)
    model = AttrRCNN(load_config(None, base | EXTRACTING | (overrides or {})))
    for name, module in model.named_modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.weight.mul_(torch.empty_like(module.weight).uniform_(0.6, 1))
            module.running_var.uniform_(0.7, 1.3)
            module.bias.normal_(0, 0.05), module.running_mean.normal_(0, 0.05)
        elif isinstance(module, (torch.nn.Linear, torch.nn.Conv2d)) and module.bias is not None:
            module.weight.normal_(
                0, (0.3 if "bbox" in name or "rpn" in name else 2) / module.weight[0].numel() ** 0.5
            )
    classes = range(1, model.cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES)
    attributes = range(1, model.cfg.MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES)
    model.label_map = LabelMap({i: f"thing {i}" for i in classes}, {i: f"trait {i}" for i in attributes})
    return model.eval()
