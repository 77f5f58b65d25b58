"""How often the 95% intervals hold the truth, in simulated tests with other pairs each time.

Pairs differ in size (log-normal) and difficulty, and each seed and each of two configurations suits
each pair a little differently. The truth is the mean over all the simulated tests.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])

from protoprop.evaluation.metrics import Metrics, evaluate
from protoprop.evaluation.variance import mean_totals, pair_variance
from search.state.significance import mean_interval, t_test

SEEDS, IMAGES_A_PAIR = 3, 20
# Standard deviations: of a pair's log size, and of its margin by pair, configuration and seed.
SIZE, PAIR, CONFIGURATION, SEED = 1.0, 0.8, 0.25, 0.15


def one_test(rng: np.random.Generator, seen: int, unseen: int) -> list[list[Metrics]]:
    """Each seed of two configurations."""
    pairs = seen + unseen
    sizes = np.ceil(IMAGES_A_PAIR * rng.lognormal(-(SIZE**2) / 2, SIZE, pairs)).astype(int)
    labels = np.repeat(np.arange(pairs), sizes)
    images, margin = rng.normal(size=(len(labels), pairs)), rng.normal(2.2, PAIR, pairs)

    def model(own: np.ndarray) -> Metrics:
        scores = images + 0.2 * rng.standard_normal(images.shape, np.float32)
        scores[np.arange(len(labels)), labels] += rng.normal(own, SEED)[labels]
        return evaluate(scores, labels, np.arange(pairs) < seen)

    both = rng.normal(margin, CONFIGURATION), rng.normal(margin - 0.1, CONFIGURATION)
    return [[model(own) for _ in range(SEEDS)] for own in both]


def coverage(seen: int, unseen: int, draws: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    tests = [one_test(rng, seen, unseen) for _ in range(draws)]
    found: dict[str, float] = {}
    for metric in "hm", "auc":
        scores = np.array([[[getattr(m, metric) for m in side] for side in test] for test in tests])
        truth, gain = scores[:, 0].mean(), (scores[:, 0] - scores[:, 1]).mean()
        hits: dict[str, list[bool]] = {}
        for (ours, theirs), test in zip(scores.tolist(), tests, strict=True):
            first, second = ([m.by_pair(metric) for m in side] for side in test)
            noises = pair_variance(mean_totals(first)), pair_variance(mean_totals(first, second))
            for name, (own, lead) in {"": noises, "_seeds_only": (None, None)}.items():
                low, high = mean_interval(ours, own) or (0, 0)
                verdict = t_test(ours, theirs, pairs=lead)
                hits.setdefault(f"{metric}{name}", []).append(low <= truth <= high)
                within = abs(verdict.difference - gain) <= (verdict.margin or 0)
                hits.setdefault(f"{metric}_gain{name}", []).append(within)
        found |= {name: round(float(np.mean(each)), 3) for name, each in hits.items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500)
    draws = parser.parse_args().draws
    for seen, unseen in (14, 5), (40, 18), (60, 60):
        print(json.dumps({"seen": seen, "unseen": unseen} | coverage(seen, unseen, draws)))


if __name__ == "__main__":
    main()
