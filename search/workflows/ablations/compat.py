"""Ablations of formats 1 and 2, which kept the trainings of all their rows in one journal."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from search.state.records import Role, Run
from search.state.store import DamagedFileError, new_name, open_store
from search.workflows.ablations.rows import training_identity


def adopt_seeds(old: Run, run: Run) -> None:
    """Give a row's new run the seeds that the old journal has finished for it."""
    space, params = run.space, run.space.default_params()
    ended = [t for t in old.trials if t.model and t.state in ("complete", "diverged")]
    with suppress(DamagedFileError):  # that seed and those after it are trained again
        for number in range(int(space.finalists.seeds)):
            wanted = training_identity(space, params, space.seed + number)
            same = (t for t in ended if training_identity(old.space, t.params, t.seed) == wanted)
            if (trial := next(same, None)) is None or trial.model is None:
                return
            weights = open_store(old).get(trial.model)
            model = open_store(run).put(new_name(number, "safetensors"), weights)
            again: dict[str, Any] = {"source": 0, "role": Role.EVALUATION} if number else {}
            run.trials.append(replace(trial, number=number, params=params, model=model, **again))
            run.earlier_test_uses = old.earlier_test_uses
