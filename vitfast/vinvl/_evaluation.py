"""Mean average precision, by pycocotools."""

import contextlib
import copy
import io
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from vitfast._extras import import_extra
from vitfast.training import Run
from vitfast.vinvl._checkpoints import LabelMap
from vitfast.vinvl._coco import Aliases, PathLike, open_annotated, read_coco
from vitfast.vinvl._config import make_config
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._model import AttrRCNN

# As detectors are usually scored. Extraction keeps fewer boxes, and does not refine them.
_SCORING = {
    "MODEL.ATTRIBUTE_ON": False,
    "MODEL.ROI_HEADS.NMS_FILTER": 0,
    "MODEL.ROI_HEADS.SCORE_THRESH": 0.05,
    "MODEL.ROI_HEADS.MIN_DETECTIONS_PER_IMG": 0,
    "TEST.IGNORE_BOX_REGRESSION": False,
    "TEST.OUTPUT_FEATURE": False,
}
_STATISTICS = {"mAP": 0, "mAP50": 1, "mAP75": 2, "recall": 8}  # their places in pycocotools' summary


class Evaluation:
    """Scores the classes of an annotation file that the detector knows, by name or alias."""

    def __init__(
        self,
        model: AttrRCNN,
        annotations: PathLike,
        images: PathLike,
        aliases: Aliases,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        import_extra("pycocotools", "train")
        self.cfg = make_config(model.cfg, _SCORING | dict(overrides or {}))
        self.photos = read_coco(annotations, images)
        known = {
            index: aliases(name) for index, name in (model.label_map or LabelMap({}, {})).classes.items()
        }
        present = {aliases(one.name) for photo in self.photos for one in photo.instances}
        self.unknown = sorted(present - set(known.values()))
        categories = {name: index for index, name in enumerate(sorted(present - set(self.unknown)), 1)}
        if not categories:
            raise ValueError(
                f"{annotations} has no box of a class in the detector's label map; see --aliases"
            )
        self._categories = {label: categories[name] for label, name in known.items() if name in categories}
        self._truth = [
            {
                "image_id": index,
                "category_id": category,
                "bbox": list(one.bbox),
                "area": one.area,
                "iscrowd": one.crowd,
            }
            for index, photo in enumerate(self.photos)
            for one in photo.instances
            if (category := categories.get(aliases(one.name)))
        ]

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> tuple[int, Tensor]:
        photo = self.photos[index]
        return index, prepare(self.cfg, open_annotated(photo.path, photo.size))

    def __call__(self, model: AttrRCNN, run: Run) -> dict[str, float]:
        """Pictures go one at a time, so that no padding changes the result."""
        model = copy.copy(model)
        model.cfg = self.cfg

        def detect(batch: list[tuple[int, Tensor]]) -> list[dict[str, Any]]:
            ((index, pixels),) = batch
            found = model(pixels)[0].resize(self.photos[index].size).convert("xywh")
            rows = zip(
                *(x.tolist() for x in (found.bbox, *map(found.get_field, ("labels", "scores")))), strict=True
            )
            return [
                {"image_id": index, "category_id": self._categories[label], "bbox": box, "score": score}
                for box, label, score in rows
                if label in self._categories
            ]

        return self.score(run.map(detect, self, list, 1))

    def score(self, detections: list[dict[str, Any]]) -> dict[str, float]:
        if not detections:
            return dict.fromkeys(_STATISTICS, 0.0)
        with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints as it goes
            truth = import_extra("pycocotools.coco", "train").COCO()
            truth.dataset = {
                "info": {},
                "images": [{"id": index} for index in range(len(self))],
                "categories": [{"id": index} for index in set(self._categories.values())],
                "annotations": [{"id": index, **one} for index, one in enumerate(self._truth, 1)],
            }
            truth.createIndex()
            scorer = import_extra("pycocotools.cocoeval", "train").COCOeval(
                truth, truth.loadRes(detections), "bbox"
            )
            scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        return {name: float(scorer.stats[place]) for name, place in _STATISTICS.items()}
