"""From pictures to the regions that OSCAR+ reads."""

import copy
import hashlib
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, overload

import torch
from PIL import Image
from torch import Tensor

from vitfast.io import BATCH, WHITE
from vitfast.training import fingerprint
from vitfast.vinvl._boxes import BoxList
from vitfast.vinvl._checkpoints import WHAT_TO_GET, LabelMap
from vitfast.vinvl._config import GIVEN_BOXES, make_config
from vitfast.vinvl._given_boxes import check_within
from vitfast.vinvl._inputs import prepare
from vitfast.vinvl._model import AttrRCNN, freeze_detector
from vitfast.vinvl._pictures import Picture, open_picture
from vitfast.vinvl._regions import POSITION_VALUES, Regions

_WINDOW = 4  # batches that are read ahead, and searched for pictures of one size
_MOST_READ_AHEAD = 256  # pictures


class _Loaded(NamedTuple):
    pixels: Tensor
    size: tuple[int, int]  # the picture's own
    boxes: BoxList | None  # to describe, scaled as the pixels are


class RegionExtractor:
    """A frozen detector with its pre- and post-processing.

    Args:
        detector: what `AttrRCNN.from_pretrained` takes, or a model, which is copied.
        nms_filter: 2 is class-agnostic. Released OSCAR+ checkpoints were reportedly trained on 1.
        overrides: other settings, by dotted key.
        label_map: a file of names, if none lies beside the weights.
        device: by default a GPU if there is one.
        dtype: of the convolutions. Scores and boxes are computed in float32.
        precision: of their products, as for `vitfast.freeze`: "float32", "bfloat16" or "int8".
        batch_size: the most pictures in one pass. Only those of one size share a pass, since padding would
            make a picture's features depend on its neighbours.
        white: the value of white in pictures of 16 bits or more, such as 4095.
    """

    white: float | None = None
    precision: str | None = None

    def __init__(
        self,
        detector: str | os.PathLike[str] | AttrRCNN,
        *,
        nms_filter: int = 2,
        overrides: Mapping[str, Any] | None = None,
        label_map: str | os.PathLike[str] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        precision: str | None = None,
        batch_size: int | None = None,
        white: float | None = None,
    ) -> None:
        if white is not None:
            self.white = WHITE.check("white", white)
        if batch_size is not None:
            BATCH.check("batch_size", batch_size)
        settings = {"MODEL.ROI_HEADS.NMS_FILTER": nms_filter, "TEST.IGNORE_BOX_REGRESSION": True}
        settings |= {**(overrides or {}), "TEST.OUTPUT_FEATURE": True}
        if isinstance(detector, AttrRCNN):
            model = copy.deepcopy(detector)
            model.cfg = make_config(model.cfg, settings)
        else:
            model = AttrRCNN.from_pretrained(detector, settings)
        if (names := model.label_map if label_map is None else LabelMap.read(Path(label_map))) is None:
            raise ValueError(
                f"the detector came with no label map, so its classes have no names. {WHAT_TO_GET}"
            )
        if names.classes.keys() != set(range(1, classes := model.cfg.MODEL.ROI_BOX_HEAD.NUM_CLASSES)):
            raise ValueError(
                f"the label map has {len(names.classes)} classes, but the detector ids 1 to {classes - 1}"
            )
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.model, self.label_map = freeze_detector(model.to(device), dtype, precision), names
        self.precision = precision
        self.dtype, self.width = dtype, model.roi_heads.box.feature_extractor.width + POSITION_VALUES
        self.batch_size = batch_size or (1 if device.type == "cpu" else 8)

    @overload
    def __call__(self, pictures: Picture, boxes: Any = None) -> Regions: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Iterable[Picture]) -> list[Regions]: ...
    def __call__(self, pictures: Any, boxes: Any = None) -> Regions | list[Regions]:
        """The regions of a path or PIL image, or of each of several.

        Args:
            pictures: one, or an iterable of them.
            boxes: (n,4) in the pixels of a single picture: describe these, in order, and no others.
        """
        if isinstance(pictures, (str, os.PathLike, Image.Image)):
            return self._detect([self._load(pictures, boxes)])[0]
        if boxes is not None:
            raise ValueError("boxes go with a single picture, not with a list")
        results = []
        for result in self.stream(pictures):
            if isinstance(result, ValueError):
                raise result
            results.append(result)
        return results

    def stream(
        self, pictures: Iterable[Picture], boxes: Iterable[Any] | None = None
    ) -> Iterator[Regions | ValueError]:
        """For each picture in turn its regions, or the reason why it is unreadable. Threads read ahead.

        Args:
            pictures: paths or PIL images.
            boxes: for each picture (n,4) in its pixels: describe these, in order, and no others.
        """
        pairs = ((x, None) for x in pictures) if boxes is None else zip(pictures, boxes, strict=True)
        pool = ThreadPoolExecutor(min(self.batch_size, 4))
        length = 1 if self.batch_size == 1 else min(_WINDOW * self.batch_size, _MOST_READ_AHEAD)

        def request() -> list[Any]:
            return [pool.submit(self._load, *pair, True) for pair in itertools.islice(pairs, length)]

        try:
            coming = request()
            while coming:
                window, coming = coming, request()
                results: dict[int, Regions | ValueError] = {}
                by_size = defaultdict(list)
                for index, future in enumerate(window):
                    try:
                        by_size[future.result().pixels.shape].append(index)
                    except ValueError as error:
                        results[index] = error
                for group in by_size.values():
                    for start in range(0, len(group), self.batch_size):
                        batch = group[start : start + self.batch_size]
                        results.update(
                            zip(batch, self._detect([window[i].result() for i in batch]), strict=True)
                        )
                yield from (results[index] for index in range(len(window)))
        finally:
            pool.shutdown(cancel_futures=True)

    def identity(self) -> dict[str, Any]:
        """A digest of the `weights`, and the `settings`, as an extraction's manifest holds them."""
        classifier = self.model.roi_heads.box.predictor.cls_score.weight.float().cpu().numpy().tobytes()
        settings = {section: self.model.cfg[section] for section in ("MODEL", "INPUT", "TEST")}
        return {
            "weights": hashlib.sha256(classifier + json.dumps(self.label_map).encode()).hexdigest(),
            "settings": json.loads(json.dumps(settings, default=str)),
        }

    @property
    def arithmetic(self) -> str:
        """The name of the type in which the convolutions multiply."""
        return self.precision or str(self.dtype).removeprefix("torch.")

    def digest(self) -> str:
        """A digest of all that decides a picture's regions, with every weight."""
        return fingerprint(self.model, self.identity(), self.arithmetic, self.white)

    def _load(self, picture: Picture, boxes: Any, must_fit: bool = False) -> _Loaded:
        pixels = prepare(self.model.cfg, image := open_picture(picture, self.white))
        if boxes is None:
            return _Loaded(pixels, image.size, None)
        given = BoxList(boxes, image.size)
        if must_fit:
            check_within(given.bbox.cpu(), image.size, picture)
        return _Loaded(pixels, image.size, given.resize(pixels.shape[:0:-1]))

    @torch.no_grad()
    def _detect(self, batch: Sequence[_Loaded]) -> list[Regions]:
        pixels, sizes, boxes = zip(*batch, strict=True)
        found = (
            self.model(pixels) if boxes[0] is None else self.model.with_settings(GIVEN_BOXES)(pixels, boxes)
        )
        return [self._regions(own.resize(size)) for own, size in zip(found, sizes, strict=True)]

    def _regions(self, found: BoxList) -> Regions:
        boxes, fields = found.bbox.cpu(), found.extra_fields
        attributes: list[dict[str, float]] = [{} for _ in boxes]
        if "attr_scores" in fields:
            rows = zip(fields["attr_labels"].tolist(), fields["attr_scores"].tolist(), strict=True)
            names = self.label_map.attributes
            attributes = [{names.get(i, str(i)): p for i, p in zip(*row, strict=True) if p} for row in rows]
        corners = boxes / torch.tensor(found.size * 2)
        return Regions(
            found.size,
            boxes,
            [self.label_map.classes[label] for label in fields["labels"].tolist()],
            fields["scores"].cpu(),
            attributes,
            torch.cat([fields["box_features"].cpu(), corners, corners[:, 2:] - corners[:, :2]], 1),
        )
