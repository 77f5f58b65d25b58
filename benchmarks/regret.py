"""Measure the regret of our search and other tuners at equal budgets, on recorded learning curves.

Regret is 0 for a table's best configuration and 100 for its median one, by evidence that the search
did not see. Everything is counted: the final selection, and each start and resume.
docs/performance.md has the method.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # There is one process for each core.

import argparse
import json
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.replaying import measures, peers
from benchmarks.replaying.plot import save_plot
from benchmarks.replaying.product import Product
from benchmarks.replaying.simulation import Case, Tuner, simulate
from benchmarks.replaying.stock import Asha, TpeHyperband
from benchmarks.replaying.tables import GRID, Family, Task, read_family

STOCK: dict[str, Callable[[Case], Tuner]] = {"asha": Asha, "tpe_hyperband": TpeHyperband}
WORST_PRIOR = "ours_worst_prior"
# For each method and budget, this holds an array of regrets, (tasks, seeds), for each family.
Results = dict[str, dict[int, list[np.ndarray]]]


def task_regrets(method: str, cases: list[Case], budgets: list[int]) -> list[list[float]]:
    """Return a method's regrets on one task, for each case (a search seed) and each budget."""
    if method in STOCK or method in peers.PEERS:
        # Only our search plans by its budget, so the others run once, with the largest.
        if method in STOCK:
            outcomes = [simulate(case, STOCK[method](case)) for case in cases]
        else:
            outcomes = peers.simulate_in_subprocess(method, cases)
        choices = [[outcome.leader_at(budget) for budget in budgets] for outcome in outcomes]
    else:
        choices = []
        for case in cases:
            variants = [replace(case, budget=budget) for budget in budgets]
            choices.append([simulate(variant, Product(variant)).chosen for variant in variants])
    return [
        case.table.regret(np.array(rows)).tolist()
        for case, rows in zip(cases, choices, strict=True)
    ]


def seed_count(method: str, options: argparse.Namespace) -> int:
    """Return the number of search seeds for a method, which is lower for the slow Syne Tune."""
    return min(options.seeds, options.peer_seeds) if method == "syne_tune" else options.seeds


def measure(method: str, family: Family, options: argparse.Namespace) -> np.ndarray:
    """Return a method's regrets on a family of tasks, as an array (tasks, seeds, budgets)."""
    count = seed_count(method, options)

    def make_case(task: Task, seed: int) -> Case:
        table = task[seed % len(task)]
        prior = table.worst_row() if method == WORST_PRIOR else None
        return Case(table, max(options.budgets), seed, workers=options.workers, prior=prior)

    cases = [[make_case(task, seed) for seed in range(count)] for task in family.values()]
    measure_task = partial(task_regrets, method, budgets=options.budgets)
    with ProcessPoolExecutor(options.processes) as pool:
        return np.array(list(pool.map(measure_task, cases)))


def measure_or_load(
    method: str, name: str, family: Family, options: argparse.Namespace
) -> np.ndarray:
    """Return the result of `measure` for the family `name`, cached in any `--keep` folder."""
    if options.keep is None:
        return measure(method, family, options)
    seeds = seed_count(method, options)
    stem = "-".join(map(str, [method, name, options.workers, seeds, *options.budgets]))
    path = options.keep / f"{stem}.npy"
    if not path.exists():
        options.keep.mkdir(parents=True, exist_ok=True)
        np.save(path, measure(method, family, options))
    return np.load(path)


def summarise(results: Results, families: dict[str, Family]) -> dict[str, object]:
    """Return the reported figures, most of them by method or family and then by budget."""
    budgets = list(next(iter(results.values())))

    def tabulate(figure: Callable[[str, int], Any], names: Iterable[str]) -> dict[str, Any]:
        return {
            name: {str(budget): np.round(figure(name, budget), 2).tolist() for budget in budgets}
            for name in names
        }

    def mean_regret(method: str, budget: int) -> float:
        return measures.mean_and_margin(results[method][budget])[0]

    def margin(method: str, budget: int) -> float:
        return measures.mean_and_margin(results[method][budget])[1]

    def family_means(method: str, budget: int) -> list[float]:
        return [regrets.mean() for regrets in results[method][budget]]

    def random_search_regret(family_name: str, budget: int) -> float:
        return measures.random_mean(families[family_name], budget)

    summary: dict[str, object] = {
        "regret": tabulate(mean_regret, results),
        "margin": tabulate(margin, results),
        "families": list(families),
        "by_family": tabulate(family_means, results),
        "random": tabulate(random_search_regret, families),
    }
    ours = results.get("ours")
    if not ours:
        return summary

    def our_lead(method: str, budget: int) -> tuple[float, float]:
        return measures.lead(ours[budget], results[method][budget])

    def saving_over_random(family_name: str, budget: int) -> float:
        our_regret = ours[budget][list(families).index(family_name)].mean()
        return measures.trainings_to_match(families[family_name], our_regret) / budget

    def mean_over_budgets(method: str) -> float:
        means = [measures.by_seed(regrets).mean() for regrets in results[method].values()]
        return float(np.mean(means))

    summary["lead"] = tabulate(our_lead, results)
    summary["saved"] = tabulate(saving_over_random, families)
    others = [mean_over_budgets(method) for method in results if not method.startswith("ours")]
    if others:
        summary["ratio"] = round(min(others) / max(mean_over_budgets("ours"), 0.01), 2)
    return summary


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Family]]:
    """Return the command line's options, and the families of tasks that they name."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--curves", type=Path, action="append", default=[], help="a folder of tasks; repeatable")
    add("--grid", action="store_true", help="our own grid too; it is the default with no --curves")
    add("--peers", action="store_true", help="Syne Tune and NePS too; run `make peers` first")
    add("--worst-prior", action="store_true", help="ours with each table's worst row as prior too")
    add("--only", nargs="+", choices=["ours", WORST_PRIOR, *STOCK, *peers.PEERS])
    add("--budgets", type=int, nargs="+", default=[10, 20, 40])
    add("--workers", type=int, default=1, help="simulated")
    add("--seeds", type=int, default=10, help="search seeds a task")
    add("--peer-seeds", type=int, default=2, help="the same for Syne Tune, which is slow")
    add("--plot", type=Path, help="an image of regret against budget")
    add("--keep", type=Path, help="a folder for each method's regrets, which a later run reuses")
    add("--processes", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if min(options.seeds, options.peer_seeds) < 2:
        parser.error("intervals need 2 seeds or more")
    if not options.only:
        options.only = ["ours", *STOCK]
        if options.worst_prior:
            options.only.append(WORST_PRIOR)
        if options.peers:
            options.only.extend(peers.PEERS)
    folders = list(options.curves)
    if options.grid or not options.curves:
        folders.append(GRID)
    try:
        peers.require_installed(options.only)
        return options, {
            "grid" if folder == GRID else folder.name: read_family(folder) for folder in folders
        }
    except (ValueError, OSError) as error:
        parser.error(str(error))


def main() -> None:
    """Print the regrets as a Markdown table, and then all the figures as a line of JSON."""
    options, families = parse_arguments()
    print(f"| method | budget | regret | {' | '.join(families)} |")
    print("| --- " * (3 + len(families)) + "|")
    results: Results = {method: {} for method in options.only}
    for method, by_budget in results.items():
        by_family = [
            measure_or_load(method, name, family, options) for name, family in families.items()
        ]
        for index, budget in enumerate(options.budgets):
            by_budget[budget] = [regrets[..., index] for regrets in by_family]
            mean, margin = measures.mean_and_margin(by_budget[budget])
            family_cells = " | ".join(f"{regrets.mean():.1f}" for regrets in by_budget[budget])
            print(
                f"| {method} | {budget} | {mean:.1f} ± {margin:.1f} | {family_cells} |", flush=True
            )
    summary = summarise(results, families) | {"seeds": options.seeds, "workers": options.workers}
    if options.plot:
        save_plot(summary, options.plot)
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
