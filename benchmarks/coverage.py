"""Measure how often the 95% intervals cover the truth, in simulated tests with new pairs each.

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

SEEDS = 3
IMAGES_PER_PAIR = 20
LOG_SIZE_STD = 1.0
# A pair's margin is how far its score is above the others on its own images. It varies by pair, by
# configuration and by seed, with these standard deviations.
PAIR_STD = 0.8
CONFIGURATION_STD = 0.25
SEED_STD = 0.15


def simulate_test(rng: np.random.Generator, seen: int, unseen: int) -> list[list[Metrics]]:
    """Draw a test set with so many pairs, and return two configurations' metrics for each seed."""
    pairs = seen + unseen
    relative_sizes = rng.lognormal(-(LOG_SIZE_STD**2) / 2, LOG_SIZE_STD, pairs)
    sizes = np.ceil(IMAGES_PER_PAIR * relative_sizes).astype(int)
    labels = np.repeat(np.arange(pairs), sizes)
    image_noise = rng.normal(size=(len(labels), pairs))
    pair_margins = rng.normal(2.2, PAIR_STD, pairs)

    def evaluate_seed(margins: np.ndarray) -> Metrics:
        scores = image_noise + 0.2 * rng.standard_normal(image_noise.shape, np.float32)
        scores[np.arange(len(labels)), labels] += rng.normal(margins, SEED_STD)[labels]
        return evaluate(scores, labels, np.arange(pairs) < seen)

    better = rng.normal(pair_margins, CONFIGURATION_STD)
    worse = rng.normal(pair_margins - 0.1, CONFIGURATION_STD)
    return [[evaluate_seed(margins) for _ in range(SEEDS)] for margins in (better, worse)]


def coverage(seen: int, unseen: int, draws: int) -> dict[str, float]:
    """Return the share of simulated tests in which each kind of interval covers the truth.

    Args:
        seen: The number of seen pairs in a test.
        unseen: The number of unseen pairs in a test.
        draws: The number of tests.

    Returns:
        The shares for "hm" and "auc". With "_gain", the interval is of the difference between the
        two configurations. With "_seeds_only", it ignores the variance from the choice of pairs.
    """
    rng = np.random.default_rng(0)
    tests = [simulate_test(rng, seen, unseen) for _ in range(draws)]
    covered: dict[str, list[bool]] = {}
    for metric in "hm", "auc":
        scores = np.array([_scores(test, metric) for test in tests])
        true_mean = scores[:, 0].mean()
        true_gain = (scores[:, 0] - scores[:, 1]).mean()
        for (better_scores, worse_scores), (better, worse) in zip(
            scores.tolist(), tests, strict=True
        ):
            better_by_pair = [metrics.by_pair(metric) for metrics in better]
            worse_by_pair = [metrics.by_pair(metric) for metrics in worse]
            pair_variances = (
                pair_variance(mean_totals(better_by_pair)),
                pair_variance(mean_totals(better_by_pair, worse_by_pair)),
            )
            variants = {"": pair_variances, "_seeds_only": (None, None)}
            for suffix, (mean_variance, gain_variance) in variants.items():
                low, high = mean_interval(better_scores, mean_variance) or (0, 0)
                result = t_test(better_scores, worse_scores, pair_noise=gain_variance)
                covers_gain = abs(result.difference - true_gain) <= (result.margin or 0)
                covered.setdefault(f"{metric}{suffix}", []).append(low <= true_mean <= high)
                covered.setdefault(f"{metric}_gain{suffix}", []).append(covers_gain)
    return {name: round(float(np.mean(hits)), 3) for name, hits in covered.items()}


def _scores(test: list[list[Metrics]], metric: str) -> list[list[float]]:
    """Return one metric of a simulated test, by configuration and seed."""
    return [[getattr(metrics, metric) for metrics in seeds] for seeds in test]


def main() -> None:
    """Print the coverage for three sizes of test, each as a line of JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=500)
    draws = parser.parse_args().draws
    for seen, unseen in (14, 5), (40, 18), (60, 60):
        print(json.dumps({"seen": seen, "unseen": unseen} | coverage(seen, unseen, draws)))


if __name__ == "__main__":
    main()
