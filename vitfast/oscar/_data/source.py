"""Which detector made a feature file. A model answers well only on the features that it was trained on."""

import functools
import operator
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from vitfast.io import read_json

_DECISIVE = (  # the settings that change a picture's regions, and that the weights do not settle
    *(f"INPUT.{name}" for name in ("MIN_SIZE_TEST", "MAX_SIZE_TEST", "PIXEL_MEAN", "PIXEL_STD", "TO_BGR255")),
    *(f"MODEL.RESNETS.{name}" for name in ("STRIDE_IN_1X1", "RES5_DILATION")),
    *(
        f"MODEL.RPN.{name}"
        for name in ("PRE_NMS_TOP_N_TEST", "POST_NMS_TOP_N_TEST", "NMS_THRESH", "MIN_SIZE")
    ),
    *(f"MODEL.ROI_HEADS.{name}" for name in ("NMS_FILTER", "NMS", "SCORE_THRESH", "BBOX_REG_WEIGHTS")),
    *(f"MODEL.ROI_HEADS.{name}" for name in ("MIN_DETECTIONS_PER_IMG", "DETECTIONS_PER_IMG")),
    *(f"MODEL.ROI_BOX_HEAD.{name}" for name in ("POOLER_RESOLUTION", "POOLER_SAMPLING_RATIO")),
    "MODEL.NMS_CONVENTION",
    "TEST.IGNORE_BOX_REGRESSION",
)


class FeatureSource(NamedTuple):
    weights: str  # a digest, or empty if they are unknown
    settings: dict[str, object]  # by dotted key

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> Self:
        """From the `weights` and the nested `settings` of an extraction's manifest."""
        tree = manifest["settings"]
        settings = {key: functools.reduce(operator.getitem, key.split("."), tree) for key in _DECISIVE}
        return cls(str(manifest["weights"]), settings)

    def warn_unless(self, other: "FeatureSource | None", what: str) -> None:
        """`what` says that `other` differs from this one, and is followed by the differences."""
        if other is None:
            return
        found = ["it has other weights"] if self.weights not in ("", other.weights) else []
        for key, value in self.settings.items():
            if (own := other.settings.get(key, value)) != value:
                found.append(f"{key} is {own}, not {value}")
        if found:
            warnings.warn(f"{what}: {'; '.join(found)}", stacklevel=2)


# Oscar's own checkpoints were trained on the features of mode 1, its maintainer says.
RELEASED = FeatureSource("", {"MODEL.ROI_HEADS.NMS_FILTER": 1})


def manifest_of(features: Path) -> Path | None:
    """What `vitfast extract` wrote beside a feature file."""
    name = features.name.removesuffix(".tsv").removesuffix(".feature")
    return path if (path := features.with_name(f"{name}.extract.json")).is_file() else None


def common_source(features: Iterable[Path]) -> FeatureSource | None:
    """That of the first file that has a manifest, with a warning for each file that has another."""
    sources = {}
    for path in filter(None, map(manifest_of, features)):
        try:
            sources[path] = FeatureSource.of(read_json(path))
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error!r})") from error
    first = next(iter(sources), None)
    if first is None:
        return None
    for path, source in sources.items():
        sources[first].warn_unless(source, f"the detector of {path} differs from that of {first}")
    return sources[first]
