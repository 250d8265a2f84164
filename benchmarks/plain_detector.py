"""The detector layer by layer, as scene_graph_benchmark runs it: torch's convolutions, each batch norm on its
own, torchvision's ROIAlign and NMS, and stage 5 a second time for the attributes.

It shares no code with vitfast's, so it serves as a test oracle too. One image, filter mode 2, no regression.
"""

import math

import torch
import torch.nn.functional as F
from torchvision.ops import nms, roi_align


class PlainDetector:
    def __init__(self, cfg, weights):
        self.cfg, self.weights = cfg.MODEL, weights

    def __call__(self, image):
        heads = self.cfg.ROI_HEADS
        features = self.backbone(image[None])
        boxes = self.proposals(features, *image.shape[1:])
        pooled = self.regions(features, boxes)
        scores, labels = self.linear("roi_heads.box.predictor.cls_score", pooled).softmax(1)[:, 1:].max(1)
        rows = ((boxes[:, 2:] >= boxes[:, :2]).all(1) & (scores > 0.01 * heads.SCORE_THRESH)).nonzero()[:, 0]
        rows = rows[nms(boxes[rows], scores[rows], heads.NMS)]
        count = max(int((scores[rows] >= heads.SCORE_THRESH).sum()), heads.MIN_DETECTIONS_PER_IMG)
        rows = rows[: min(count, heads.DETECTIONS_PER_IMG)]
        found = {"boxes": boxes[rows], "scores": scores[rows], "labels": labels[rows] + 1}
        attributes = self.attributes(self.regions(features, found["boxes"]), found["labels"])
        return found | {"box_features": pooled[rows], "attr_scores": attributes}

    def backbone(self, images):
        x = self.normed("backbone.body.stem.conv1", "backbone.body.stem.bn1", images, stride=2, padding=3)
        x = F.max_pool2d(x.relu_(), 3, 2, 1)
        for stage in (1, 2, 3):
            x = self.stage(f"backbone.body.layer{stage}", x, min(stage, 2))
        return x

    def proposals(self, features, height, width):
        rpn, (rows, columns) = self.cfg.RPN, features.shape[2:]
        hidden = self.conv("rpn.head.conv", features, padding=1).relu_()
        scores = self.conv("rpn.head.cls_logits", hidden).permute(0, 2, 3, 1).flatten().sigmoid()
        deltas = self.conv("rpn.head.bbox_pred", hidden).permute(0, 2, 3, 1).reshape(-1, 4)
        ys, xs = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
        shifts = 16 * torch.stack([xs, ys, xs, ys], -1).view(-1, 1, 4).to(features.device)
        anchors = (shifts + self.weights["rpn.anchor_generator.cell_anchors.0"]).view(-1, 4)
        scores, best = scores.topk(min(rpn.PRE_NMS_TOP_N_TEST, len(scores)))
        anchors, deltas = anchors[best], deltas[best]
        size = anchors[:, 2:] - anchors[:, :2] + 1
        centre = anchors[:, :2] + size / 2 + deltas[:, :2] * size
        size = size * deltas[:, 2:].clamp(max=math.log(62.5)).exp()
        boxes = torch.cat([centre - size / 2, centre + size / 2 - 1], 1)
        boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width - 1, height - 1] * 2))
        return boxes[nms(boxes, scores, rpn.NMS_THRESH)[: rpn.POST_NMS_TOP_N_TEST]]

    def regions(self, features, boxes):
        head, dilation = self.cfg.ROI_BOX_HEAD, self.cfg.RESNETS.RES5_DILATION
        x = roi_align(features, [boxes], head.POOLER_RESOLUTION, 1 / 16, head.POOLER_SAMPLING_RATIO)
        x = self.stage("roi_heads.box.feature_extractor.head.layer4", x, 1 if dilation > 1 else 2, dilation)
        return x.mean((2, 3))

    def attributes(self, pooled, labels):
        head = self.cfg.ROI_ATTRIBUTE_HEAD
        joined = torch.cat([pooled, self.weights["attribute.predictor.cls_embedding.weight"][labels]], 1)
        hidden = self.linear("attribute.predictor.fc_attr", joined).relu_()
        scores = self.linear("attribute.predictor.attr_score", hidden).softmax(1)[:, 1:]
        return F.threshold(scores, head.POSTPROCESS_ATTRIBUTES_THRESHOLD, 0).topk(head.MAX_NUM_ATTR_PER_OBJ)[
            0
        ]

    def stage(self, name, x, stride, dilation=1):
        resnet, index = self.cfg.RESNETS, 0
        while f"{(block := f'{name}.{index}')}.conv1.weight" in self.weights:
            first, second = (stride, 1) if resnet.STRIDE_IN_1X1 else (1, stride)
            grouped = {"padding": dilation, "dilation": dilation, "groups": resnet.NUM_GROUPS}
            y = self.normed(f"{block}.conv1", f"{block}.bn1", x, stride=first).relu_()
            y = self.normed(f"{block}.conv2", f"{block}.bn2", y, stride=second, **grouped).relu_()
            y = self.normed(f"{block}.conv3", f"{block}.bn3", y)
            if index == 0:
                x = self.normed(f"{block}.downsample.0", f"{block}.downsample.1", x, stride=stride)
            x, stride, index = y.add_(x).relu_(), 1, index + 1
        return x

    def normed(self, conv, norm, x, **options):
        weights = self.weights
        scale = weights[f"{norm}.weight"] * weights[f"{norm}.running_var"].rsqrt()
        shift = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        return self.conv(conv, x, **options) * scale[:, None, None] + shift[:, None, None]

    def conv(self, name, x, **options):
        return F.conv2d(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"), **options)

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])
