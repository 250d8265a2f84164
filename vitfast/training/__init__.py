"""The one training loop. Subclass `Task`, and pass it to `train` with `Settings`."""

from vitfast.training._checkpoint import stored_recipe
from vitfast.training._fine_tuning import Batch, FineTuning, HeldOut, Split, evaluate, predictions_file
from vitfast.training._folder import check_out
from vitfast.training._loop import DivergedError, train
from vitfast.training._recipe import Recipe, config_recipe, files_recipe, fingerprint
from vitfast.training._run import Run
from vitfast.training._settings import Settings
from vitfast.training._task import Sample, Task, decay_groups

__all__ = ["DivergedError", "Run", "Settings", "Task", "fingerprint", "train"]
