"""Summaries of a trial's learning curve, which the scheduler and the samplers go by."""

import math
import statistics
from collections.abc import Sequence

from search.state.records import Run, Trial

# This weight is small enough never to outweigh one more correct image in a validation set.
_TIE_BREAK_WEIGHT = 1e-7
# Scores that differ by less than this share count as unchanged.
_FLAT_TOLERANCE = 0.001
# No model that ignores its input scores so much, so a curve that stays here has learned the task.
_LEARNED_SCORE = 0.6


def best_score_until(trial: Trial, metric: str, epoch: float = math.inf) -> float:
    """Return a trial's best validation score up to an epoch, as a single number.

    Args:
        trial: The trial.
        metric: The validation metric, such as "hm".
        epoch: The last epoch to include. By default, all are.

    Returns:
        The metric plus a tiny multiple of the exact AUC, which breaks ties. It is 0 if the trial
        had no evaluation by then.
    """
    scores = (
        evaluation.score(metric) for evaluation in trial.evaluations if evaluation.epoch <= epoch
    )
    score, tie_break = max(scores, default=(0, 0))
    return score + _TIE_BREAK_WEIGHT * tie_break


def scores_by_rung(trial: Trial, metric: str, rungs: Sequence[float]) -> tuple[float, ...]:
    """Return a trial's best score up to each rung that it has reached.

    Args:
        trial: The trial.
        metric: The validation metric, such as "hm".
        rungs: The epochs of the run's rungs.

    Returns:
        The scores, as `best_score_until` gives them. A complete trial has one for every rung, even
        if it has too few `epochs` to reach them all, and a last one for its end. A rung before the
        trial's first evaluation gets the score of that evaluation.
    """
    if not trial.evaluations:
        return ()
    if trial.state == "complete":
        reached = [*rungs, math.inf]
    else:
        reached = [rung for rung in rungs if rung <= trial.epochs]
    first_epoch = trial.evaluations[0].epoch
    return tuple(best_score_until(trial, metric, max(rung, first_epoch)) for rung in reached)


def is_flat(trial: Trial, metric: str) -> bool:
    """Return whether a trial's learning curve has stalled at a low score.

    Args:
        trial: The trial.
        metric: The validation metric, such as "hm".

    Returns:
        True if it has three evaluations or more, and over the last two thirds of them its score
        has stayed below 0.6 and has varied by less than 0.1%.
    """
    scores = [evaluation.val[metric] for evaluation in trial.evaluations]
    if len(scores) <= 2:
        return False
    recent = scores[len(scores) // 3 :]
    return max(recent) < min(_LEARNED_SCORE, min(recent) * (1 + _FLAT_TOLERANCE))


def has_collapsed(trial: Trial, metric: str) -> bool:
    """Return whether a trial has learned nothing since its first evaluation.

    Such a model can still be ahead of those that begin below chance and learn.

    Args:
        trial: The trial.
        metric: The validation metric, such as "hm".

    Returns:
        True if its curve is flat, as `is_flat` defines it, and has never risen above its start.
    """
    scores = [evaluation.val[metric] for evaluation in trial.evaluations]
    return is_flat(trial, metric) and max(scores) < scores[0] * (1 + 2 * _FLAT_TOLERANCE)


def common_rung(run: Run) -> int:
    """Return the last rung that most of the search trials have reached.

    Args:
        run: The search.

    Returns:
        An index into `scores_by_rung`, where the end of a training counts as the last rung. Trials
        that have reached no rung are ignored, and it is 0 if none has.
    """
    counts = [len(scores_by_rung(trial, run.metric, run.rungs)) for trial in run.search_trials]
    rungs_reached = [count for count in counts if count] or [1]
    return max(statistics.median_low(rungs_reached) - 1, 0)
