"""Signs that a search's rungs or epochs kept it from the best model."""

from collections.abc import Iterator

from search.state.ranking import ScoredConfiguration, winner
from search.state.records import Run, Trial

# The luckiest of many blind models, with its bias tuned, gets about this multiple of chance.
_LUCK = 1.5
# Still improving: best at the very end, and by this share of its score over the last quarter.
_GAIN = 0.01


def search_warnings(run: Run) -> list[str]:
    best = winner(run) if run.kind == "search" else None
    return [*_cut_at_chance(run), *_still_improving(run, best)] if best else []


def _cut_at_chance(run: Run) -> Iterator[str]:
    trials = run.search_trials
    for rung in reversed(run.rungs):
        cut = sum(trial.state == "pruned" and trial.epochs <= rung for trial in trials)
        scores = (e.val["hm"] for trial in trials for e in trial.evaluations if e.epoch <= rung)
        if cut and max(scores, default=0) < _LUCK * run.chance:
            yield (
                f"{cut} trial(s) were stopped by epoch {rung:g}, when all were still at chance, so "
                f"the choice among them was blind. Set early_terminate.min_epochs above {rung:g}."
            )
            return


def _still_improving(run: Run, best: ScoredConfiguration) -> Iterator[str]:
    if 2 * sum(_improves(seed, run.metric) for seed in best.seeds) > len(best.seeds):
        yield (
            f"The winner was still improving at its last epoch, {best.seeds[0].epochs:g}. "
            "It may gain from more epochs."
        )


def _improves(trial: Trial, metric: str) -> bool:
    last = trial.evaluations[-1]
    earlier = [e.val[metric] for e in trial.evaluations if e.epoch <= 0.75 * last.epoch]
    rising = bool(earlier) and last.val[metric] > (1 + _GAIN) * max(earlier)
    return trial.state == "complete" and trial.best(metric) is last and rising
