"""Measure what many workers do to a search, and what a long search costs its driver.

The product's scheduler runs on a recorded table with a simulated clock. `ratio` is the speed-up on
the most workers: the trainings spent ÷ the trainings' time that it took.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.replaying.product import Product
from benchmarks.replaying.simulation import Case, simulate
from benchmarks.replaying.tables import GRID, read_family
from protoprop.settings import BUILTIN_ROOT
from search.space import load_space
from search.state.records import Evaluation, Trial
from search.strategy.sampling.proposer import Proposer

_LATER_SUGGESTIONS = 5


def suggestion_seconds(method: str, count: int) -> dict[str, float]:
    """Time a sampler's suggestions on the paper's space, after `count` trials.

    Returns:
        The CPU time of a launch's `first` suggestion, which reads all trials; of a `refit`, after a
        promotion has changed the kernel; and the mean of the `later` ones.
    """
    space = load_space("aoclevr", [f"sampler={method}"], data=BUILTIN_ROOT)
    rng = random.Random(0)
    trials: list[Trial] = []
    seconds = []
    proposer = Proposer(space, (1.0,))
    for number in range(count + 2 + _LATER_SUGGESTIONS):
        params = space.complete(
            {parameter.name: rng.choice(parameter.values) for parameter in space.searched}
        )
        if number == count + 1:
            trials[1].evaluations.append(Evaluation(2.0, {"hm": 1.0, "auc_exact": 0.0}))
        if number >= count:
            started = time.process_time()
            params = (proposer.propose(trials) or trials[0]).params
            seconds.append(time.process_time() - started)
        result = Evaluation(1.0, {"hm": rng.random(), "auc_exact": 0.0}, time=number)
        trials.append(Trial(number, params, state="pruned", evaluations=[result]))
    figures = {"first": seconds[0], "refit": seconds[1], "later": statistics.fmean(seconds[2:])}
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    """Simulate each number of workers, time the samplers, and print the figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, default=GRID, help="its first task is used")
    parser.add_argument("--budget", type=float, default=1000)
    parser.add_argument("--workers", type=int, nargs="+", default=[16, 256])
    options = parser.parse_args()
    table = next(iter(read_family(options.curves).values()))[0]
    searches = {}
    for workers in options.workers:
        case = Case(table, options.budget, 0, workers)
        outcome = simulate(case, Product(case))
        searches[workers] = {
            "speed_up": round(outcome.spent / outcome.wall, 1),
            "spent": round(outcome.spent, 1),
            "regret": round(float(table.regret(outcome.chosen)), 1),
        }
    timed = ("surrogate", 200), ("surrogate", 2000), ("gp", 200)
    suggestions = {
        f"{method} {count}": suggestion_seconds(method, count) for method, count in timed
    }
    ratio = searches[max(searches)]["speed_up"]
    print(json.dumps({"ratio": ratio, "workers": searches, "suggestion_s": suggestions}))


if __name__ == "__main__":
    main()
