"""A transformers classifier of any family. Nothing here knows where a family keeps its head."""

import copy
import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

import vitfast
from vitfast.io import load_partly, loading
from vitfast.labelling._labeller import Labeller
from vitfast.labelling._pixels import Pixels
from vitfast.training import Batch

_ONE_ANSWER = (None, "single_label_classification")


class OneHead(Labeller):
    """It fuses `model`, which `auto`, one of transformers' Auto classes, has made.

    Args:
        is_trained: whether the model's head was trained for this kind of task.
    """

    def __init__(
        self,
        auto: type[AutoModel],
        model: PreTrainedModel,
        is_trained: bool,
        tokenizer: PreTrainedTokenizerBase | None = None,
        pixels: Pixels | None = None,
    ) -> None:
        self._auto, self._is_trained = auto, is_trained
        self._options = (
            {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        )
        self._outputs = _output_names(auto, model.config)
        super().__init__(vitfast.fuse(model), tokenizer, pixels)

    def classes(self, head: str) -> list[str] | None:
        return _classes_in(self.model.config) if self._is_trained else None

    def add_head(self, head: str, classes: Sequence[str]) -> None:
        self.name_classes(head, classes)
        shapes = _without_weights(self._auto, self.model.config)
        for name in self._outputs:
            shape = shapes.get_submodule(name)
            layer = nn.Linear(shape.in_features, shape.out_features, shape.bias is not None)
            nn.init.normal_(layer.weight, std=getattr(self.model.config, "initializer_range", 0.02))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
            self.model.set_submodule(name, layer)
        self.model.num_labels, self._is_trained = len(classes), True

    def name_classes(self, head: str, classes: Sequence[str]) -> None:
        config = self.model.config
        if list(classes) != _classes_in(config) or not gives_one_answer(config):
            _set_classes(config, classes)
            config.problem_type = "regression" if len(classes) == 1 else "single_label_classification"

    def output_layers(self, head: str) -> list[nn.Module]:
        return [self.model.get_submodule(name) for name in self._outputs]

    def logits(self, inputs: Batch, head: str) -> Tensor:
        return self.model(**inputs, **self._options).logits


def load_classifier(
    auto: type[AutoModel], name: str, config: PreTrainedConfig, to_train: bool, **options: object
) -> tuple[PreTrainedModel, bool]:
    """The model, and whether its head is trained for `auto`'s task. For inference, it must be."""
    task, saved_as = auto.__name__.partition("AutoModel")[2], config.architectures or []
    with loading(name, "config"):
        shapes = _without_weights(auto, config)
    options = {"config": config, "dtype": torch.float32, "use_kernels": False} | options
    model, missing = load_partly(auto, name, _added_to_base(shapes) if to_train else (), **options)
    # A tagger's head has the name and the shape of a classifier's.
    is_for_task = not saved_as or any(task in kind for kind in saved_as)
    if not to_train and not is_for_task:
        raise ValueError(f"{name} is a {saved_as[0]}, not a {type(model).__name__}: fine-tune it first")
    return model, is_for_task and not missing


def gives_one_answer(config: PreTrainedConfig) -> bool:
    return config.num_labels == 1 or config.problem_type in _ONE_ANSWER


def _without_weights(auto: type[AutoModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return auto.from_config(copy.deepcopy(config))


def _classes_in(config: PreTrainedConfig) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def _set_classes(config: PreTrainedConfig, classes: Sequence[str]) -> None:
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: index for index, name in enumerate(classes)}
    for timms_own in ("label_names", "num_classes"):  # which would be saved in their place
        vars(config).pop(timms_own, None)


def _output_names(auto: type[AutoModel], config: PreTrainedConfig) -> list[str]:
    """The layers whose width is the number of classes."""
    widths = []
    for classes in ("ab", "abc"):
        _set_classes(config := copy.deepcopy(config), classes)
        layers = _without_weights(auto, config).named_modules()
        widths.append({name: layer.out_features for name, layer in layers if isinstance(layer, nn.Linear)})
    return [name for name, width in widths[0].items() if widths[1][name] != width]


def _added_to_base(model: nn.Module) -> tuple[str, ...]:
    """The prefixes of weights that pre-training need not have made: the head's, and a pooler's."""
    bases = [name for name, part in model.named_children() if isinstance(part, PreTrainedModel)]
    heads = [name for name, _ in model.named_children() if bases and name not in bases]
    return tuple(f"{name}." for name, _ in model.named_modules() if name in heads or name.endswith(".pooler"))
