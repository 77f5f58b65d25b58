"""Run the tuners that Ray and Optuna ship, with their defaults."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState
from ray.tune.schedulers import ASHAScheduler

from benchmarks.replaying.simulation import Case, Job
from benchmarks.replaying.tables import Column

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Asha:
    """A tuner that tries random rows, none twice, under Ray's ASHA."""

    def __init__(self, case: Case) -> None:
        self._rows = iter(np.random.default_rng(case.seed).permutation(case.table.rows).tolist())
        self._asha: Any = ASHAScheduler("epoch", "score", "max", max_t=case.table.epochs)

    def start(self) -> Job | None:
        """Return a job for the next random row, if any is left."""
        row = next(self._rows, None)
        if row is None:
            return None
        self._asha.on_trial_add(None, SimpleNamespace(trial_id=row))
        return Job(row, row)

    def report(self, job: Job, epoch: int, score: float) -> bool:
        """Tell ASHA an epoch's score, and return whether the job continues."""
        if math.isnan(score):
            return False
        trial = SimpleNamespace(trial_id=job.key)
        return self._asha.on_trial_result(None, trial, {"epoch": epoch, "score": score}) != "STOP"

    def choice(self) -> None:
        """Return None, so that the row with the best score seen wins."""


class TpeHyperband:
    """A tuner for Optuna's TPE sampler and Hyperband pruner."""

    def __init__(self, case: Case) -> None:
        self._table = case.table
        self._untried = np.ones(case.table.rows, dtype=bool)
        self._study = optuna.create_study(
            study_name=str(case.seed),  # The name decides each trial's bracket
            direction="maximize",
            sampler=optuna.samplers.TPESampler(seed=case.seed),
            pruner=optuna.pruners.HyperbandPruner(1, case.table.epochs),
        )
        self._space = {
            str(index): _distribution(column) for index, column in enumerate(case.table.columns)
        }
        # This holds each tried row's trial and its best score.
        self._trials: dict[int, tuple[optuna.Trial, float]] = {}

    def start(self) -> Job | None:
        """Return a job for the untried row nearest to the next suggestion, if any is left."""
        if not self._untried.any():
            return None
        trial = self._study.ask(self._space)
        row = self._table.nearest([trial.params[name] for name in self._space], self._untried)
        self._untried[row] = False
        self._trials[row] = trial, 0.0
        return Job(row, row)

    def report(self, job: Job, epoch: int, score: float) -> bool:
        """Tell the study an epoch's score, and return False if the trial is pruned."""
        trial, best = self._trials[job.key]
        best = float(np.fmax(best, score))
        self._trials[job.key] = trial, best
        trial.report(score, epoch)
        if epoch == self._table.epochs:
            self._study.tell(trial, best)
        elif math.isnan(score) or trial.should_prune():
            self._study.tell(trial, state=TrialState.PRUNED)
            return False
        return True

    def choice(self) -> None:
        """Return None, so that the row with the best score seen wins."""


def _distribution(column: Column) -> BaseDistribution:
    if not column.ordered:
        return CategoricalDistribution(range(column.levels))
    return IntDistribution(0, column.levels - 1) if column.levels else FloatDistribution(0, 1)
