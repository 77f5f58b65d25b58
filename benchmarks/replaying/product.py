"""Run the product's own scheduler and sampler, with a table in place of workers and journal."""

import itertools
import math
from pathlib import Path
from typing import Any

from benchmarks.replaying.simulation import Case, Job
from benchmarks.replaying.tables import Column
from protoprop.settings import Settings
from protoprop.settings.plugins import Plugin, SettingSpec
from search.space import Params, Space, Value
from search.state.ranking import winner
from search.state.records import Evaluation, Run, StoredFile, Trial
from search.strategy.actions import Add, Continue
from search.strategy.asha import plan_rungs
from search.strategy.scheduler import Scheduler

_CHECKPOINT = StoredFile("simulated", 0, "")
# With so many steps, the earliest rung that the product allows is one epoch of the table.
_STEPS_PER_EPOCH = 20


class Product:
    """A tuner that makes the decisions of the real search.

    Args:
        case: The search to simulate.
        **keys: Further keys of a space file, such as `finalists`.

    Attributes:
        run: The search's state, which is held only in memory.
        configurations: The configuration of each of the table's rows.
    """

    def __init__(self, case: Case, **keys: Any) -> None:
        table = case.table
        space = _space(case, keys)
        values = zip(*map(_values, table.columns), strict=True)
        names = [parameter.name for parameter in space.searched]
        fixed = space.default_params()
        rows: list[Params] = [fixed | dict(zip(names, row, strict=True)) for row in values]
        self._rows = {_hashable(params): row for row, params in enumerate(rows)}
        self.configurations = rows
        rungs = plan_rungs(space, _STEPS_PER_EPOCH * Settings.batch_size)
        self.run = Run(Path(), "replay", space, "table", "", rungs)
        self._clock = itertools.count(1)
        self._scheduler = Scheduler(self.run, [rows[row] for row in self._rows.values()])
        self._idle = False

    def row(self, params: Params) -> int:
        """Return the table's row for a configuration."""
        return self._rows[_hashable(params)]

    def start(self) -> Job | None:
        """Return a job for the trial that the scheduler adds or resumes next, if there is one."""
        trial = None if self._idle else self._next_trial()
        self._idle = trial is None
        if trial is None:
            return None
        trial.state = "running"
        epoch = int(trial.epochs) if trial.checkpoint else 0
        return Job(
            trial.number, self.row(trial.params), epoch, seed=trial.seed - self.run.space.seed
        )

    def report(self, job: Job, epoch: int, score: float) -> bool:
        """Record an epoch's score, and return whether the trial is still running."""
        trial = self.run.trials[job.key]
        if math.isnan(score):
            trial.state = "diverged"
        elif epoch > trial.epochs:
            val = {"hm": score, "auc_exact": 0.0}
            trial.evaluations.append(Evaluation(float(epoch), val, time=next(self._clock)))
            if epoch == self.run.space.epochs(trial.params):
                trial.state = "complete"
            elif epoch == trial.until:
                trial.state = "paused"
                trial.checkpoint = _CHECKPOINT
        if not trial.active:
            self._idle = False  # The scheduler may have more to do now.
        return trial.active

    def choice(self) -> int | None:
        """Return the row of the winning configuration, or None if there is none."""
        decision = self.run.decision
        if decision:
            return self.row(self.run.trials[decision.winner].params)
        best = winner(self.run)
        return self.row(best.trial.params) if best else None

    def _next_trial(self) -> Trial | None:
        while actions := self._scheduler.next_actions():
            for action in actions:
                action.apply(self.run)
            if isinstance(actions[-1], Add | Continue):
                return actions[-1].trial
        return None


def _hashable(params: Params) -> frozenset[tuple[str, Value]]:
    return frozenset(params.items())


def _values(column: Column) -> list[Value]:
    """Return each row's value of a hyperparameter, as a string if it is categorical."""
    return column.values.tolist() if column.ordered else [f"c{level}" for level in column.values]


def _space(case: Case, keys: dict[str, Any]) -> Space:
    """Return a space of the table's hyperparameters, as the settings of a plug-in without code."""
    specs = []
    parameters: dict[str, Any] = {}
    default_row = case.default_row
    for index, column in enumerate(case.table.columns):
        values: list[Any] = _values(column)
        default = values[default_row]
        specs.append(SettingSpec(f"x{index}", default, type(default).__name__))
        entry = {"values": sorted(set(values))} if column.levels else {"min": 0.0, "max": 1.0}
        parameters[f"x{index}"] = entry | {"prior": default}
    parameters |= {"model": {"value": "table"}, "epochs": {"value": case.table.epochs}}
    plugin = Plugin("table", "", "", "", settings=tuple(specs))
    space = {"name": "replay", "data": {}, "budget": case.budget, "seed": case.seed}
    space["validation"] = {"folds": 0}  # A table of curves has no pair folds.
    return Space.model_validate(space | {"plugins": [plugin], "parameters": parameters} | keys)
