"""From the options of `vitfast vinvl train` to its task: flags win over a yaml, and it over defaults."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from vitfast._old_files import DETECTOR_DEFAULTS, FIRST_DETECTOR_DEFAULTS
from vitfast.training import Settings, fingerprint
from vitfast.vinvl._checkpoints import LabelMap
from vitfast.vinvl._config import Config, load_config, make_config
from vitfast.vinvl._corpus import Augmented, Corpus
from vitfast.vinvl._model import AttrRCNN
from vitfast.vinvl._solver import EDITION, SCALES, Solver, training_config
from vitfast.vinvl._start import from_detector, from_imagenet, new_detector
from vitfast.vinvl._training import Detection

_ATTRIBUTE_LOSS_WEIGHT = 1.25  # the paper's
_FROM_THE_CORPUS = "NUM_CLASSES", "NUM_ATTRIBUTES"


class Recipe:
    """The arguments are the command's options. `begun` is the stored recipe of the run that it resumes."""

    def __init__(
        self,
        *,
        backbone: str,
        detector: str | None,
        settings: str | None,
        attributes: bool,
        overrides: Mapping[str, str],
        optimizer: str | None,
        begun: Mapping[str, Any],
    ) -> None:
        if detector and settings:
            raise ValueError("--detector brings its own settings: change them with --set, not --settings")
        self._backbone, self._detector, self._file = backbone, detector, settings
        self._attributes, self._overrides = attributes, overrides
        self._edition = begun.get(DETECTOR_DEFAULTS, EDITION)
        scales = FIRST_DETECTOR_DEFAULTS["INPUT"] if self._edition == 1 else SCALES
        self._cfg = load_config(settings, None if settings else {"INPUT": scales})
        changes = {key: value for key, value in overrides.items() if key.startswith("SOLVER.")}
        if not isinstance(section := make_config(self._cfg, changes).get("SOLVER") or {}, Mapping):
            raise ValueError(f"{settings}: SOLVER must be a section, not {section!r:.40}")
        self.solver = Solver.of(section, optimizer, bool(detector), self._edition)

    def task(self, corpus: Corpus, settings: Settings, white: float | None) -> Detection:
        torch.manual_seed(settings.seed)
        model, start = self._model(corpus.label_map, Path(settings.out or ""))
        asked, model.cfg = model.cfg, training_config(model.cfg, self._edition)
        for message in self._overruled(asked, model.cfg, settings):
            warnings.warn(message, stacklevel=1)
        return Detection(model, Augmented(corpus, model.cfg, white), self.solver, start, self._edition)

    def _model(self, names: LabelMap, out: Path) -> tuple[AttrRCNN, str | None]:
        """With a fingerprint of its weights, unless they are the run's own, and so have moved on."""
        overrides: dict[str, Any] = {
            "MODEL.ATTRIBUTE_ON": self._attributes,
            "TEST.IGNORE_BOX_REGRESSION": False,
        }
        if self._attributes and not self._file:
            overrides["MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT"] = _ATTRIBUTE_LOSS_WEIGHT
        overrides |= self._overrides
        if self._detector:
            model = from_detector(self._detector, overrides, names)
            is_unset = model.cfg.INPUT.MIN_SIZE_TRAIN == make_config({}).INPUT.MIN_SIZE_TRAIN
            if is_unset and "INPUT.MIN_SIZE_TRAIN" not in overrides and self._edition > 1:
                model.cfg.INPUT.MIN_SIZE_TRAIN = SCALES["MIN_SIZE_TRAIN"]  # the released yaml has none
            moved_on = Path(self._detector).resolve() == out.resolve()
            return model, None if moved_on else fingerprint(model.backbone)
        if self._backbone.lower() == "none":  # and so nothing worth freezing
            overrides = {"MODEL.BACKBONE.FREEZE_CONV_BODY_AT": 0} | overrides
            return new_detector(self._cfg, overrides, names), fingerprint(None)
        model = from_imagenet(self._backbone, self._cfg, overrides, names)
        return model, fingerprint(model.backbone)

    def _overruled(self, asked: Config, used: Config, settings: Settings) -> Iterator[str]:
        """What the user set, and the run will not use."""
        read, usual = dict(_leaves(used)), dict(_leaves(make_config({})))
        for key in self._overrides:
            if key.endswith(_FROM_THE_CORPUS):
                yield f"--set {key} does nothing, since the corpus settles it"
            elif key in self.solver.overruled(settings):
                yield f"--set {key} does nothing, since a flag overrules it"
            elif key not in read and not key.startswith(("SOLVER.", "INPUT.")):  # those have their own check
                yield f"--set {key} does nothing in training"
        if not self._file:
            return
        if asked.MODEL.get("WEIGHT"):
            yield f"{self._file}: MODEL.WEIGHT is not read. --backbone or --detector gives the first weights"
        others = [
            f"{key} is {read[key]}, not {value}"
            for key, value in _leaves(self._cfg)
            if key.startswith("MODEL.") and not key.endswith(_FROM_THE_CORPUS) and key not in self._overrides
            if key in usual and value not in (usual[key], read[key])
        ]
        if others:
            yield f"--backbone and --attributes win over {self._file}: {'; '.join(others)}"


def _leaves(tree: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from (
            _leaves(value, f"{prefix}{name}.") if isinstance(value, Config) else [(prefix + name, value)]
        )
