"""The training that random search needs ÷ ours, for the same quality, on recorded curves.

The product's own sampler and pruner run against a table and a simulated clock.
replaying/measures.py defines the quality, and replaying/searches.py the baselines.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.replaying import measures, scale
from benchmarks.replaying.searches import (
    Product,
    Random,
    Search,
    StockAsha,
    StockAshaFromPrior,
    StockTpe,
)
from benchmarks.replaying.simulation import simulate
from benchmarks.replaying.tables import GRID, HELD_OUT_GRID, Table, read_grid, read_taskset
from protoprop.errors import InputError
from search.space import Params

# The headline's target: random search after this many full trainings. Then the other targets.
TARGETS = (32, 16, 64)
RUN_CAP = 64
# Random search is cheap to replay, and every ratio rests on its curve.
RANDOM_SEEDS_PER_SEED = 10

# The tables of one task, whose curves are averaged.
Task = Sequence[Table]
Build = Callable[[Table, Params, int], Search]

PRIORS: dict[str, Callable[[Table, int], Params]] = {
    "given": lambda table, seed: table.prior,
    "any": lambda table, seed: table.params(
        int(np.random.default_rng([7, seed]).integers(len(table.settings)))
    ),
    "worst": lambda table, seed: table.params(table.worst_row()),
}
SEARCHES: list[tuple[str, Build, str]] = [
    ("stock ASHA", StockAsha, "given"),
    ("stock TPE + ASHA", StockTpe, "given"),
    ("stock ASHA, prior first", StockAshaFromPrior, "given"),
    ("stock ASHA, worst prior first", StockAshaFromPrior, "worst"),
    ("ours", Product, "given"),
    ("ours, any prior", Product, "any"),
    ("ours, worst prior", Product, "worst"),
]


def random_curves(task: Task, seeds: int) -> np.ndarray:
    times = measures.RANDOM_TIMES
    return np.array(
        [
            simulate(table, Random(table, table.prior, seed), until=times[-1]).quality(times)
            for table in task
            for seed in range(seeds * RANDOM_SEEDS_PER_SEED)
        ]
    )


def measure(task: Task, build: Build, prior: str, seeds: int) -> dict[str, np.ndarray]:
    """Each search's curve, its state after RUN_CAP trials, and the top trials that it met."""
    curves, spent, reached, cut = [], [], [], []
    for table in task:
        for seed in range(seeds):
            search = build(table, PRIORS[prior](table, seed), seed)
            replay = simulate(table, search, until=measures.HORIZON, trials=RUN_CAP)
            curves.append(replay.quality(measures.TIMES))
            spent.append(replay.ends()[:RUN_CAP].max())
            reached.append(replay.quality(np.array(spent[-1:]))[0])
            cut += measures.top_trials_cut(replay, RUN_CAP)
    found = {"curves": curves, "spent": spent, "reached": reached, "cut": cut}
    return {name: np.array(values) for name, values in found.items()}


def compare(tasks: Sequence[Task], searches: list[tuple[str, Build, str]], seeds: int) -> dict:
    randoms = [random_curves(task, seeds) for task in tasks]
    targets = " | ".join(f"ratio at {target}" for target in TARGETS)
    print(f"| search | {targets} | by task | {RUN_CAP} trials: trainings | quality | top 5% cut |")
    print("| --- " * (len(TARGETS) + 5) + "|")
    quality = _percent([curves[:, -1] for curves in randoms])
    print(f"| random {'| 1 ' * (len(TARGETS) + 1)}| {RUN_CAP} | {quality} | 0% |")
    ratios = {}
    for name, build, prior in searches:
        found = [measure(task, build, prior, seeds) for task in tasks]
        ratios[name] = _print_row(name, found, randoms)
    return ratios


def _print_row(name: str, found: list[dict], randoms: list[np.ndarray]) -> float:
    curves = [task["curves"] for task in found]
    intervals = [measures.interval(curves, randoms, target) for target in TARGETS]
    by_task = [
        measures.saving(ours.mean(axis=0), random.mean(axis=0), TARGETS[0])
        for ours, random in zip(curves, randoms, strict=True)
    ]
    cut = np.concatenate([task["cut"] for task in found])
    cells = [
        name,
        *("{} ({} to {})".format(*map(_ratio, interval)) for interval in intervals),
        ", ".join(map(_ratio, by_task)),
        "{:.1f} ± {:.1f}".format(*measures.mean_and_error([task["spent"] for task in found])),
        _percent([task["reached"] for task in found]),
        f"{cut.mean():.0%} of {len(cut)}" if len(cut) else "none met",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return round(intervals[0][0], 2)


def _ratio(value: float) -> str:
    return f"{value:.1f}" if value else "miss"


def _percent(by_task: list[np.ndarray]) -> str:
    return "{:.1f} ± {:.1f}".format(*measures.mean_and_error([100 * v for v in by_task]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--curves", type=Path, help="TaskSet's folder, in place of our own grid")
    source.add_argument("--held-out", action="store_true", help="our grid on its held-out seeds")
    parser.add_argument("--seeds", type=int, default=50, help="search seeds a table (default 50)")
    parser.add_argument("--also", action="append", default=[], help="another `method` to replay")
    parser.add_argument("--in-sample", action="store_true", help="score on what was searched")
    parser.add_argument("--scale", action="store_true", help="1 to 256 workers, and driver costs")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("error bars need --seeds 2 or more")
    try:
        if arguments.curves:
            tasks = [[table] for table in read_taskset(arguments.curves)]
        else:
            tasks = [read_grid(HELD_OUT_GRID if arguments.held_out else GRID)]
    except InputError as error:
        parser.error(str(error))
    if arguments.in_sample:
        tasks = [[table.in_sample() for table in task] for task in tasks]
    if arguments.scale:
        print(json.dumps(scale.report([t for task in tasks for t in task], arguments.seeds)))
        return
    others = [(f"method: {m}", partial(Product, method=m), "given") for m in arguments.also]
    ratios = compare(tasks, [*SEARCHES, *others], arguments.seeds)
    print(json.dumps({"ratio": ratios["ours"], "ratios": ratios, "seeds": arguments.seeds}))


if __name__ == "__main__":
    main()
