"""Each family's declaration, in a module named after its file in transformers. See docs/add-a-family.md."""

from vitfast._families.bert import LikeBert, bert_adapter
from vitfast._families.vit import vit_adapter

__all__: list[str] = []
