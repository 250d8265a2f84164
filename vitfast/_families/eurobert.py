"""EuroBERT: Llama's layers, which see in both directions."""

from transformers.models.eurobert import modeling_eurobert as original

from vitfast._families._llama import LikeLlama, describe_llama, llama_adapter


class EuroBertModel(LikeLlama, original.EuroBertModel):
    _adapter = llama_adapter(original, "EuroBert", describe_llama)
