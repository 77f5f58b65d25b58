"""The `sweep` command trains a search's winner to full length at each value of one setting.

A sweep is a run of its own in `sweeps/PARAM`, whose journal lists all its trials from the start. So
it is trained, resumed and logged as a search is, and leaves the search's own journal as it was.
"""

import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from search.report.sweep import Sweep, SweepPoint
from search.results.final_test import decided_winner, open_run_dataset
from search.space import Params, Space, Value
from search.space.changes import with_changes
from search.space.loading import absolute_path
from search.state import journal
from search.state.invocation import Invocation
from search.state.records import Role, Run, Trial
from search.strategy.pricing import Pricing
from search.workflows import resume
from search.workflows.checks import require_same_files
from search.workflows.launch import Display, launch

FOLDER = "sweeps"
# This is added to the search's seed, so that no seed of a sweep has helped to choose the winner.
_SEED_OFFSET = 10_000
_VALUES_IN_A_RANGE = 5


def plan_sweep(run: Run, param: str, values: Sequence[Value] | None) -> dict[Value, Params]:
    """Return the winner's configuration at each value of one setting.

    Args:
        run: The finished search.
        param: The setting to vary.
        values: Its values. None takes those that the space lists or, for a range, five values
            across it and the winner's own.

    Returns:
        A mapping from each value to its whole configuration.

    Raises:
        InputError: The search has no winner, or the setting or a value is invalid.
    """
    winning_params = decided_winner(run).params
    if values is None:
        values = _default_values(run.space, winning_params, param)
    if not values:
        raise InputError("--values: it lists none. Write it like --values 0,10.")
    configurations = {}
    for value in values:
        params = with_changes(run.space, winning_params, {param: value}, f"--param {param}")
        checked_value = (run.space.setting_defaults | params)[param]
        configurations[checked_value] = params
    return configurations


def train_sweep(
    run: Run,
    param: str,
    configurations: dict[Value, Params],
    seeds: int,
    *,
    invocation: Invocation,
    data: str | None,
    address: str | None,
    display: Display,
) -> Sweep:
    """Train each configuration on each seed in `sweeps/PARAM`, unless an earlier call has.

    Args:
        run: The finished search.
        param: The setting that is varied.
        configurations: The result of `plan_sweep`.
        seeds: How many trainings each configuration gets. All get the same seeds.
        invocation: The command, which the sweep's journal records as the way to resume it.
        data: Where the data set is now, if it has moved.
        address: The address of a Ray cluster to train on, if one was given.
        display: Where progress is shown.

    Returns:
        The validation scores at each value.

    Raises:
        InputError: The run's data or pretrained weights have changed, or the sweep is in use.
    """
    started = time.time()
    dataset = open_run_dataset(run, data)
    settings = [run.space.settings(params) for params in configurations.values()]
    require_same_files(run.digests, settings, dataset.vocabulary)
    wanted = _new_sweep_run(run, param, data)
    seed_values = [run.space.seed + _SEED_OFFSET + index for index in range(seeds)]
    wanted.folder.mkdir(parents=True, exist_ok=True)
    with journal.locked(wanted.folder):
        if not journal.exists(wanted.folder):
            journal.Journal.create(wanted).close()
        with closing(journal.Journal(wanted.folder)) as sweep_journal:
            sweep_journal.run.space = wanted.space
            sweep_journal.save_run()
            resume.check_store(sweep_journal.run)
            trials_by_value = {
                value: [_queue_trial(sweep_journal, params, seed) for seed in seed_values]
                for value, params in configurations.items()
            }
            all_trials = [trial for trials in trials_by_value.values() for trial in trials]
            _withdraw_others(sweep_journal, all_trials)
            launch(
                sweep_journal,
                dataset,
                invocation=invocation,
                started=started,
                address=address,
                display=display,
                conclude=lambda _: None,
            )
    best = decided_winner(run)
    points = [SweepPoint.of(value, trials, run.metric) for value, trials in trials_by_value.items()]
    winning_value = (run.space.setting_defaults | best.params)[param]
    also_changed = _other_changed_settings(configurations, best.params, param)
    return Sweep(
        wanted.folder, param, run.metric, best.trial.number, winning_value, points, also_changed
    )


def _other_changed_settings(
    configurations: dict[Value, Params], winning_params: Params, param: str
) -> list[str]:
    """Return the settings that the space changes along with the one that is swept."""
    names = []
    for params in configurations.values():
        for name in sorted(params.keys() | winning_params.keys()):
            if name != param and params.get(name) != winning_params.get(name) and name not in names:
                names.append(name)
    return names


def _default_values(space: Space, winning_params: Params, param: str) -> list[Value]:
    """Return the values that the space lists, or a few across its range and the winner's own."""
    parameter = space.parameters.get(param)
    if parameter is None or len(parameter.case_for(winning_params).values) == 1:
        # This raises a better error if the setting is unknown, or the winner does not read it.
        current = (space.setting_defaults | winning_params).get(param)
        with_changes(space, winning_params, {param: current}, "--param")
        raise InputError(
            f"--param {param}: the search did not vary it for the winner. Name its values, as in "
            "--values 0,10."
        )
    parameter = parameter.case_for(winning_params)
    value_range = parameter.range
    if value_range is None:
        return list(parameter.values)
    values = set()
    for step in range(_VALUES_IN_A_RANGE):
        exact = value_range.at(step / (_VALUES_IN_A_RANGE - 1))
        values.add(value_range.nearest(float(f"{exact:.2g}")))
    winning_value = winning_params.get(param)
    if isinstance(winning_value, int | float):
        values.add(winning_value)
    return [*sorted(values)]


def _new_sweep_run(search: Run, param: str, data: str | None) -> Run:
    """Return an empty run with the search's data, settings and validation epochs, and no budget."""
    space = search.space
    config = space.data
    if data not in (None, BUILTIN_ROOT):
        config = replace(config, root=absolute_path(str(data)))
    name = f"{space.name}-sweep-{param}"
    changes = {"name": name, "data": config, "budget": None, "max_hours": None}
    return Run(
        folder=search.folder / FOLDER / param,
        id=uuid.uuid4().hex,
        space=space.model_copy(update=changes),
        dataset_name=search.dataset_name,
        fingerprint=search.fingerprint,
        rungs=search.rungs,
        kind="sweep",
        rows=search.rows,
        digests=search.digests,
        backbone_sizes=search.backbone_sizes,
        images=search.images,
        experiment=search.experiment or space.name,
    )


def _queue_trial(sweep_journal: journal.Journal, params: Params, seed: int) -> Trial:
    """Return the sweep's trial of this configuration and seed.

    It is added if it is new, and restarted if it has failed or was withdrawn.
    """
    run = sweep_journal.run
    for trial in run.trials:
        if trial.params == params and trial.seed == seed:
            if trial.state in ("failed", "pruned"):
                sweep_journal.restart_trial(trial)
            return trial
    trial = Pricing(run).assign_price(Trial(len(run.trials), params, seed, role=Role.SWEEP))
    sweep_journal.add_trial(trial)
    return trial


def _withdraw_others(sweep_journal: journal.Journal, wanted: Sequence[Trial]) -> None:
    """End the trials that an interrupted call with other values or seeds has left waiting."""
    wanted_numbers = {trial.number for trial in wanted}
    for trial in sweep_journal.run.trials:
        if trial.active and trial.number not in wanted_numbers:
            trial.state = "pruned"
            trial.ended = time.time()
            sweep_journal.save_trial(trial)
