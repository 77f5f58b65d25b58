"""Open a run folder for a launch, either as a new run or to resume the one that it holds.

`new_run` describes the run that the command asks for. `open_for_launch` locks the folder, has
`resumable_run` refuse a journal of a different search, and stores the keys that may change.
`check_store` and `retrain_lost_models` then see to the checkpoints. `search.engine` explains the
rest of a resume.
"""

import json
import shlex
import statistics
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from protoprop.data import (
    DataReport,
    Dataset,
    check_dataset,
    encode_split,
    open_dataset,
    reopen_dataset,
)
from protoprop.data.fingerprints import images_digest
from protoprop.data.splits.folds import supports_pair_folds
from protoprop.settings import DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.files import escape_surrogates
from protoprop.support.hashing import checksum
from protoprop.training.named_files import changed_files
from search.errors import SearchError
from search.space import Params, Space
from search.space.sections import ValidationSection
from search.state import journal
from search.state.ranking import default_configuration, winner
from search.state.records import Role, Run, Trial
from search.state.store import (
    LAUNCH_MARKER_PREFIX,
    launch_marker_name,
    open_store,
    trial_file_names,
)
from search.strategy.asha import plan_rungs

# A resumed search may change these keys of its space, and no others. They are budgets and
# logistics, so changing them alters no result that the journal holds.
_CHANGEABLE_KEYS = (
    "name",
    "budget",
    "run_cap",
    "max_hours",
    "finalists",
    "ensemble",
    "limits",
    "resources",
    "faults",
    "defaults",
    "sampler_file",
    "data.root",
    "checkpoints.every_seconds",
    "checkpoints.keep",
    "checkpoints.paused",
)
# A run would overwrite these files and folders.
_OUTPUTS = "best", "refit", "test", "tables", "report.html", "summary.json", "trials.parquet"


def run_with_results(folder: Path) -> Run | None:
    """Read the run in a folder, provided that it has a result.

    Args:
        folder: A run folder, which need not exist.

    Returns:
        The run, or None if there is none or no trial has been validated after some training.
    """
    if not journal.exists(folder):
        return None
    run = journal.read_run(folder)
    return run if _has_results(run) else None


def _has_results(run: Run) -> bool:
    return any(trial.epochs for trial in run.trials)


def checked_data(config: DataConfig, run: Run | None = None) -> DataReport:
    """Open and check the data for a search, without decoding a test image.

    Args:
        config: The data keys.
        run: The run that is resumed or followed, if any. Its stored split is used if it has the
            same data keys, apart from the data's location.

    Returns:
        The data set, with its fingerprint and the check's warnings.

    Raises:
        InputError: The data cannot be read, or the check finds an error.
    """
    try:
        if run and replace(run.space.data, root=config.root) == config:
            dataset = reopen_dataset(config, run.fingerprint, run.rows)
        else:
            dataset = open_dataset(config)
        report = check_dataset(dataset, open_test=False)
    except FieldError as error:
        raise InputError(f"data.{error.key}: {error}") from None
    report.raise_errors()
    return report


def new_run(folder: Path, space: Space, data: DataReport) -> Run:
    """Describe a run that has no trials yet, without writing anything.

    Args:
        folder: Where the run is to be.
        space: Its space. If `validation.folds` is auto and the data is too small for
            cross-validation on pair folds, the run gets no folds and a warning.
        data: Its data, from `checked_data`.

    Returns:
        The run, with a new id, its rungs and its split.

    Raises:
        InputError: The folder's path is not UTF-8, or the data is too small for the folds that the
            space asks for.
    """
    path = str(folder.absolute())
    if escape_surrogates(path) != path:
        raise InputError(
            f"{escape_surrogates(path)}: this name is not UTF-8, which Ray and MLflow need. "
            "Rename the folder, or pass another --out."
        )
    dataset = data.dataset
    rungs = plan_rungs(space, len(dataset.train))
    warnings = tuple(data.warnings)
    if space.validation.folds and not supports_pair_folds(dataset):
        cause = "training has no pair and no images to spare for a fold"
        if space.validation.folds != "auto":
            raise InputError(f"validation.folds: in {dataset.name}, {cause}. Give 0, or add pairs.")
        space = space.model_copy(update={"validation": ValidationSection(folds=0)})
        warnings += (f"The model's bias rests on validation's few pairs, as {cause}.",)
    return Run(
        folder=folder,
        id=uuid.uuid4().hex,
        space=space,
        dataset_name=dataset.name,
        fingerprint=data.fingerprint,
        rungs=rungs,
        data_warnings=warnings,
        chance=_chance_hm(dataset),
        rows=encode_split(dataset),
        left_out=dict(dataset.left_out),
        images=(len(dataset.train), len(dataset.val)),
    )


def _chance_hm(dataset: Dataset) -> float:
    """Return the validation HM of random guesses, with the best share of them on seen pairs."""
    by_column = []
    for labels in dataset.vocabulary.labels_by_column(dataset.val.labels):
        if labels.has_seen_and_unseen:
            seen_pairs = labels.column.vocabulary.seen.sum()
            unseen_pairs = len(set(labels.pairs[labels.unseen, 0]))
            by_column.append(2 / (seen_pairs**0.5 + unseen_pairs**0.5) ** 2)
    return statistics.fmean(by_column)


def resumable_run(wanted: Run) -> Run | None:
    """Return the stored run that a launch would resume, and refuse one of a different search.

    Args:
        wanted: The run that the command asks for, from `new_run`. Its folder is only read.

    Returns:
        The run in that folder, or None if the launch is to start afresh. That is so if there is no
        run, or one with no result that differs from `wanted` or has a failed trial.

    Raises:
        InputError: The folder holds results of a different search, or is not a run but has files
            that a run would overwrite.
    """
    if not journal.exists(wanted.folder):
        for name in _OUTPUTS:
            if (wanted.folder / name).exists():
                raise InputError(
                    f"{wanted.folder}: is not a run, but has a {name} that a run would replace. "
                    "Pass another --out."
                )
        return None
    stored = journal.read_run(wanted.folder)
    changes = _differences(stored, wanted)
    if not _has_results(stored):
        # No result is at stake, so a run that failed or was set up wrongly may start over.
        has_failed = any(trial.state == "failed" for trial in stored.trials)
        return None if changes or has_failed else stored
    if changes:
        lines = "".join(f"  {change}\n" for change in changes)
        advice = "Undo that to resume it, or pass another --out."
        if stored.kind == "search":
            advice += f" Add --warm-start {_quoted_folder(wanted)} to start from its best."
        raise InputError(f"{wanted.folder} holds a different {stored.kind}:\n{lines}{advice}")
    return stored


@contextmanager
def open_for_launch(
    wanted: Run, prefill: Callable[[Run], None] | None = None
) -> Iterator[journal.Journal]:
    """Lock a run folder, and open its journal to resume it or create a new one.

    A resumed run keeps its trials, and takes the budget, the other changeable keys and the `--try`
    configurations of `wanted`.

    Args:
        wanted: The run that the command asks for, from `new_run`.
        prefill: A function that gives a new run its first trials before its journal is created. It
            is not called for a run that is resumed.

    Yields:
        The journal. It is closed, and the lock released, when the block ends.

    Raises:
        InputError: The folder cannot be created, is in use, or holds a different search.
    """
    try:
        wanted.folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{wanted.folder}: {error.strerror}. Pass another --out.") from None
    with journal.locked(wanted.folder):
        if resumable_run(wanted):
            run_journal = journal.Journal(wanted.folder)
        else:
            if prefill:
                prefill(wanted)
            run_journal = journal.Journal.create(wanted)
        with closing(run_journal):
            run = run_journal.run
            # The stored parameters stay, as the run's trials are known by them.
            run.space = wanted.space.model_copy(update={"parameters": run.space.parameters})
            run.digests = wanted.digests | run.digests
            run.backbone_sizes = wanted.backbone_sizes | run.backbone_sizes
            run.images = wanted.images
            _update_requests(run_journal, wanted.requested)
            run.data_warnings = tuple(dict.fromkeys(run.data_warnings + wanted.data_warnings))
            run_journal.save_run()
            yield run_journal


def _update_requests(run_journal: journal.Journal, requested: list[Params]) -> None:
    """Add this launch's `--try` configurations, and withdraw unfinished ones that it leaves out."""
    run = run_journal.run
    # The requests that the choice of the winner has taken into account always stay.
    settled_count = run.decision.requests if run.decision else 0
    for params in run.requested[settled_count:]:
        trial = run.trial_of(params)
        if params in requested or (trial and trial.finished):
            continue
        run.requested.remove(params)
        if trial and trial.role == Role.REQUESTED:
            trial.state = "pruned"
            trial.ended = time.time()
            run_journal.save_trial(trial)
    run.requested += [params for params in requested if params not in run.requested]


def check_store(run: Run) -> None:
    """Refuse an external checkpoint store in which a launch would destroy work.

    Args:
        run: The run. Nothing is checked unless its space sets `checkpoints.storage`.

    Raises:
        InputError: Another copy of the run's folder has been launched on the same store.
        SearchError: The run should have files in the store, and none is there.
    """
    if not run.space.checkpoints.storage:
        return
    with open_store(run).translate_os_errors() as store:
        names = store.names()
    stored_marks = {name for name in names if name.startswith(LAUNCH_MARKER_PREFIX)}
    foreign_marks = stored_marks - {launch_marker_name(launch) for launch in run.launches}
    if foreign_marks:
        raise InputError(
            f"{run.folder}: another copy of this run has gone on in {store.location}, and resuming "
            "this one would delete its files. Go on with that copy, or pass a new --out and "
            f"--warm-start {_quoted_folder(run)}. If it is gone, delete "
            f"{', '.join(sorted(foreign_marks))} there."
        )
    # A store that is not mounted looks empty, and must not be taken for lost work.
    if any(trial.files for trial in run.trials) and not trial_file_names(names):
        raise SearchError(
            f"checkpoints.storage: {store.location} holds none of this run's files. Mount or "
            "restore it. If they are gone, pass a new --out and "
            f"--warm-start {_quoted_folder(run)}."
        )


def warn_if_test_images_changed(run: Run, dataset: Dataset, notify: Callable[[str], None]) -> None:
    """Warn if the test images have changed since the run's last test.

    The data's fingerprint cannot show that. It leaves them out, so that no search opens one before
    its test.

    Args:
        run: The run. If it has not been tested, no image is opened.
        dataset: Its data as it is now.
        notify: A function that shows the warning.
    """
    tested_digest = run.tests[-1].details.get("images") if run.tests else None
    if tested_digest and tested_digest != images_digest(dataset.test):
        notify(
            "Warning: the test images have changed since the test, whose figures are of the "
            f"earlier ones. Restore them, or test on these: protoprop test {_quoted_folder(run)}"
        )


def _quoted_folder(run: Run) -> str:
    return shlex.quote(str(run.folder))


def requeue_trials(run_journal: journal.Journal, trials: Iterable[Trial]) -> None:
    """Make ended trials pending again in the journal, so that the next launch trains them.

    A trial whose best weights or scores were kept retains its validations, and any other starts
    over. The choice of the winner is reopened where such a trial may still change it.

    Args:
        run_journal: The run's journal.
        trials: The trials to queue, such as those that failed.
    """
    run = run_journal.run
    for trial in trials:
        if run.space.budget is None and trial.is_search_trial:
            # With no budget, it can still be promoted and enter the final selection.
            run.decision = None
            run_journal.save_run()
        elif run.decision and trial.is_search_trial and trial.params in run.requested:
            # Its request counts as open again, so that it is compared with the winner.
            settled_count = min(run.requested.index(trial.params), run.decision.requests)
            run.decision = replace(run.decision, requests=settled_count)
            run_journal.save_run()
        if trial.model or trial.scores:
            trial.state = "pending"
            trial.error = None
            trial.ended = None
            run_journal.save_trial(trial)
        else:
            run_journal.restart_trial(trial)


def retrain_lost_models(run_journal: journal.Journal, notify: Callable[[str], None]) -> bool:
    """Queue the seeds of the winning and the default configuration whose weights are lost.

    They are only restarted in the journal here. The next launch trains them.

    Args:
        run_journal: The run's journal.
        notify: A function that shows a message for each such trial.

    Returns:
        Whether any trial was queued.
    """
    run = run_journal.run
    store = open_store(run)
    needed: dict[int, Trial] = {}  # The winner may be the default configuration.
    for configuration in (winner(run), default_configuration(run)):
        if configuration:
            needed |= {trial.number: trial for trial in configuration.seeds if trial.finished}
    lost = [
        trial for trial in needed.values() if not (trial.model and store.is_intact(trial.model))
    ]
    for trial in lost:
        notify(f"The weights of trial {trial.number} are lost, so it is trained again.")
        run_journal.restart_trial(trial)
    return bool(lost)


def _differences(old: Run, new: Run) -> list[str]:
    """Return a line for each change that would make `new` a different search from `old`."""
    before = _defining_values(old)
    after = _defining_values(new)
    # A file counts only if both runs have its digest. A run of format 3 has none for modules.
    for old_digests, new_digests in (
        (old.digests, new.digests),
        (_module_digests(old), _module_digests(new)),
    ):
        for name in changed_files(old_digests, new_digests):
            before[name] = old_digests[name]
            after[name] = new_digests[name]
    return [
        f"{key}: was {before.get(key, 'not set')}, is now {after.get(key, 'not set')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _module_digests(run: Run) -> dict[str, str]:
    modules = (module for plugin in run.space.plugins for module in plugin.modules)
    return {f"the code of {path}": checksum(source) for path, source in modules}


def _defining_values(run: Run) -> dict[str, str]:
    """Return, as text, everything that must stay the same for a run to be resumed."""
    values: dict[str, Any] = {"kind": run.kind, "the data's fingerprint": run.fingerprint}
    values |= {f"the code of {plugin.name}": plugin.digest for plugin in run.space.plugins}
    space = run.space.to_dict()
    del space["plugins"]
    unlisted = {name: {"value": value} for name, value in run.space.setting_defaults.items()}
    space["parameters"] = unlisted | space["parameters"]
    for key, value in space.items():
        if isinstance(value, dict):
            values |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            values[key] = value
    return {
        key: json.dumps(value, sort_keys=True).replace('"', "")
        for key, value in values.items()
        if key not in _CHANGEABLE_KEYS and key.partition(".")[0] not in _CHANGEABLE_KEYS
    }
