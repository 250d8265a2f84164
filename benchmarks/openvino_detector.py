"""The detector's convolutions in OpenVINO, with every exact saving that vitfast's lowering makes.

Norms are folded, and stage 5's two openers run once on the map. ROIAlign, the output layers and NMS are left
out, and cost the peer nothing: each run of regions is given the same pooled values, in the layout and the
type that it reads best.
"""

import os
from unittest import mock

import pytest
import torch

from vitfast.vinvl._layers import Folded, fold

REGIONS_IN_A_RUN = 10


class OpenVinoDetector:
    @torch.no_grad()
    def __init__(self, model, image, precision):
        with mock.patch.dict(os.environ, CI="true"):  # or it sends usage reports, from its import on
            self.ov = pytest.importorskip("openvino")
        self.ops, self.is_narrow = self.ov.opset13, precision == "bfloat16"
        layer4 = model.roi_heads.box.feature_extractor.head.layer4
        first, *rest = (block.folded() for block in layer4)
        self.runs = model.cfg.MODEL.RPN.POST_NMS_TOP_N_TEST // REGIONS_IN_A_RUN

        pixels, x = self.input(image[None].permute(0, 2, 3, 1), self.ov.Type.f32)
        stem, *stages = model.backbone.body
        x = self.ops.relu(self.convolve(x, fold(stem.conv1, stem.bn1)))
        x = self.ops.max_pool(x, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)
        for block in (block.folded() for stage in stages for block in stage):
            x = self.bottleneck(x, block)
        head = model.rpn.head.conv
        maps = [x, self.convolve(x, Folded(head.weight, head.bias, head))]
        maps += [self.convolve(x, layer, is_hoisted=True) for layer in (first.conv1, first.shortcut)]
        self.on_picture = self.compiled([self.ops.transpose(x, [0, 2, 3, 1]) for x in maps], [pixels])

        bins = model.cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION
        sizes = [
            (-(-bins // layer.conv.stride[0]), len(layer.bias)) for layer in (first.conv1, first.shortcut)
        ]
        pooled = [torch.rand(REGIONS_IN_A_RUN, side, side, width) for side, width in sizes]
        kind = self.ov.Type.bf16 if self.is_narrow else self.ov.Type.f32
        inputs, (branch, shortcut) = zip(*(self.input(values, kind) for values in pooled), strict=True)
        x = self.finish(first, branch, shortcut)
        for block in rest:
            x = self.bottleneck(x, block)
        self.on_regions = self.compiled([self.ops.reduce_mean(x, [2, 3])], inputs)
        x = layer4[1:](first.finish(*(values.permute(0, 3, 1, 2) for values in pooled)))
        self.expected_means = x.mean((2, 3))

    def results(self):
        """The feature map, and the means of the last run of regions."""
        requests = self.on_picture, self.on_regions
        cells, means = (torch.from_numpy(request.get_output_tensor(0).data.copy()) for request in requests)
        return cells.permute(0, 3, 1, 2), means

    def __call__(self):
        for request in (self.on_picture, *[self.on_regions] * self.runs):
            request.infer(share_outputs=True)

    def input(self, values, kind):
        """`values` are channels-last."""
        parameter = self.ops.parameter(list(values.shape), kind)
        values = values.contiguous().to(torch.bfloat16 if kind == self.ov.Type.bf16 else torch.float32)
        tensor = self.ov.Tensor(kind, list(values.shape))
        tensor.data.view("uint8")[:] = values.view(torch.uint8).numpy()
        return (parameter, tensor), self.ops.transpose(self.ops.convert(parameter, "f32"), [0, 3, 1, 2])

    def compiled(self, results, inputs):
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_HYPER_THREADING": True,  # so that it has as many threads as torch
            "INFERENCE_PRECISION_HINT": "bf16" if self.is_narrow else "f32",
        }
        parameters, tensors = map(list, zip(*inputs, strict=True))
        model = self.ov.Model(results, parameters)
        request = self.ov.Core().compile_model(model, "CPU", settings).create_infer_request()
        request.set_input_tensors(dict(enumerate(tensors)))
        return request

    def bottleneck(self, x, block):
        shortcut = x if block.shortcut is None else self.convolve(x, block.shortcut)
        return self.finish(block, self.ops.relu(self.convolve(x, block.conv1)), shortcut)

    def finish(self, block, branch, shortcut):
        branch = self.ops.relu(self.convolve(branch, block.conv2))
        return self.ops.relu(self.ops.add(self.convolve(branch, block.conv3), shortcut))

    def convolve(self, x, layer, is_hoisted=False):
        conv, weight = layer.conv, layer.weight.detach()
        window = (1, 1) if is_hoisted else conv.stride, conv.padding, conv.padding, conv.dilation
        if conv.groups > 1:
            x = self.ops.group_convolution(x, weight.unflatten(0, (conv.groups, -1)).numpy(), *window)
        else:
            x = self.ops.convolution(x, weight.numpy(), *window)
        return x if is_hoisted else self.ops.add(x, layer.bias.detach().view(1, -1, 1, 1).numpy())
