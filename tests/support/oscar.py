"""Tiny OSCAR+ models and batches, and the same network written with transformers' BERT."""

import torch
import transformers
from torch.nn import functional as F

from tests.support.twins import NO_DROPOUT, TINY
from vitfast.oscar import BertConfig

VOCABULARY, WIDTH = 30, 10
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_ids": [2], "mask_token_id": 3}

# Seven text positions and four regions, each with padding at its end.
MASK = torch.tensor([[1, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0], [1] * 11, [1, 1, 1, 1, 1, 0, 0, 1, 0, 0, 0]])


def tiny_config(**changes):
    regions = {"img_feature_dim": WIDTH, "use_img_layernorm": 1, "img_layer_norm_eps": 1e-12}
    return BertConfig(VOCABULARY, **TINY | NO_DROPOUT | regions | {"loss_type": "xe"} | changes)


def tiny_model(model_class, **changes):
    model = model_class(tiny_config(**changes)).eval()
    with torch.no_grad():  # fresh biases are zero and fresh norms are one, which would hide mistakes
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def pair_batch():
    return {
        "input_ids": torch.randint(4, VOCABULARY, (3, 7)),
        "token_type_ids": torch.randint(2, (3, 7)),
        "attention_mask": MASK,
        "img_feats": torch.randn(3, 4, WIDTH),
    }


def caption_batch(slots=7):
    """Three images, with 3, 0 and 1 tags and 2, 4 and 1 regions."""
    seen = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 0, 0, 0]])
    real = F.pad(seen, (slots, 0), value=1)
    mask = real[:, :, None] * F.pad(seen, (slots, 0))[:, None]
    mask[:, :slots, :slots] = torch.ones(slots, slots).tril()
    return {
        "input_ids": torch.randint(4, VOCABULARY, (3, slots + 3)),
        "token_type_ids": (torch.arange(slots + 3) >= slots).long().expand(3, -1),
        "attention_mask": mask,
        "img_feats": torch.randn(3, 4, WIDTH),
    }


def on_transformers(encoder):
    """A function with `encoder`'s parameters that does what the original does, on every padded position."""
    config = transformers.BertConfig(**encoder.config.to_dict(), attn_implementation="eager")
    bert = transformers.BertModel(config).to(encoder.img_embedding.weight.device).eval()  # with its buffers
    for name, _ in list(bert.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        setattr(bert.get_submodule(owner), attribute, encoder.get_parameter(name))

    def forward(input_ids, token_type_ids, attention_mask, img_feats, position_ids=None):
        text = bert.embeddings(input_ids, token_type_ids, position_ids)
        hidden = torch.cat([text, encoder.LayerNorm(encoder.img_embedding(img_feats))], dim=1)
        mask = attention_mask[:, None, None] if attention_mask.dim() == 2 else attention_mask[:, None]
        hidden = bert.encoder(hidden, (1.0 - mask) * -10000)[0]
        return hidden, bert.pooler(hidden)

    return forward


def to_device(batch, device):
    return {name: value.to(device) for name, value in batch.items()}
