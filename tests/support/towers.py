"""A tiny random CLIP or SigLIP, with its tokenizer and image processor."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = ["<pad>", "<unk>", "<s>", "</s>", *"abcdefgh"]
LENGTH = 8


def save_towers(folder, family="siglip", width=16, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(
        family,
        text_config={**sizes, **special, "vocab_size": len(WORDS), "max_position_embeddings": LENGTH},
        vision_config={**sizes, "image_size": 16, "patch_size": 8},
        projection_dim=12,
    )
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 3)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>").save_pretrained(folder)
    square = {"height": 16, "width": 16}
    if family == "clip":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
    else:
        processor = transformers.SiglipImageProcessorPil(size=square)
    processor.save_pretrained(folder)
    return folder
