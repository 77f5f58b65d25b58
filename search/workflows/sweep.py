"""`sweep`: a search's winner, trained to full length at each value of one setting.

A sweep is a run of its own in `sweeps/PARAM`, whose journal lists all its trials from the start. So
it is trained, resumed and logged as a search is, and leaves the search's own journal as it was.
"""

import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from protoprop.support.errors import InputError
from search.report.sweep import Sweep, SweepPoint
from search.results.final_test import decided_winner, run_dataset
from search.space import Params, Space, Value
from search.space.changes import with_changes
from search.space.loading import absolute
from search.state import journal
from search.state.invocation import Invocation
from search.state.records import Role, Run, Trial
from search.strategy.pricing import Pricing
from search.workflows import resume
from search.workflows.checks import require_same_files
from search.workflows.launch import Display, launch

FOLDER = "sweeps"
# Added to the search's seed, so that no seed of a sweep has had a part in choosing the winner.
_FIRST_SEED = 10_000
_VALUES_IN_A_RANGE = 5


def plan_sweep(run: Run, param: str, values: Sequence[Value] | None) -> dict[Value, Params]:
    """Return the winner's configuration at each value.

    Args:
        run: The finished search.
        param: The setting to vary.
        values: Its values; None takes those of the space, with the winner's own.

    Raises:
        InputError: The search has no winner, or the setting or a value would not do.
    """
    winner = decided_winner(run).params
    if values is None:
        values = _default_values(run.space, winner, param)
    if not values:
        raise InputError("--values: it lists none. Write it like --values 0,10.")
    changed = (with_changes(run.space, winner, {param: v}, f"--param {param}") for v in values)
    return {(run.space.unlisted | params)[param]: params for params in changed}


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
    """Train each configuration on each seed, unless an earlier call has.

    Args:
        run: The finished search.
        param: The setting that is varied.
        configurations: From `plan_sweep`.
        seeds: How many trainings each gets. All get the same seeds.
        invocation: What the journal records as the way to resume.
        data: Where the data set is now, if it has moved.
        address: A Ray cluster to train on.
        display: Is told the progress.

    Returns:
        The validation scores at each value.
    """
    started, dataset = time.time(), run_dataset(run, data)
    settings = [run.space.settings(params) for params in configurations.values()]
    require_same_files(run.digests, settings, dataset.vocabulary)
    wanted = _sweep_run(run, param, data)
    wanted.folder.mkdir(parents=True, exist_ok=True)
    with journal.locked(wanted.folder):
        if not journal.exists(wanted.folder):
            journal.Journal.create(wanted).close()
        with closing(journal.Journal(wanted.folder)) as opened:
            opened.run.space = wanted.space
            opened.save_run()
            resume.check_store(opened.run)
            trials = {
                value: [
                    _queued(opened, params, run.space.seed + _FIRST_SEED + n) for n in range(seeds)
                ]
                for value, params in configurations.items()
            }
            _withdraw_others(opened, [trial for own in trials.values() for trial in own])
            launch(opened, dataset, invocation, started, address, display, lambda _: None)
    winner = decided_winner(run)
    points = [SweepPoint.of(value, own, run.metric) for value, own in trials.items()]
    own_value = (run.space.unlisted | winner.params)[param]
    following = {
        name: None
        for params in configurations.values()
        for name in sorted(params.keys() | winner.params.keys())
        if name != param and params.get(name) != winner.params.get(name)
    }
    number = winner.trial.number
    return Sweep(wanted.folder, param, run.metric, number, own_value, points, list(following))


def _default_values(space: Space, winner: Params, param: str) -> list[Value]:
    parameter = space.parameters.get(param)
    if parameter is None or len(parameter.given(winner).values) == 1:
        with_changes(space, winner, {param: (space.unlisted | winner).get(param)}, "--param")
        raise InputError(
            f"--param {param}: the search did not vary it for the winner. Name its values, as in "
            "--values 0,10."
        )
    parameter = parameter.given(winner)
    if (span := parameter.range) is None:
        return list(parameter.values)
    steps = (step / (_VALUES_IN_A_RANGE - 1) for step in range(_VALUES_IN_A_RANGE))
    values = {span.nearest(float(f"{span.at(step):.2g}")) for step in steps}
    own = winner.get(param)
    return [*sorted(values | {own} if isinstance(own, int | float) else values)]


def _sweep_run(search: Run, param: str, data: str | None) -> Run:
    """Return an empty run with the search's data, settings and validation epochs, and no budget."""
    space = search.space
    config = space.data if data is None else replace(space.data, root=absolute(data))
    name = f"{space.name}-sweep-{param}"
    changes = {"name": name, "data": config, "budget": None, "max_hours": None}
    return Run(
        search.folder / FOLDER / param,
        uuid.uuid4().hex,
        space.model_copy(update=changes),
        search.dataset_name,
        search.fingerprint,
        search.rungs,
        kind="sweep",
        rows=search.rows,
        digests=search.digests,
        backbone_sizes=search.backbone_sizes,
        images=search.images,
        experiment=search.experiment or space.name,
    )


def _queued(opened: journal.Journal, params: Params, seed: int) -> Trial:
    """Return the sweep's trial of this configuration and seed, which is added if it is new."""
    run = opened.run
    for trial in run.trials:
        if (trial.params, trial.seed) == (params, seed):
            if trial.state in ("failed", "pruned"):
                opened.restart_trial(trial)
            return trial
    trial = Pricing(run).priced(Trial(len(run.trials), params, seed, role=Role.SWEEP))
    opened.add_trial(trial)
    return trial


def _withdraw_others(opened: journal.Journal, wanted: Sequence[Trial]) -> None:
    """End the trials that an interrupted call with other values or seeds has left waiting."""
    numbers = {trial.number for trial in wanted}
    for trial in opened.run.trials:
        if trial.active and trial.number not in numbers:
            trial.state, trial.ended = "pruned", time.time()
            opened.save_trial(trial)
