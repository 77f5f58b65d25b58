"""Simulate a search on a table, with a clock that counts full trainings.

This module imports nothing of the product.
"""

import heapq
import itertools
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from benchmarks.replaying.tables import Table

# Each start and each resume costs this fraction of a full training.
START_COST = 0.0025


@dataclass(frozen=True)
class Case:
    """One search to simulate.

    Args:
        table: The recorded learning curves.
        budget: The number of full trainings that it may spend.
        seed: The search's seed.
        workers: The number of trainings that run at once.
        prior: The row that a tuner is told to try first, or None for no particular one.
    """

    table: Table
    budget: float
    seed: int
    workers: int = 1
    prior: int | None = None

    @property
    def default_row(self) -> int:
        """The default configuration for a tuner that needs one: `prior`, or else a random row."""
        drawn = int(np.random.default_rng([7, self.seed]).integers(self.table.rows))
        return drawn if self.prior is None else self.prior


@dataclass(frozen=True)
class Job:
    """A tuner's request to train one configuration.

    Args:
        key: A number by which the tuner recognises the job in reports.
        row: The configuration's row in the table.
        epoch: The number of epochs that it has trained already.
        seed: The index of the training seed. 0 is the search's own.
    """

    key: int
    row: int
    epoch: int = 0
    seed: int = 0


class Tuner(Protocol):
    """A search method that `simulate` can run."""

    def start(self) -> Job | None:
        """Return a job for an idle worker, or None if there is nothing to do for now."""

    def report(self, job: Job, epoch: int, score: float) -> bool:
        """Take an epoch's score, and return whether to go on. NaN or the last epoch ends a job."""

    def choice(self) -> int | None:
        """Return the row that wins, or None for the one with the best score seen."""


@dataclass(frozen=True)
class Outcome:
    """The result of a simulated search.

    Args:
        chosen: The row that won.
        spent: The cost of the search, in full trainings.
        wall: The time that it took, in the same unit.
        leaders: For each new best score, what had been spent before it and the row that set it.
    """

    chosen: int
    spent: float
    wall: float
    leaders: list[tuple[float, int]]

    def leader_at(self, budget: float) -> int:
        """Return the row that a tuner which does not plan by its budget would choose with less."""
        return [row for spent, row in self.leaders if spent < budget][-1]


def simulate(case: Case, tuner: Tuner) -> Outcome:
    """Run a search until the tuner has nothing left to do, or the budget is spent."""
    table = case.table
    epoch_cost = 1 / table.epochs
    tie_breaker = itertools.count()
    # Each running job has one event: when its next epoch ends, a tie-breaker, it, and that epoch.
    events: list[tuple[float, int, Job, int]] = []
    now = 0.0
    spent = 0.0
    best = -np.inf
    leaders = [(0.0, 0)]
    while spent < case.budget:
        while len(events) < case.workers:
            job = tuner.start()
            if job is None:
                break
            spent += START_COST
            ends_at = now + START_COST + epoch_cost
            heapq.heappush(events, (ends_at, next(tie_breaker), job, job.epoch + 1))
        if not events:
            break
        now, _, job, epoch = heapq.heappop(events)
        score = float(table.scores[job.seed % len(table.scores), job.row, epoch - 1])
        if score > best:
            best = score
            leaders.append((spent, job.row))
        spent += epoch_cost
        if tuner.report(job, epoch, score) and epoch < table.epochs and not np.isnan(score):
            heapq.heappush(events, (now + epoch_cost, next(tie_breaker), job, epoch + 1))
    chosen = tuner.choice()
    return Outcome(leaders[-1][1] if chosen is None else chosen, spent, now, leaders)
