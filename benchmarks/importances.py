"""Measure how well the importances from a search with early stopping agree with the true ones.

The product searches each table of recorded curves, and its estimate is set beside two truths, both
of every configuration trained to the end: Optuna's fANOVA, and each setting's plain analysis of
variance. docs/performance.md has the method.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import optuna
from optuna.importance import FanovaImportanceEvaluator, get_param_importances
from scipy.stats import spearmanr

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.replaying.product import Product
from benchmarks.replaying.simulation import Case, simulate
from benchmarks.replaying.tables import GRID, Table, read_family
from search.effects import estimate_effects
from search.space import Params, Space
from search.strategy.curves import scores_by_rung
from search.strategy.sampling.axes import Axes

# The analysis of variance cuts a setting with more values than this into so many bins.
_BINS = 8


def fanova(space: Space, configurations: list[Params], scores: list[float]) -> list[float]:
    """Return Optuna's importance of each searched setting."""
    axes = Axes(space, dense=True)
    study = optuna.create_study(direction="maximize")
    for params, score in zip(configurations, scores, strict=True):
        point = axes.encode(params)
        distributions = axes.distributions
        study.add_trial(optuna.create_trial(value=score, params=point, distributions=distributions))
    shares = get_param_importances(study, evaluator=FanovaImportanceEvaluator(n_trees=32, seed=0))
    return [shares[name] for name in axes.by_name]


def analysis_of_variance(table: Table, scores: np.ndarray) -> list[float]:
    """Return the variance between each setting's values, less what chance would give."""
    variances = []
    for column in table.columns:
        bins = column.values
        if column.ordered and not 0 < column.levels <= _BINS:
            bins = np.minimum(bins / bins.max() * _BINS, _BINS - 1).astype(int)
        groups = [scores[bins == value] for value in np.unique(bins)]
        between = sum(len(group) * (group.mean() - scores.mean()) ** 2 for group in groups)
        variances.append((between - (len(groups) - 1) * scores.var()) / len(scores))
    return variances


def estimates(product: Product, table: Table) -> dict[str, list[float]]:
    """Return each method's importances for one finished search."""
    run = product.run
    space = run.space
    effects = estimate_effects(run, product.configurations)
    ours = {effect.name: effect.importance for effect in effects.settings} if effects else {}
    trials = run.search_trials
    tried = [trial.params for trial in trials]
    first_rung = [
        0.0 if trial.state == "diverged" else scores_by_rung(trial, run.metric, run.rungs)[0]
        for trial in trials
    ]
    best_scores = np.nan_to_num(table.scores[0]).max(axis=1)
    unstopped = [best_scores[product.row(params)] for params in tried]
    return {
        "ours": [ours.get(parameter.name, 0.0) for parameter in space.searched],
        "fanova_at_first_rung": fanova(space, tried, first_rung),
        "fanova_if_none_were_stopped": fanova(space, tried, unstopped),
    }


def agreements(tables: list[Table], budget: int, seeds: int) -> list[dict[str, float]]:
    """Return, for each search seed, each method's rank correlation with each truth."""
    scores = np.nan_to_num(tables[0].scores).max(axis=2).mean(axis=0)
    truths: dict[str, list[float]] = {}
    correlations = []
    for seed in range(seeds):
        case = Case(tables[seed % len(tables)], budget, seed)
        product = Product(case)
        simulate(case, product)
        if not truths:
            truths = {
                "fanova": fanova(product.run.space, product.configurations, scores.tolist()),
                "anova": analysis_of_variance(case.table, scores),
            }
        correlations.append(
            {
                f"{method} against {name}": spearmanr(estimate, truth).statistic
                for method, estimate in estimates(product, case.table).items()
                for name, truth in truths.items()
            }
        )
    return correlations


def main() -> None:
    """Print the mean rank correlations, by family of tasks and over the families."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", type=Path, help="folders of recorded curves")
    parser.add_argument("--budget", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    means: dict[str, dict[str, float]] = {}
    for folder in *options.families, GRID:
        tasks = read_family(folder).values()
        rows = [row for task in tasks for row in agreements(task, options.budget, options.seeds)]
        for key in rows[0]:
            name = "grid" if folder == GRID else folder.name
            means.setdefault(key, {})[name] = float(np.mean([row[key] for row in rows]))
    rounded = {}
    for key, by_family in means.items():
        by_family["mean"] = float(np.mean(list(by_family.values())))
        rounded[key] = {name: round(mean, 2) for name, mean in by_family.items()}
    print(json.dumps(rounded, indent=2))


if __name__ == "__main__":
    main()
