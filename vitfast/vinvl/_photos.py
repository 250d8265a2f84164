"""From a picture to a caption, an answer or a match score: the detector, then a fine-tuned OSCAR+."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vitfast.vinvl._extractor import RegionExtractor
from vitfast.vinvl._model import AttrRCNN
from vitfast.vinvl._pictures import Picture
from vitfast.vinvl._regions import Regions

if TYPE_CHECKING:
    from vitfast.oscar import Image

Name = str | os.PathLike[str]


class Scored(NamedTuple):
    """A caption, an answer or a text to match.

    Args:
        text: the words.
        score: the model's confidence, from 0 to 1.
    """

    text: str
    score: float


class _Reader:
    """Both models, checked against each other. A checkpoint that would leave a weight random is refused."""

    _task: str

    def __init__(
        self,
        model: Name,
        detector: Name | AttrRCNN | RegionExtractor,
        answers: Name | None,
        precision: str | None = None,
        **options: Any,
    ) -> None:
        # Extraction alone should not pay for importing transformers.
        from vitfast import freeze
        from vitfast.oscar import FeatureSource, Pipeline

        self._pipeline = Pipeline.load(model, self._task, answers)
        trained_on = self._pipeline.setup.detector
        if not isinstance(detector, RegionExtractor):
            stored = dict(trained_on.settings) if trained_on else {}
            usual = stored.pop("MODEL.ROI_HEADS.NMS_FILTER", 2)
            overrides = {**stored, **(options.pop("overrides", None) or {})}
            options = {"nms_filter": usual, **options}
            detector = RegionExtractor(detector, overrides=overrides, precision=precision, **options)
        elif options:
            raise TypeError(f"{', '.join(options)} cannot change a RegionExtractor that is built already")
        self.extractor = detector
        if (needed := self._pipeline.model.config.img_feature_dim) != detector.width:
            raise ValueError(
                f"{model} reads features {needed} wide, but this detector's are {detector.width}"
            )
        if trained_on is not None:
            found = FeatureSource.of(detector.identity())
            trained_on.warn_unless(found, f"this detector differs from the one that {model} was trained with")
        autocast = detector.dtype if precision is None else torch.float32
        freeze(self._pipeline.to(detector.model.device, autocast).model, precision=precision)

    def _look(self, picture: Picture | Regions) -> "Image":
        from vitfast.oscar import Image

        regions = picture if isinstance(picture, Regions) else self.extractor(picture)
        if len(regions) and (width := regions.features.shape[1]) != self.extractor.width:
            raise ValueError(f"these regions are {width} wide, but the model reads {self.extractor.width}")
        features = regions.features.reshape(len(regions), self.extractor.width)
        return Image(features, regions.names, regions.scores.tolist())

    def _warn_if_cut(self, text: str, room: int) -> None:
        if len(self._pipeline.tokenizer.encode(text)) > room:
            warnings.warn(f"OSCAR+ reads only {room} tokens of {text!r:.60}", stacklevel=3)


class Captioner(_Reader):
    """Describes a picture in a sentence.

    Args:
        model: an OSCAR+ captioning checkpoint, as a folder or a Hugging Face name.
        detector: a `RegionExtractor`, or what makes one with `options`.
        options: arguments of `RegionExtractor`, of which `precision` holds for OSCAR+ too.
    """

    _task = "caption"

    def __init__(self, model: Name, detector: Name | AttrRCNN | RegionExtractor, **options: Any) -> None:
        super().__init__(model, detector, None, **options)

    def __call__(self, picture: Picture | Regions, num_beams: int = 5, constrained: bool = False) -> Scored:
        """The caption and its confidence. `constrained` makes it name the surest objects."""
        return Scored(*self._pipeline.caption([self._look(picture)], constrained, num_beams)[0])


class Answerer(_Reader):
    """Answers questions about a picture.

    Args:
        model: an OSCAR+ checkpoint for VQA or GQA, as a folder or a Hugging Face name.
        detector, options: as for `Captioner`.
        answers: the checkpoint's ans2label file, if it holds none.
    """

    _task = "vqa"

    def __init__(
        self,
        model: Name,
        detector: Name | AttrRCNN | RegionExtractor,
        answers: Name | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, detector, answers, **options)

    def __call__(self, picture: Picture | Regions, question: str, top: int = 1) -> list[Scored]:
        """The best answers. For several questions, pass `extractor(picture)` to run the detector once."""
        if top < 1:
            raise ValueError(f"top must be at least 1, not {top}")
        checked_texts("question", [question])
        image, inputs = self._look(picture), self._pipeline.inputs
        self._warn_if_cut(question, inputs.room_beside(inputs.tag_ids(image.names)))
        (answers,) = self._pipeline.answer([question], [image], top)
        return [Scored(*answer) for answer in answers]


class Matcher(_Reader):
    """Scores how well texts describe a picture.

    Args:
        model: an OSCAR+ retrieval checkpoint, as a folder or a Hugging Face name.
        detector, options: as for `Captioner`.
    """

    _task = "retrieval"

    def __init__(self, model: Name, detector: Name | AttrRCNN | RegionExtractor, **options: Any) -> None:
        super().__init__(model, detector, None, **options)

    def __call__(self, picture: Picture | Regions, texts: str | Iterable[str]) -> list[Scored]:
        """Each text in turn, with the probability that it describes the picture."""
        texts = checked_texts("texts", [texts] if isinstance(texts, str) else list(texts))
        for text in texts:
            self._warn_if_cut(text, self._pipeline.setup.layout.max_seq_length - 2)
        scores = self._pipeline.match(texts, [self._look(picture)])[0].tolist()
        return [Scored(*pair) for pair in zip(texts, scores, strict=True)]


def checked_texts(name: str, texts: Sequence[str]) -> Sequence[str]:
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"{name} must be text, and not empty")
    return texts
