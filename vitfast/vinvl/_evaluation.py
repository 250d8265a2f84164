"""Mean average precision: of detection and localisation by pycocotools, and of attributes on true boxes."""

import contextlib
import io
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vitfast import ops
from vitfast._extras import import_extra
from vitfast.training import Run
from vitfast.vinvl._boxes import BoxList, clip
from vitfast.vinvl._checkpoints import LabelMap
from vitfast.vinvl._coco import Aliases, PathLike, Photo, open_annotated, plain_name, read_annotations
from vitfast.vinvl._config import GIVEN_BOXES, make_config
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._model import AttrRCNN

# As detectors are usually scored. Extraction keeps fewer boxes, and does not refine them.
_SCORING = {
    "MODEL.ROI_HEADS.NMS_FILTER": 0,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.05,
    "MODEL.ROI_HEADS.MIN_DETECTIONS_PER_IMG": 0,
    "TEST.IGNORE_BOX_REGRESSION": False,
    "TEST.OUTPUT_FEATURE": False,
}
_STATISTICS = {"mAP": 0, "mAP50": 1, "mAP75": 2, "recall": 8}  # their places in pycocotools' summary
_ANY_CLASS = 1

Records = list[dict[str, Any]]  # boxes, as pycocotools takes them


class Found(NamedTuple):
    """In one picture."""

    objects: Records
    places: Records  # the same without their classes, and so with one box for an object that got several
    attributes: np.ndarray  # (true boxes that have an attribute, scored attributes)


class Evaluation:
    """Scores the classes and attributes of an annotation file that the detector knows, by name or alias.

    Attributes:
        unknown: the classes that it lacks. Their boxes count for localisation and for attributes.
    """

    def __init__(
        self,
        model: AttrRCNN,
        annotations: PathLike,
        images: PathLike,
        aliases: Aliases,
        overrides: Mapping[str, Any] | None = None,
        white: float | None = None,
    ) -> None:
        import_extra("pycocotools", "train")
        self.white = white
        self.cfg = make_config(model.cfg, {**_SCORING, **(overrides or {}), "MODEL.ATTRIBUTE_ON": False})
        self.photos, names = read_annotations(annotations, images), model.label_map or LabelMap({}, {})
        instances = [(index, one) for index, photo in enumerate(self.photos) for one in photo.instances]
        if all(one.crowd for _, one in instances):
            raise ValueError(f"{annotations} has no box to find")

        known = {label: aliases(name) for label, name in names.classes.items()}
        present = {aliases(one.name) for _, one in instances}
        self.unknown = sorted(present - set(known.values()))
        categories = {name: index for index, name in enumerate(sorted(present - set(self.unknown)), 1)}
        self._categories = {label: categories[name] for label, name in known.items() if name in categories}
        self._truth = [
            {"image_id": index, "category_id": categories.get(aliases(one.name))}
            | {"bbox": list(one.bbox), "area": one.area, "iscrowd": one.crowd}
            for index, one in instances
        ]

        self._described = [one for _, one in instances if one.described]
        named = {name for one in self._described for name in one.attributes}
        predicted = names.attributes if model.cfg.MODEL.ATTRIBUTE_ON else {}
        self._attributes = {i: plain for i, name in predicted.items() if (plain := plain_name(name)) in named}
        self.unknown_attributes = sorted(named - set(self._attributes.values()))

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[int, Tensor]:
        photo = self.photos[index]
        return index, prepare(self.cfg, open_annotated(photo.path, photo.size, self.white))

    def __call__(self, model: AttrRCNN, run: Run) -> dict[str, float]:
        """Pictures go one at a time, so that no padding changes the result."""
        head, count = "MODEL.ROI_ATTRIBUTE_HEAD", self.cfg.MODEL.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES
        every_score = {
            "POSTPROCESS_ATTRIBUTES_THRESHOLD": 0,
            "MAX_NUM_ATTR_PER_IMG": 0,
            "MAX_NUM_ATTR_PER_OBJ": count,
        }
        detector = model.with_settings(self.cfg)
        describer = detector.with_settings({**GIVEN_BOXES, "MODEL.ATTRIBUTE_ON": True, head: every_score})

        def look(batch: list[tuple[int, Tensor]]) -> list[Found]:
            ((index, pixels),) = batch
            photo = self.photos[index]
            objects, places = self._records(index, detector(pixels)[0].resize(photo.size))
            return [Found(objects, places, self._describe(describer, photo, pixels))]

        return self.score(run.map(look, self, list, 1))

    def score(self, results: list[Found]) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if self._categories:
            truth = [one for one in self._truth if one["category_id"]]
            metrics |= self._precision(truth, [one for found in results for one in found.objects])
        truth = [one | {"category_id": _ANY_CLASS} for one in self._truth]
        localisation = self._precision(truth, [one for found in results for one in found.places])
        metrics |= {f"localisation_{name}": value for name, value in localisation.items()}
        if self._attributes:
            columns = np.concatenate([found.attributes for found in results]).T
            metrics["attribute_mAP"] = fmean(
                average_precision(scores, np.array([name in one.attributes for one in self._described]))
                for name, scores in zip(self._attributes.values(), columns, strict=True)
            )
        return metrics

    def _records(self, index: int, found: BoxList) -> tuple[Records, Records]:
        scores, labels = found.get_field("scores"), found.get_field("labels").tolist()
        pairs = zip(found.convert("xywh").bbox.tolist(), scores.tolist(), strict=True)
        records = [{"image_id": index, "bbox": box, "score": score} for box, score in pairs]
        objects = [
            record | {"category_id": self._categories[label]}
            for record, label in zip(records, labels, strict=True)
            if label in self._categories
        ]
        kept = ops.nms(found.bbox, scores, self.cfg.MODEL.ROI_HEADS.NMS).tolist()
        return objects, [records[row] | {"category_id": _ANY_CLASS} for row in kept]

    def _describe(self, describer: AttrRCNN, photo: Photo, pixels: Tensor) -> np.ndarray:
        boxes = BoxList([one.bbox for one in photo.instances if one.described], photo.size, "xywh")
        if not (self._attributes and len(boxes)):
            return np.empty((0, len(self._attributes)), np.float32)
        corners = boxes.convert("xyxy").bbox
        target = BoxList(clip(corners, corners.new_tensor(photo.size)), photo.size)
        (found,) = describer(pixels, [target.resize(pixels.shape[:0:-1])])
        by_label = found.get_field("attr_scores").gather(1, found.get_field("attr_labels").argsort(dim=1))
        return by_label[:, list(self._attributes)].cpu().numpy()

    def _precision(self, truth: Records, detections: Records) -> dict[str, float]:
        if not detections:
            return dict.fromkeys(_STATISTICS, 0.0)
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            coco = import_extra("pycocotools.coco", "train").COCO()
            coco.dataset = {
                "info": {},
                "images": [{"id": index} for index in range(len(self))],
                "categories": [{"id": index} for index in {one["category_id"] for one in truth}],
                "annotations": [{"id": index, **one} for index, one in enumerate(truth, 1)],
            }
            coco.createIndex()
            scorer = import_extra("pycocotools.cocoeval", "train").COCOeval(
                coco, coco.loadRes(detections), "bbox"
            )
            scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        return {name: float(scorer.stats[place]) for name, place in _STATISTICS.items()}


def average_precision(scores: np.ndarray, right: np.ndarray) -> float:
    """The mean, over the right ones, of the share of right ones among all that score at least as high."""
    every, wanted = np.sort(-scores), np.sort(-scores[right])
    return float((wanted.searchsorted(wanted, "right") / every.searchsorted(wanted, "right")).mean())
