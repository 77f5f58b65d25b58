"""A budget in wall time, as the trainings that it buys at the speed seen so far."""

import math

from protoprop.support.errors import InputError
from search.state.cost import cost, seconds_left, training_seconds
from search.state.records import Run

# The last rung and the final leave most workers idle for about this many trainings' time.
_TAIL = 1.5
_MARGIN = 1.25


def convert(run: Run) -> float | None:
    """None if the budget is not a time, or no training has reported."""
    left, whole = seconds_left(run), training_seconds(run)
    if left is None or whole is None:
        return None
    workers = run.launches[-1].concurrency if run.launches else 1
    return cost(run).spent + max(left / whole - _TAIL * (1 - 1 / workers), 0) * workers


def check_time(run: Run) -> None:
    """Refuses a time that the priors cannot finish in, as soon as their pace shows it."""
    left, first = seconds_left(run), run.trials[0]
    trained = [evaluation for evaluation in first.evaluations if evaluation.epoch]
    if left is None or first.finished or not trained:
        return
    if run.decision or any(trial.state == "complete" for trial in run.trials):
        return  # the priors are only being trained again
    if len(trained) == 1 and left > 0:
        return  # the first stretch holds the start-up too
    starts = [0.0, *(evaluation.epoch for evaluation in trained)]
    paces = (e.seconds / (e.epoch - s) for e, s in zip(trained, starts, strict=False))
    needed = min(paces) * (run.space.epochs(first.params) - first.epochs)
    if needed > left:
        minutes = math.ceil((3600 * run.hours + _MARGIN * needed) / 60) + 1
        raise InputError(
            f"a budget of {run.space.budget} cannot finish one training here. The least that works "
            f"is about {minutes}m: run the same command with --budget {minutes}m or more. "
            "Nothing is lost."
        )
