"""A trial's learning curve as the numbers that the scheduler and the samplers go by."""

import math
import statistics
from collections.abc import Sequence

from search.state.records import Run, Trial

# Small enough never to outweigh one more correct image in a validation set.
_TIE_BREAK = 1e-7
_FLAT = 0.001
# No model that ignores its input scores so much, so a curve that stays here has learned the task.
_LEARNED = 0.6


def best_score_until(trial: Trial, metric: str, epoch: float = math.inf) -> float:
    """Its best score up to `epoch`, with the tie-break in the same number."""
    scores = (e.score(metric) for e in trial.evaluations if e.epoch <= epoch)
    score, tie_break = max(scores, default=(0, 0))
    return score + _TIE_BREAK * tie_break


def scores_by_rung(trial: Trial, metric: str, rungs: Sequence[float]) -> tuple[float, ...]:
    """Its standing at each rung that it reached and, if it is complete, at the end.

    A trial with too few `epochs` to reach a rung keeps its last score from there on.
    """
    if not trial.evaluations:
        return ()
    if trial.state == "complete":
        reached = [*rungs, math.inf]
    else:
        reached = [rung for rung in rungs if rung <= trial.epochs]
    first = trial.evaluations[0].epoch
    return tuple(best_score_until(trial, metric, max(rung, first)) for rung in reached)


def is_flat(trial: Trial, metric: str) -> bool:
    """Whether its score is low, and has stood still for the last two thirds of its validations."""
    scores = [evaluation.val[metric] for evaluation in trial.evaluations]
    recent = scores[len(scores) // 3 :]
    return len(scores) > 2 and max(recent) < min(_LEARNED, min(recent) * (1 + _FLAT))


def has_collapsed(trial: Trial, metric: str) -> bool:
    """Whether it has been flat, and low, from the start.

    Such a model can be ahead of those that begin below chance and learn.
    """
    scores = [evaluation.val[metric] for evaluation in trial.evaluations]
    return is_flat(trial, metric) and max(scores) < scores[0] * (1 + 2 * _FLAT)


def common_rung(run: Run) -> int:
    """Return the index of the last rung that most search trials reached, or of the end if none."""
    reached = [len(scores_by_rung(trial, run.metric, run.rungs)) for trial in run.search_trials]
    return max(statistics.median_low([count for count in reached if count] or [1]) - 1, 0)
