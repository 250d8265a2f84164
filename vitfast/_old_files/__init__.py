"""The code that exists only to open what earlier releases stored."""

from vitfast._old_files import pickles  # which lets pickle find its classes under their old names
from vitfast._old_files.runs import (
    DETECTOR_DEFAULTS,
    FIRST_DETECTOR_DEFAULTS,
    current_recipe,
    current_training_state,
)
