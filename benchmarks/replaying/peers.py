"""Run Syne Tune and NePS, each under the interpreter that `make peers` installs it for.

Neither can be told which configurations a table has, so a suggestion gets the nearest untried row.
"""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.replaying.simulation import Case, Job, Outcome, Tuner, simulate

ROOT = Path(__file__).parents[2]


class SyneTune:
    """A tuner for ASHA with conformal quantile regression, the best in Syne Tune's benchmarks."""

    def __init__(self, case: Case) -> None:
        from syne_tune.config_space import choice, randint, uniform
        from syne_tune.optimizer.baselines import ASHACQR

        self._table = case.table
        self._untried = np.ones(case.table.rows, dtype=bool)
        self._space = {}
        for index, column in enumerate(case.table.columns):
            if not column.ordered:
                self._space[f"x{index}"] = choice([str(level) for level in range(column.levels)])
            elif column.levels:
                self._space[f"x{index}"] = randint(0, column.levels - 1)
            else:
                self._space[f"x{index}"] = uniform(0, 1)
        self._scheduler = ASHACQR(
            self._space, "loss", "epoch", case.table.epochs, random_seed=case.seed
        )
        self._trials: dict[int, Any] = {}

    def start(self) -> Job | None:
        """Return a job for the untried row nearest to the next suggestion, if any is left."""
        from syne_tune.backend.trial_status import Trial

        if not self._untried.any():
            return None
        suggestion = self._scheduler.suggest().config
        row = self._table.nearest([float(suggestion[name]) for name in self._space], self._untried)
        self._untried[row] = False
        # It learns from the row that was trained, not from the point that it asked for.
        values = [
            column.values[row].item() if column.ordered else str(column.values[row])
            for column in self._table.columns
        ]
        self._trials[row] = Trial(row, dict(zip(self._space, values, strict=True)), datetime.now())
        self._scheduler.on_trial_add(self._trials[row])
        return Job(row, row)

    def report(self, job: Job, epoch: int, score: float) -> bool:
        """Tell the scheduler an epoch's score, and return whether the job continues."""
        result = {"epoch": epoch, "loss": 0.0 if math.isnan(score) else -score}
        return self._scheduler.on_trial_result(self._trials[job.key], result) == "CONTINUE"

    def choice(self) -> None:
        """Return None, so that the row with the best score seen wins."""


class Neps:
    """A tuner for PriorBand, which NePS picks for a space with priors and epochs.

    Its priors are the default configuration that our search gets.
    """

    def __init__(self, case: Case) -> None:
        import neps
        import torch

        torch.manual_seed(case.seed)
        np.random.seed(case.seed)
        self._table = case.table
        self._untried = np.ones(case.table.rows, dtype=bool)
        space = {}
        for index, column in enumerate(case.table.columns):
            prior = column.values[case.default_row].item()
            if not column.ordered:
                space[f"x{index}"] = neps.HPOCategorical(list(range(column.levels)), prior=prior)
            elif column.levels:
                space[f"x{index}"] = neps.HPOInteger(0, column.levels - 1, prior=prior)
            else:
                space[f"x{index}"] = neps.HPOFloat(0.0, 1.0, prior=prior)
        self._names = list(space)
        space["epoch"] = neps.HPOInteger(1, case.table.epochs, is_fidelity=True)
        self._runner = neps.AskAndTell(neps.algorithms.priorband(neps.SearchSpace(space)))
        self._asked: list[Any] = []
        # This holds each configuration's row, the epochs that it has trained and its best score.
        self._progress: dict[str, tuple[int, int, float]] = {}

    def start(self) -> Job | None:
        """Return a job that starts or resumes the configuration that NePS asks for next."""
        trial = self._runner.ask()
        self._asked.append(trial)
        configuration_id = self._configuration_id(trial)
        if configuration_id not in self._progress:
            point = [trial.config[name] for name in self._names]
            # Once every row has been tried, any may be tried again.
            allowed = self._untried if self._untried.any() else np.ones_like(self._untried)
            row = self._table.nearest(point, allowed)
            self._untried[row] = False
            self._progress[configuration_id] = row, 0, 0.0
        row, epoch, _ = self._progress[configuration_id]
        return Job(len(self._asked) - 1, row, min(epoch, trial.config["epoch"] - 1))

    def report(self, job: Job, epoch: int, score: float) -> bool:
        """Return whether the job continues, and tell NePS its best score if it does not."""
        trial = self._asked[job.key]
        configuration_id = self._configuration_id(trial)
        _, _, previous_best = self._progress[configuration_id]
        best = float(np.fmax(previous_best, score))
        self._progress[configuration_id] = job.row, epoch, best
        if epoch < trial.config["epoch"] and not math.isnan(score):
            return True
        self._runner.tell(trial, -best)
        return False

    def choice(self) -> None:
        """Return None, so that the row with the best score seen wins."""

    @staticmethod
    def _configuration_id(trial: Any) -> str:
        return trial.id.partition("_")[0]


PEERS: dict[str, Callable[[Case], Tuner]] = {"syne_tune": SyneTune, "neps": Neps}


def interpreter(name: str) -> Path:
    """Return the path of the Python in a peer's own virtual environment."""
    return ROOT / "build" / "peers" / name / "bin" / "python"


def require_installed(methods: Iterable[str]) -> None:
    """Raise `ValueError` if any of the methods is a peer that is not installed."""
    for name in methods:
        if name in PEERS and not interpreter(name).exists():
            raise ValueError(f"{name} is not installed. Run `make peers`.")


def simulate_in_subprocess(name: str, cases: list[Case]) -> list[Outcome]:
    """Simulate a peer's search on each case, under the peer's own interpreter."""
    command = [str(interpreter(name)), "-m", "benchmarks.replaying.peers"]
    request = pickle.dumps((name, cases))
    process = subprocess.run(command, input=request, stdout=subprocess.PIPE, cwd=ROOT, check=True)
    return pickle.loads(process.stdout)


def main() -> None:
    """Serve `simulate_in_subprocess`: read its request, and write the pickled outcomes."""
    name, cases = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # Whatever the libraries print goes to stderr, and not into the answer.
        pickle.dump([simulate(case, PEERS[name](case)) for case in cases], answer)


if __name__ == "__main__":
    main()
