"""The published recipes."""

from typing import Any, NamedTuple

from vitfast.oscar._classifiers import ImageBertForMultipleChoice, ImageBertForSequenceClassification
from vitfast.oscar._config import BertConfig, check_config
from vitfast.oscar._inputs import Layout
from vitfast.oscar._language import BertForImageCaptioning, BertImgForPreTraining

_LARGE_WIDTH = 1024


class Recipe(NamedTuple):
    layout: Layout
    model_class: Any
    config: dict[str, object]
    training: dict[str, Any]  # fields of `Settings`; a fine-tuning batch is that of one rank
    eval_batch_size: int
    large: dict[str, object]  # what a large model changes in `config` and `training`
    constant_rate: bool = False  # after the warm-up, instead of a linear decay

    def sized(self, config: BertConfig) -> "Recipe":
        check_config(config)
        changes = self.large if config.hidden_size >= _LARGE_WIDTH else {}
        return self._replace(
            config={name: changes.get(name, value) for name, value in self.config.items()},
            training={name: changes.get(name, value) for name, value in self.training.items()},
        )


def _tuning(batch_size: int, lr: float, epochs: int, warmup: int = 0) -> dict[str, float]:
    return {"batch_size": batch_size, "lr": lr, "epochs": epochs, "warmup": warmup, "weight_decay": 0.05}


_LINEAR = {"classifier": "linear", "hidden_dropout_prob": 0.3}
_CAPTION_LAYOUT = Layout(70, 50, max_seq_a_length=40)
_CAPTIONING = {"tie_weights": True, "freeze_embedding": True, "hidden_dropout_prob": 0.1}
_PLAIN_LOSS = {"label_smoothing": 0, "drop_worst_ratio": 0, "drop_worst_after": 0}

RECIPES = {
    "pretrain": Recipe(
        Layout(35, 50),
        BertImgForPreTraining,
        {"num_contrast_classes": 3, "hidden_dropout_prob": 0.1},
        {"batch_size": 1024, "lr": 5e-5, "steps": 2_000_000, "warmup": 0, "weight_decay": 0.01, "clip": 10.0},
        eval_batch_size=256,
        large={"lr": 3e-5},
    ),
    "vqa": Recipe(
        Layout(128, 50),
        ImageBertForSequenceClassification,
        {**_LINEAR, "loss_type": "bce"},
        _tuning(32, 5e-5, 25),
        eval_batch_size=256,
        large={"batch_size": 24, "lr": 3e-5},
    ),
    "gqa": Recipe(
        Layout(165, 45),
        ImageBertForSequenceClassification,
        {**_LINEAR, "loss_type": "xe"},
        _tuning(48, 5e-5, 5),
        eval_batch_size=256,
        large={},
    ),
    "nlvr2": Recipe(
        Layout(55, 40, use_tags=False),
        ImageBertForMultipleChoice,
        {
            **_LINEAR,
            "classifier": "mlp",
            "cls_hidden_scale": 3,
            "num_choice": 2,
            "num_labels": 2,
            "loss_type": "xe",
        },
        _tuning(72, 3e-5, 20, warmup=10_000),
        eval_batch_size=64,
        large={"batch_size": 24, "warmup": 5000, "cls_hidden_scale": 2},
    ),
    "retrieval": Recipe(
        Layout(70, 70),
        ImageBertForSequenceClassification,
        {**_LINEAR, "hidden_dropout_prob": 0.1, "num_labels": 2, "loss_type": "sfmx"},
        _tuning(16, 2e-5, 30),
        eval_batch_size=64,
        large={"lr": 7.5e-6},
    ),
    "caption": Recipe(
        _CAPTION_LAYOUT,
        BertForImageCaptioning,
        {**_CAPTIONING, "label_smoothing": 0.1, "drop_worst_ratio": 0.2, "drop_worst_after": 20_000},
        _tuning(64, 3e-5, 60),
        eval_batch_size=64,
        large={"lr": 1e-5},
    ),
    "nocaps": Recipe(
        _CAPTION_LAYOUT,
        BertForImageCaptioning,
        {**_CAPTIONING, **_PLAIN_LOSS},
        _tuning(64, 1e-4, 30),
        eval_batch_size=2,
        large={},
    ),
}

SELF_CRITICAL = {
    "caption": RECIPES["caption"]._replace(
        training=_tuning(16, 3e-6, 75), large={"batch_size": 6, "lr": 8e-7, "epochs": 25}
    ),
    "nocaps": RECIPES["nocaps"]._replace(training=_tuning(14, 5e-6, 50), constant_rate=True),
}
