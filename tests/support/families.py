"""A tiny model of each family that `fuse` takes, with inputs."""

import torch
import transformers

from tests.support.twins import MASK

LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = LAYERS | {"vocab_size": 50, "max_position_embeddings": 40}
PICTURES = LAYERS | {"image_size": 12, "patch_size": 4}
DINO = {name: value for name, value in PICTURES.items() if name != "intermediate_size"}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 49}
TOWERS = {"text_config": TEXT | SPECIAL, "vision_config": PICTURES}

FAMILIES = {
    "bert": ("Bert", TEXT),
    "roberta": ("Roberta", TEXT),
    "xlm-roberta": ("XLMRoberta", TEXT),
    "distilbert": (
        "DistilBert",
        {"vocab_size": 50, "dim": 32, "n_layers": 3, "n_heads": 2, "hidden_dim": 48},
    ),
    "electra": ("Electra", TEXT | {"embedding_size": 16}),
    "mpnet": ("MPNet", TEXT),
    "modernbert": (
        "ModernBert",
        TEXT | SPECIAL | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "vit": ("ViT", PICTURES),
    "deit": ("DeiT", PICTURES),
    "dinov2": ("Dinov2", DINO),
    "dinov2 with swiglu": ("Dinov2", DINO | {"use_swiglu_ffn": True}),
    "clip": ("CLIP", TOWERS),
    "siglip": ("Siglip", TOWERS),
}
TEXT_FAMILIES = [family for family, (_, sizes) in FAMILIES.items() if "vocab_size" in sizes]


def build(family, head="Model", **changes):
    """In eval mode. Its weights are far from their start, at which norms and biases would do nothing."""
    prefix, sizes = FAMILIES[family]
    model = getattr(transformers, prefix + head)(getattr(transformers, prefix + "Config")(**sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def inputs_for(family):
    sizes = FAMILIES[family][1]
    ids = torch.randint(3, 49, MASK.shape)
    ids[:, 2] = 49
    text, pictures = {"input_ids": ids, "attention_mask": MASK}, {"pixel_values": torch.randn(3, 3, 12, 12)}
    if "text_config" in sizes:  # a causal query must see some key
        return text | pictures | {"attention_mask": MASK.index_fill(1, torch.tensor(0), 1)}
    return text if family in TEXT_FAMILIES else pictures
