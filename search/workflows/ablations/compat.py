"""Upgrade ablations of formats 1 and 2, which kept all their rows' trainings in one journal."""

from contextlib import suppress
from dataclasses import replace

from search.state.records import Role, Run
from search.state.store import DamagedFileError, new_file_name, open_store
from search.workflows.ablations.rows import training_identity


def adopt_seeds(old: Run, run: Run) -> None:
    """Give a row's new run the seeds that an old ablation has already trained for it.

    It stops at the first seed that is missing or damaged, which is trained again like those after.

    Args:
        old: The run that holds the whole old ablation.
        run: The row's new run. The trials are added to it, and their weights copied to its store.
    """
    space = run.space
    params = space.default_params()
    ended = [
        trial for trial in old.trials if trial.model and trial.state in ("complete", "diverged")
    ]
    with suppress(DamagedFileError):
        for number in range(int(space.finalists.seeds)):
            wanted = training_identity(space, params, space.seed + number)
            matches = (
                trial
                for trial in ended
                if training_identity(old.space, trial.params, trial.seed) == wanted
            )
            old_trial = next(matches, None)
            if old_trial is None or old_trial.model is None:
                return
            weights = open_store(old).get(old_trial.model)
            model = open_store(run).put(new_file_name(number, "safetensors"), weights)
            adopted = replace(old_trial, number=number, params=params, model=model)
            if number > 0:  # The first seed is the search trial, and the others evaluate it.
                adopted = replace(adopted, source=0, role=Role.EVALUATION)
            run.trials.append(adopted)
            run.earlier_test_uses = old.earlier_test_uses
