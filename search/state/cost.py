"""What a run has spent, in full trainings of the priors.

Epochs are counted at the `rate` that `strategy.pricing` gave each trial, and not seconds, so that a
search makes the same choices on any machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from search.space import Space
from search.space.sections import seconds
from search.state.records import Run, Trial

# Shares of a training: for starting or resuming a trial, and for what it did before it diverged.
START_COST, _UNRECORDED = 0.0025, 0.02


@dataclass(frozen=True)
class Cost:
    """budget: for one in wall time, the trainings that it should buy, once that is known."""

    budget: float | None
    spent: float


def cost(run: Run) -> Cost:
    return Cost(total_budget(run), spent(run.trials, run.space))


def total_budget(run: Run) -> float | None:
    budget = run.space.budget
    return run.allowance if isinstance(budget, str) else budget


def full_epochs(space: Space) -> float:
    return space.prior("epochs")


def goal_epoch(trial: Trial, space: Space) -> float:
    """The epoch at which it pauses or ends."""
    return min(trial.until or math.inf, space.epochs(trial.params))


def was_cut_short(trial: Trial, space: Space) -> bool:
    """Return whether the time ran out before it reached its goal, or before it could begin."""
    return trial.state == "pruned" and not trial.origin and trial.epochs < goal_epoch(trial, space)


def price(trial: Trial, space: Space) -> float:
    """Of training its configuration whole, on another seed."""
    return trial.rate * space.epochs(trial.params) / full_epochs(space) + START_COST


def spent(trials: Sequence[Trial], space: Space) -> float:
    """Results carried over by a warm start are free."""
    full = full_epochs(space)

    def charge(trial: Trial) -> float:
        epochs = trial.epochs
        if trial.state == "diverged":
            epochs = min(epochs + _UNRECORDED * full, goal_epoch(trial, space))
        features = trial.features if trial.starts else 0
        return trial.rate * (epochs + trial.repeated) / full + START_COST * trial.starts + features

    return sum((charge(trial) for trial in trials if not trial.origin), 0.0)


def committed(trials: Sequence[Trial], space: Space) -> float:
    """What they will have cost once those under way have reached their goals."""
    ahead = sum(t.rate * (goal_epoch(t, space) - t.epochs) for t in trials if t.active)
    return spent(trials, space) + ahead / full_epochs(space)


def training_seconds(run: Run) -> float | None:
    """What a full training takes a worker, by complete trials if there are any."""
    timed = [trial for trial in run.trials if trial.epochs]
    timed = [trial for trial in timed if trial.state == "complete"] or timed
    if not (total := sum(trial.seconds for trial in timed)):
        return None
    return total / sum(trial.rate * trial.epochs for trial in timed) * full_epochs(run.space)


def seconds_left(run: Run) -> float | None:
    """Of a budget in wall time."""
    budget = run.space.budget
    return seconds(budget) - 3600 * run.hours if isinstance(budget, str) else None
