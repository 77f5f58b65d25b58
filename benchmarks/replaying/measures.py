"""What "the same quality" means, and the other figures drawn from replays.

Quality is the held-out score of a search's leader, averaged over search seeds. The target is what
random search has after a number of full trainings. Random search is charged the time at which it
first has it; any other search, the time from which it keeps it, and one training at least.
"""

from collections.abc import Sequence

import numpy as np

from benchmarks.replaying.simulation import Replay

# In full trainings.
RANDOM_TIMES = np.arange(10, 641) / 10
HORIZON = 16
TIMES = RANDOM_TIMES[RANDOM_TIMES <= HORIZON]
_RESAMPLES = 400


def saving(curve: np.ndarray, random: np.ndarray, trainings: int) -> float:
    """Random search's training ÷ that of `curve`; 0 if it lacks the quality at the horizon."""
    target = random[np.searchsorted(RANDOM_TIMES, trainings)] - 1e-12
    if curve[-1] < target:
        return 0.0
    kept_from = np.flatnonzero(curve < target).max(initial=-1) + 1
    return float(RANDOM_TIMES[np.argmax(random >= target)] / TIMES[kept_from])


def overall(savings: Sequence[float]) -> float:
    """The geometric mean over tasks, a miss counting as no saving; 0 if all are misses."""
    if not any(savings):
        return 0.0
    return float(np.exp(np.mean([np.log(value or 1) for value in savings])))


def interval(
    curves: Sequence[np.ndarray], randoms: Sequence[np.ndarray], trainings: int
) -> tuple[float, float, float]:
    """The overall saving and its 95% bootstrap interval. Each array is a task's (seeds, times)."""
    rng = np.random.default_rng(0)

    def means(runs: np.ndarray) -> np.ndarray:
        """The mean curve, followed by those of resampled seeds."""
        counts = rng.multinomial(len(runs), np.full(len(runs), 1 / len(runs)), _RESAMPLES)
        return np.vstack([runs.mean(axis=0), counts @ runs / len(runs)])

    by_task = [
        [saving(*pair, trainings) for pair in zip(means(ours), means(random), strict=True)]
        for ours, random in zip(curves, randoms, strict=True)
    ]
    estimate, *resampled = map(overall, zip(*by_task, strict=True))
    low, high = np.quantile(resampled, [0.025, 0.975])
    return estimate, float(low), float(high)


def mean_and_error(by_task: Sequence[np.ndarray]) -> tuple[float, float]:
    """The mean over tasks, and its standard error from the search seeds within each."""
    errors = [values.std(ddof=1) / np.sqrt(len(values)) for values in by_task]
    mean = np.mean([values.mean() for values in by_task])
    return float(mean), float(np.linalg.norm(errors) / len(errors))


def top_trials_cut(replay: Replay, trials: int) -> list[bool]:
    """For each of the first trials that would have ended in the top 5%: was it stopped?"""
    final = replay.table.final
    bar = np.quantile(final, 0.95)
    started = zip(replay.trials[1:trials], replay.rows[1:], strict=False)
    return [trial.state == "pruned" for trial, row in started if final[row] >= bar]
