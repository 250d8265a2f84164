"""`vitfast bert`: a text encoder of any family that `fuse` takes."""

from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from vitfast import labelling


class Commands(labelling.Commands):
    def load(self, to_train: bool) -> labelling.OneHead:
        name, auto = self.args.model, AutoModelForSequenceClassification
        config = labelling.load_config(name)
        if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise ValueError(f"{name} is a {config.model_type} model, but one that classifies text is needed")
        tokenizer = labelling.load_tokenizer(name, config)
        if getattr(config, "pad_token_id", 0) is None:  # by which a causal model finds a text's last token
            config.pad_token_id = tokenizer.pad_token_id
        return labelling.OneHead(auto, *labelling.load_classifier(auto, name, config, to_train), tokenizer)
