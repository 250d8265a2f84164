"""One valid call of each op, by keyword, for tests that treat all ops alike."""

import torch

from vitfast import ops


def _floats(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def _boxes(*batch):
    corners = 20 * torch.rand(*batch, 9, 2)
    return {"boxes": torch.cat([corners, corners + 8], dim=-1), "scores": torch.rand(*batch, 9)}


DIFFERENTIABLE = {
    "attention": lambda: (
        _floats(q=(2, 3, 5, 16), k=(2, 3, 7, 16), v=(2, 3, 7, 16))
        | {"attn_mask": torch.rand(2, 1, 5, 7) < 0.7}
    ),
    "attention_packed": lambda: (
        _floats(q=(6, 2, 16), k=(9, 2, 16), v=(9, 2, 16))
        | {"q_offsets": torch.tensor([0, 2, 6]), "k_offsets": torch.tensor([0, 5, 9])}
    ),
    "patch_embed": lambda: _floats(
        images=(2, 3, 8, 12), weight=(10, 3, 4, 4), bias=(10,), cls_token=(1, 1, 10), pos_embed=(1, 7, 10)
    ),
    "add_layer_norm": lambda: _floats(
        x=(2, 5, 12), residual=(2, 5, 12), weight=(12,), bias=(12,), x_bias=(12,)
    ),
}
ALL = DIFFERENTIABLE | {
    "masked_grad_merge": lambda: (
        _floats(text_grad=(5, 7), image_grad=(5, 7)) | {"mask": torch.rand(5, 7) < 0.5}
    ),
    "nms": lambda: _boxes() | {"iou_threshold": 0.3},
    "nms_padded": lambda: _boxes(2) | {"iou_threshold": 0.3, "max_output": 4},
    "batched_nms": lambda: _boxes() | {"idxs": torch.randint(3, (9,)), "iou_threshold": 0.3},
}


def call(name, arguments):
    return getattr(ops, name)(**arguments)


def trainable(name, device="cpu"):
    return {
        key: value.to(device).requires_grad_(value.is_floating_point())
        for key, value in DIFFERENTIABLE[name]().items()
    }
