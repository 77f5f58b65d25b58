"""The product's own scheduler and sampler, with a table in place of workers and journal."""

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
from search.strategy.actions import Add, Resume
from search.strategy.asha import plan_rungs
from search.strategy.scheduler import Scheduler

_CHECKPOINT = StoredFile("simulated", 0, "")
# So that the earliest rung that the product allows is one epoch of the table.
_STEPS_PER_EPOCH = 20


class Product:
    """keys: of a space file."""

    def __init__(self, case: Case, **keys: Any) -> None:
        table = case.table
        space = _space(case, keys)
        values = zip(*map(_values, table.columns), strict=True)
        names = [parameter.name for parameter in space.searched]
        fixed = space.default_params()
        rows: list[Params] = [fixed | dict(zip(names, row, strict=True)) for row in values]
        self._rows = {key(params): row for row, params in enumerate(rows)}
        self.configurations = rows
        rungs = plan_rungs(space, _STEPS_PER_EPOCH * Settings.batch_size)
        self.run = Run(Path(), "replay", space, "table", "", rungs)
        self._clock = itertools.count(1)
        self._scheduler = Scheduler(self.run, [rows[row] for row in self._rows.values()])
        self._idle = False

    def row(self, params: Params) -> int:
        """Return the table's row for a configuration."""
        return self._rows[key(params)]

    def start(self) -> Job | None:
        trial = None if self._idle else self._next_trial()
        self._idle = trial is None
        if trial is None:
            return None
        trial.state, fresh = "running", trial.seed - self.run.space.seed
        epoch = int(trial.epochs) if trial.checkpoint else 0
        return Job(trial.number, self.row(trial.params), epoch, fresh)

    def report(self, job: Job, epoch: int, score: float) -> bool:
        trial = self.run.trials[job.key]
        if math.isnan(score):
            trial.state = "diverged"
        elif epoch > trial.epochs:
            val = {"hm": score, "auc_exact": 0.0}
            trial.evaluations.append(Evaluation(float(epoch), val, time=next(self._clock)))
            if epoch == self.run.space.epochs(trial.params):
                trial.state = "complete"
            elif epoch == trial.until:
                trial.state, trial.checkpoint = "paused", _CHECKPOINT
        self._idle = self._idle and trial.active
        return trial.active

    def choice(self) -> int | None:
        decision, best = self.run.decision, winner(self.run)
        chosen = self.run.trials[decision.winner] if decision else best and best.trial
        return self.row(chosen.params) if chosen else None

    def _next_trial(self) -> Trial | None:
        while actions := self._scheduler.next_actions():
            for action in actions:
                action.apply(self.run)
            if isinstance(actions[-1], Add | Resume):
                return actions[-1].trial
        return None


def key(params: Params) -> frozenset[tuple[str, Value]]:
    return frozenset(params.items())


def _values(column: Column) -> list[Value]:
    return column.values.tolist() if column.ordered else [f"c{v}" for v in column.values]


def _space(case: Case, keys: dict[str, Any]) -> Space:
    """The table's hyperparameters, as the own settings of a plug-in that has no code."""
    own, parameters = [], dict[str, Any]()
    prior = case.priors
    for index, column in enumerate(case.table.columns):
        values: list[Any] = _values(column)
        own.append(SettingSpec(f"x{index}", values[prior], type(values[prior]).__name__))
        entry = {"values": sorted(set(values))} if column.levels else {"min": 0.0, "max": 1.0}
        parameters[f"x{index}"] = entry | {"prior": values[prior]}
    parameters |= {"model": {"value": "table"}, "epochs": {"value": case.table.epochs}}
    plugin = Plugin("table", "", "", "", settings=tuple(own))
    space = {"name": "replay", "data": {}, "budget": case.budget, "seed": case.seed}
    space["validation"] = {"folds": 0}  # a table of curves has none
    return Space.model_validate(space | {"plugins": [plugin], "parameters": parameters} | keys)
