"""Compute the reported figures from the regrets of single searches."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import t as student

from benchmarks.replaying.tables import Family, Table

# Random search's regrets are capped, in its favour, as one exploded loss would outweigh all else.
_MAX_REGRET = 200
# This holds an array of regrets, (tasks, search seeds), for each family.
Regrets = Sequence[np.ndarray]


def by_seed(regrets: Regrets) -> np.ndarray:
    """Return each search seed's regret, averaged over each family's tasks and then the families."""
    return np.mean([family.mean(axis=0) for family in regrets], axis=0)


def mean_and_margin(regrets: Regrets) -> tuple[float, float]:
    """Return the mean regret, and half its 95% interval over search seeds on these very tasks."""
    seeds = regrets[0].shape[1]
    variances = [family.var(axis=1, ddof=1).sum() / len(family) ** 2 for family in regrets]
    error = np.sqrt(sum(variances) / seeds) / len(regrets)
    dof = (seeds - 1) * min(map(len, regrets))
    return float(by_seed(regrets).mean()), float(error * student.ppf(0.975, dof))


def lead(ours: Regrets, theirs: Regrets) -> tuple[float, float]:
    """Return the mean and margin of their regret minus ours, paired by task and by their seeds."""
    differences = [
        their_family - our_family[:, : their_family.shape[1]]
        for our_family, their_family in zip(ours, theirs, strict=True)
    ]
    return mean_and_margin(differences)


def random_regret(table: Table, trainings: int) -> float:
    """Return the exact expected regret of so many random trainings, without early stopping."""
    order = np.argsort(-np.nan_to_num(table.scores[0]).max(axis=1), kind="stable")
    # This is the chance that each row in that order is drawn, given that no better one is.
    drawn = np.minimum(trainings / (table.rows - np.arange(table.rows)), 1)
    wins = drawn * np.cumprod(np.append(1, 1 - drawn[:-1]))
    return float(wins @ np.minimum(table.regret(order), _MAX_REGRET))


def random_mean(family: Family, trainings: int) -> float:
    """Return `random_regret`, averaged over each task's tables and then over a family's tasks."""
    task_means = [
        np.mean([random_regret(table, trainings) for table in task]) for task in family.values()
    ]
    return float(np.mean(task_means))


def trainings_to_match(family: Family, regret: float) -> int:
    """Return the trainings that random search needs for that regret, at most a whole table's."""
    max_rows = max(task[0].rows for task in family.values())
    for trainings in range(1, max_rows):
        if random_mean(family, trainings) <= regret:
            return trainings
    return max_rows
