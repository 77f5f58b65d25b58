"""What a run has spent, in full trainings of the default configuration.

A trial is charged for its epochs, at the `Trial.rate` that `search.strategy.pricing` gave it. It is
not charged for seconds, so a search makes the same choices on any machine.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from search.space import Space
from search.space.sections import budget_seconds
from search.state.records import Run, Trial

# Each start or promotion of a trial costs this share of a full training.
START_COST = 0.0025
# A trial that diverged is taken to have run for this share of a training after its last evaluation.
_UNRECORDED_SHARE = 0.02


@dataclass(frozen=True)
class Cost:
    """A run's budget and its spending, both in full trainings.

    Args:
        budget: The whole budget, as `total_budget` gives it.
        spent: What the trials have cost so far.
    """

    budget: float | None
    spent: float


def cost(run: Run) -> Cost:
    """Add up what a run has spent.

    Args:
        run: The run, which need not have ended.

    Returns:
        Its budget and its spending so far.
    """
    return Cost(total_budget(run), spent_cost(run.trials, run.space))


def total_budget(run: Run) -> float | None:
    """Return a run's whole budget in full trainings.

    Args:
        run: The run.

    Returns:
        The budget, or None if it has none. For a budget in wall time, this is the last estimate of
        what the time buys, or None until there is one.
    """
    budget = run.space.budget
    return run.allowance if isinstance(budget, str) else budget


def full_epochs(space: Space) -> float:
    """Return the length of one full training, which is the unit of cost.

    Args:
        space: The run's space.

    Returns:
        The epochs of the default configuration.
    """
    return space.prior("epochs")


def goal_epoch(trial: Trial, space: Space) -> float:
    """Return the epoch at which a trial is to pause or end.

    Args:
        trial: The trial.
        space: The run's space.

    Returns:
        The rung `trial.until` or the end of its training, whichever comes first.
    """
    return min(trial.until or math.inf, space.epochs(trial.params))


def was_cut_short(trial: Trial, space: Space) -> bool:
    """Return whether a trial was stopped for lack of time, rather than pruned at a rung.

    Args:
        trial: The trial.
        space: The run's space.

    Returns:
        True if it is `pruned` short of its goal epoch, even before it began. A result that a warm
        start carried over never counts.
    """
    return trial.state == "pruned" and not trial.origin and trial.epochs < goal_epoch(trial, space)


def full_training_cost(trial: Trial, space: Space) -> float:
    """Return the cost of training a trial's configuration from start to end, on another seed.

    Args:
        trial: The trial, with its `rate` set.
        space: The run's space.

    Returns:
        The cost in full trainings, without that of a backbone's features.
    """
    return trial.rate * space.epochs(trial.params) / full_epochs(space) + START_COST


def spent_cost(trials: Sequence[Trial], space: Space) -> float:
    """Return what some trials have cost so far, for their epochs, starts and features.

    Args:
        trials: The trials. Results that a warm start carried over are free.
        space: The run's space.

    Returns:
        The cost in full trainings.
    """
    unit_epochs = full_epochs(space)

    def charge(trial: Trial) -> float:
        epochs = trial.epochs
        if trial.state == "diverged":
            epochs = min(epochs + _UNRECORDED_SHARE * unit_epochs, goal_epoch(trial, space))
        training = trial.rate * (epochs + trial.repeated) / unit_epochs
        features = trial.features if trial.starts else 0
        return training + START_COST * trial.starts + features

    return sum((charge(trial) for trial in trials if not trial.origin), 0.0)


def committed_cost(trials: Sequence[Trial], space: Space) -> float:
    """Return what some trials will have cost once the active ones have reached their goal epochs.

    Args:
        trials: The trials.
        space: The run's space.

    Returns:
        The cost in full trainings, including what is spent already.
    """
    epochs_ahead = sum(
        trial.rate * (goal_epoch(trial, space) - trial.epochs) for trial in trials if trial.active
    )
    return spent_cost(trials, space) + epochs_ahead / full_epochs(space)


def seconds_per_training(run: Run) -> float | None:
    """Estimate how long a full training takes one worker, from complete trials if there are any.

    Args:
        run: The run.

    Returns:
        The time in seconds, or None until a trial has reported some training.
    """
    trained = [trial for trial in run.trials if trial.epochs]
    timed = [trial for trial in trained if trial.state == "complete"] or trained
    total_seconds = sum(trial.seconds for trial in timed)
    if not total_seconds:
        return None
    total_epochs = sum(trial.rate * trial.epochs for trial in timed)
    return total_seconds / total_epochs * full_epochs(run.space)


def seconds_left(run: Run) -> float | None:
    """Return what is left of a budget in wall time, after all the launches so far.

    Args:
        run: The run.

    Returns:
        The time in seconds, which is negative if it has run over. None if it has no such budget.
    """
    budget = run.space.budget
    return budget_seconds(budget) - 3600 * run.hours if isinstance(budget, str) else None
