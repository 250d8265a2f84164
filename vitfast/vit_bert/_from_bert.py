"""BERT's weights, in ViT-BERT's places."""

import os
import warnings

import transformers
from transformers import PreTrainedModel

from vitfast.io import loading
from vitfast.labelling import load_config

_PROJECTIONS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "intermediate": "intermediate.dense",
    "output": "output.dense",
}


def load_bert(name: str | os.PathLike[str]) -> PreTrainedModel:
    """A BERT with its vocabulary head, or a bare one if the checkpoint has none."""
    config = load_config(name, "bert")
    with loading(name, "weights"):
        bert, report = transformers.BertForMaskedLM.from_pretrained(
            name, config=config, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("cls.")):
        raise ValueError(f"{name} is no complete BERT: it lacks {len(missing)} weights, such as {missing[0]}")
    return bert.bert if report["missing_keys"] else bert


def copy_bert(bert: PreTrainedModel, model: PreTrainedModel) -> None:
    pairs = [(model.text_embeddings, bert.base_model.embeddings)]
    if hasattr(bert, "cls"):
        pairs.append((model.vocabulary_head, bert.cls.predictions))
    else:
        warnings.warn("this BERT has no vocabulary head, so vocabulary_head starts at random", stacklevel=3)

    their_norms, our_norms = [], []
    for ours, theirs in zip(model.encoder.layers, bert.base_model.encoder.layer, strict=True):
        pairs += [(getattr(ours, name), theirs.get_submodule(path)) for name, path in _PROJECTIONS.items()]
        their_norms += [theirs.attention.output.LayerNorm, theirs.output.LayerNorm]
        our_norms += [ours.attention_norm, ours.mlp_norm]
    if model.config.norm == "pre":
        # Each norm moves on by a sublayer, to stay before the weights that read it.
        our_norms = [*our_norms[1:], model.encoder.norm]
    for ours, theirs in (*pairs, *zip(our_norms, their_norms, strict=True)):
        ours.load_state_dict(theirs.state_dict())
