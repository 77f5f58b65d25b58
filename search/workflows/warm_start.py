"""`--warm-start` carries an earlier search's results into a new one.

A result is adopted, and never trained again, where the new search would have got the same one:
same data, seed and metric, and a configuration inside the new space. Other results are not
comparable, so the best of their configurations are merely trained first.
"""

from dataclasses import replace
from pathlib import Path

from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.training.named_files import changed_files
from search.space import Params
from search.state.cost import was_cut_short
from search.state.journal import read_run
from search.state.ranking import leaderboard, score
from search.state.records import Role, Run, StoredFile, Trial
from search.state.store import DamagedFileError, open_store
from search.strategy.pricing import Pricing

# At most this many of the earlier search's best configurations are trained again.
_MAX_RETRAINED = 3


def read_warm_start_source(folder: Path) -> Run:
    """Read the earlier search that `--warm-start` names.

    Args:
        folder: Its run folder.

    Returns:
        The run.

    Raises:
        InputError: The folder holds no run, or one that is not a search.
    """
    old = read_run(folder)
    if old.kind != "search":
        article = "an" if old.kind == "ablation" else "a"
        raise InputError(
            f"--warm-start {folder}: it is {article} {old.kind}. Give a search's folder."
        )
    return old


def warm_start(run: Run, old: Run) -> str:
    """Give a new run its first trials from an earlier search.

    Comparable results are adopted, and their weights are copied into the new run's store. Up to
    three of the earlier leaders that could not be adopted are queued for training.

    Args:
        run: The new run, whose journal does not exist yet. Its trials are set in place.
        old: The earlier search, which is not changed.

    Returns:
        A message for the user that says what was carried over.
    """
    space = run.space
    if run.fingerprint == old.fingerprint:
        run.earlier_test_uses = old.test_uses
    adopted = _adoptable_trials(run, old) if _is_comparable(run, old) else []
    # Trial 0 must be the default configuration, trained to the end.
    default_params = space.default_params()
    default_trials = (trial for trial in adopted if trial.params == default_params)
    adopted_default = next((trial for trial in default_trials if trial.state == "complete"), None)
    run.trials = [adopted_default or Trial(0, default_params, space.seed)]
    run.trials += [trial for trial in adopted if trial.params != default_params]
    _copy_models(run, old)

    count_before_leaders = len(run.trials)
    affordable = int(space.budget / 3) if isinstance(space.budget, float) else _MAX_RETRAINED
    allowed_by_cap = space.run_cap if adopted_default else space.run_cap - 1
    for leader in leaderboard(old)[: min(_MAX_RETRAINED, affordable, allowed_by_cap)]:
        params = space.nearest(old.space.setting_defaults | leader.params)
        if all(trial.params != params for trial in run.trials):
            last_rung = max(run.rungs, default=None) if space.takes_steps(params) else None
            trial = Trial(0, params, space.seed, until=last_rung)
            run.trials.append(Pricing(run).assign_price(trial))
    for number, trial in enumerate(run.trials):
        trial.number = number

    adopted_count = sum(trial.origin is not None for trial in run.trials)
    retrained_count = len(run.trials) - count_before_leaders
    seed_count = _adopt_finalists(run, old)
    carried_over = f"{adopted_count} results"
    if seed_count:
        carried_over += f" and {seed_count} finalists' seeds"
    return (
        f"Warm start from {old.folder}: {carried_over} carried over, and {retrained_count} of its "
        "best to be trained again."
    )


def _adopt_finalists(run: Run, old: Run) -> int:
    """Add the adopted configurations' trainings on further seeds, and return how many there are."""
    count_before = len(run.trials)
    adopted = {_training_settings(run, trial.params): trial for trial in run.trials if trial.origin}
    if not run.space.finalists.top:
        return 0
    for old_trial in old.trials:
        source = adopted.get(_training_settings(old, old_trial.params))
        if not old_trial.is_finalist or source is None or old_trial.state != "complete":
            continue
        trial = replace(
            old_trial,
            number=len(run.trials),
            params=source.params,
            source=source.number,
            origin=old_trial.origin or old.id,
            model=_copy_file(old_trial.model, run, old),
            scores=_copy_file(old_trial.scores, run, old),
        )
        # A seed of the final selection is never tested, so it needs no files.
        if trial.files or trial.role == Role.SELECTION:
            run.trials.append(trial)
    return len(run.trials) - count_before


def _training_settings(run: Run, params: Params) -> Settings:
    """Return a configuration's settings, with the default for one that acts only after training."""
    settings = run.space.settings(params)
    return replace(settings, feasibility=settings.defaults()["feasibility"])


def _copy_file(file: StoredFile | None, run: Run, old: Run) -> StoredFile | None:
    """Copy a file from the old run's store to the new one's, or return None if it is lost."""
    if file is None:
        return None
    try:
        return open_store(run).put(file.name, open_store(old).get(file))
    except DamagedFileError:
        return None


def _is_comparable(run: Run, old: Run) -> bool:
    """Return whether the two runs would get the same result for the same settings."""
    return _conditions(run) == _conditions(old) and not changed_files(old.digests, run.digests)


def _conditions(run: Run) -> tuple[object, ...]:
    space = run.space
    data = space.data
    preprocessing = data.image_size, data.decode_size, data.crop, data.white, data.label_phrases
    return run.fingerprint, preprocessing, space.seed, space.metric, space.plugins


def _adoptable_trials(run: Run, old: Run) -> list[Trial]:
    """Return copies of the old search trials that have ended and lie inside the new space."""
    final_states = ["complete", "diverged"]
    # Under other rungs, a trial that was stopped early might not have been.
    if run.rungs == old.rungs:
        final_states.append("pruned")
    adopted = []
    for trial in old.search_trials:
        params = run.space.nearest(old.space.setting_defaults | trial.params)
        is_in_space = _training_settings(run, params) == _training_settings(old, trial.params)
        if not is_in_space or trial.state not in final_states or was_cut_short(trial, old.space):
            continue
        until = None
        if trial.state == "pruned":  # It can still be promoted from its rung.
            until = trial.epochs
        elif trial.state == "diverged":
            until = next((rung for rung in run.rungs if rung > trial.epochs), None)
        origin = trial.origin or old.id
        adopted.append(replace(trial, params=params, origin=origin, until=until, entry=None))
    return adopted


def _copy_models(run: Run, old: Run) -> None:
    """Copy the adopted trials' weights and scores into the new run's store.

    If the weights of the best trial or of the default configuration are lost, that trial is queued
    to be trained again.
    """
    for either_run in old, run:
        with open_store(either_run).translate_os_errors() as store:
            store.names()  # This refuses a store that cannot be reached.
    best_first = sorted(run.trials, key=lambda trial: score(trial, run.metric), reverse=True)
    leaders = [trial for trial in best_first if trial.state in ("complete", "pruned")]
    needed_ids = {id(trial) for trial in [run.trials[0], *leaders[:1]]}
    for index, trial in enumerate(run.trials):
        trial.model = _copy_file(trial.model, run, old)
        trial.scores = _copy_file(trial.scores, run, old)
        if trial.model is None and id(trial) in needed_ids:
            run.trials[index] = replace(trial.restarted(), origin=None)
