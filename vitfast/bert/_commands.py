"""`vitfast bert`: the text baseline."""

import torch

from vitfast import labelling
from vitfast.bert._models import BertForSequenceClassification
from vitfast.io import load_complete


class Commands(labelling.Commands):
    def load(self, to_train: bool) -> labelling.OneHead:
        name, new = self.args.model, ("classifier.", "bert.pooler.") if to_train else ()
        config = labelling.load_config(name, "bert")
        model = load_complete(BertForSequenceClassification, name, new, config=config, dtype=torch.float32)
        return labelling.OneHead(model, labelling.load_tokenizer(name, config))
