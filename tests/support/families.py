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
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}

_TEXT = {
    "bert": ("Bert", TEXT),
    "roberta": ("Roberta", TEXT),
    "xlm-roberta": ("XLMRoberta", TEXT),
    "camembert": ("Camembert", TEXT),
    "distilbert": (
        "DistilBert",
        {"vocab_size": 50, "dim": 32, "n_layers": 3, "n_heads": 2, "hidden_dim": 48},
    ),
    "electra": ("Electra", TEXT | {"embedding_size": 16}),
    "albert": ("Albert", TEXT | {"embedding_size": 16}),
    "mpnet": ("MPNet", TEXT),
    "modernbert": (
        "ModernBert",
        TEXT | SPECIAL | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "nomic-bert": ("NomicBert", TEXT),
    "gte": ("Gte", TEXT),
    "jina-v3": ("JinaEmbeddingsV3", TEXT),
    "eurobert": ("EuroBert", TEXT | SPECIAL | GROUPED | {"mask_token_id": 2}),
    "qwen3": ("Qwen3", TEXT | SPECIAL | GROUPED | {"head_dim": 16}),
}
_OTHERS = {
    "vit": ("ViT", PICTURES),
    "deit": ("DeiT", PICTURES),
    "dinov2": ("Dinov2", DINO),
    "dinov2 with registers": ("Dinov2WithRegisters", DINO | {"use_swiglu_ffn": True}),
    "dinov3": ("DINOv3ViT", PICTURES | {"num_register_tokens": 2}),
    "clip": ("CLIP", TOWERS),
    "siglip": ("Siglip", TOWERS),
    "siglip2": ("Siglip2", TOWERS | {"vision_config": LAYERS | {"num_patches": 9, "patch_size": 4}}),
    "blip": ("Blip", TOWERS | {"text_config": TEXT | SPECIAL | {"sep_token_id": 2}}),
    "vilt": ("Vilt", TEXT | PICTURES),
    "visual-bert": ("VisualBert", TEXT | {"visual_embedding_dim": 8}),
}
# The oldest supported transformers lacks GTE.
FAMILIES = {name: row for name, row in (_TEXT | _OTHERS).items() if hasattr(transformers, row[0] + "Model")}
TEXT_FAMILIES = [family for family in FAMILIES if family in _TEXT]


def build(family, head="Model", **changes):
    """In eval mode. Its weights are far from their start, at which norms and biases would do nothing."""
    prefix, sizes = FAMILIES[family]
    model = getattr(transformers, prefix + head)(getattr(transformers, prefix + "Config")(**sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def inputs_for(family):
    ids = torch.randint(3, 49, MASK.shape)
    ids[:, 2] = 49
    text, pictures = {"input_ids": ids, "attention_mask": MASK}, {"pixel_values": torch.randn(3, 3, 12, 12)}
    if family == "qwen3" or "text_config" in FAMILIES[family][1]:  # a causal query must see some key
        text["attention_mask"] = MASK.index_fill(1, torch.tensor(0), 1)
    shapes = torch.tensor([[3, 3], [2, 3], [1, 4]])
    present = (torch.arange(9) < shapes.prod(1, keepdim=True)).long()
    match family:
        case "clip" | "siglip" | "blip":
            return text | pictures
        case "siglip2":
            patches = torch.randn(3, 9, 48)
            return text | {"pixel_values": patches, "pixel_attention_mask": present, "spatial_shapes": shapes}
        case "vilt":  # which would draw the order of a picture's patches
            return text | {"image_embeds": torch.randn(3, 9, 32), "pixel_mask": present}
        case "visual-bert":
            return text | {"visual_embeds": torch.randn(3, 9, 8), "visual_attention_mask": present}
    return text if family in TEXT_FAMILIES else pictures
