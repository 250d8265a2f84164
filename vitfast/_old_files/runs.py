"""Training checkpoints of earlier releases. Each function brings a value to today's form."""

from typing import Any

DETECTOR_DEFAULTS = "the edition of the detector's defaults"

# Edition 1 took these in the place of a yaml's SOLVER, and read no key of INPUT that the detector lacks.
FIRST_DETECTOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "SOLVER": {
        "BASE_LR": 0.01,
        "BIAS_LR_FACTOR": 1,
        "WEIGHT_DECAY": 1e-4,
        "WARMUP_ITERS": 500,
        "WARMUP_FACTOR": None,
    },
    "INPUT": {"MIN_SIZE_TRAIN": (400, 500, 600, 700), "MAX_SIZE_TRAIN": 1000},
}


def current_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """A training checkpoint's recipe, with what its release left unsaid."""
    if "--optimizer" in recipe and DETECTOR_DEFAULTS not in recipe:  # a detector's
        unread = "BRIGHTNESS", "CONTRAST", "SATURATION", "HUE", "VERTICAL_FLIP_PROB_TRAIN"
        return recipe | dict.fromkeys(unread, 0) | {DETECTOR_DEFAULTS: 1}
    return recipe


def current_training_state(state: dict[str, Any]) -> dict[str, Any]:
    """A training checkpoint's content."""
    task = state["task"]
    if state["recipe"].get("objective") == "SelfCritical":
        task = {"constant_rate": False} | task  # NoCaps' rate used to decay
    return state | {"recipe": current_recipe(state["recipe"]), "task": task}
