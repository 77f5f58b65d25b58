"""Warnings that a search's rungs or epochs may have kept it from the best model."""

from collections.abc import Iterator

from search.state.cost import was_cut_short
from search.state.ranking import ScoredConfiguration, winner
from search.state.records import Run, Trial

# The luckiest of many random models, with its bias tuned, gets about this multiple of chance.
_LUCKY_MULTIPLE_OF_CHANCE = 1.5
# A trial is still improving if it gained this share of its score over its last quarter.
_MIN_RELATIVE_GAIN = 0.01


def search_warnings(run: Run) -> list[str]:
    """Warn if trials were pruned while all were at chance, or if the winner was still improving.

    Args:
        run: The run, which need not have ended.

    Returns:
        A message for each warning. There are none if the run is not a search, or has no score yet.
    """
    best = winner(run) if run.kind == "search" else None
    if best is None:
        return []
    return [*_warn_if_pruned_at_chance(run), *_warn_if_still_improving(run, best)]


def _warn_if_pruned_at_chance(run: Run) -> Iterator[str]:
    """Yield a warning for the last rung, if any, by which trials were pruned at chance level."""
    # A trial that the deadline stopped was not chosen against.
    trials = [trial for trial in run.search_trials if not was_cut_short(trial, run.space)]
    for rung in reversed(run.rungs):
        pruned = sum(trial.state == "pruned" and trial.epochs <= rung for trial in trials)
        scores = (
            evaluation.val["hm"]
            for trial in trials
            for evaluation in trial.evaluations
            if evaluation.epoch <= rung
        )
        if pruned and max(scores, default=0) < _LUCKY_MULTIPLE_OF_CHANCE * run.chance:
            yield (
                f"{pruned} trial(s) were stopped by epoch {rung:g}, when all were still at chance, "
                "so the choice among them was blind. "
                f"Set early_terminate.min_epochs above {rung:g}."
            )
            return


def _warn_if_still_improving(run: Run, best: ScoredConfiguration) -> Iterator[str]:
    """Yield a warning if most of the winner's seeds were still improving when they ended."""
    improving = sum(_is_still_improving(seed, run.metric) for seed in best.seeds)
    if 2 * improving > len(best.seeds):
        yield (
            f"The winner was still improving at its last epoch, {best.seeds[0].epochs:g}. "
            "It may gain from more epochs."
        )


def _is_still_improving(trial: Trial, metric: str) -> bool:
    """Return whether a complete trial was best at its very end, and clearly better than before."""
    last = trial.evaluations[-1]
    earlier_scores = [
        evaluation.val[metric]
        for evaluation in trial.evaluations
        if evaluation.epoch <= 0.75 * last.epoch
    ]
    if not earlier_scores:
        return False
    has_gained = last.val[metric] > (1 + _MIN_RELATIVE_GAIN) * max(earlier_scores)
    return trial.state == "complete" and trial.best(metric) is last and has_gained
