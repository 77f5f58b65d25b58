"""Opening a run folder for a launch: a new run, or one that is checked against its journal."""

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
    open_dataset,
    reopen_dataset,
    split_rows,
)
from protoprop.data.fingerprints import images_digest
from protoprop.data.splits.folds import has_folds
from protoprop.settings import DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.files import encodable
from protoprop.support.hashing import checksum
from protoprop.training.named_files import changed_files
from search.errors import SearchError
from search.space import Params, Space
from search.space.sections import ValidationSection
from search.state import journal
from search.state.ranking import default_configuration, winner
from search.state.records import Role, Run, Trial
from search.state.store import LAUNCH_MARK, launch_mark, open_store, trial_files
from search.strategy.asha import plan_rungs

# Budgets and logistics: changing them alters no result that the journal holds.
_FREE_KEYS = (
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
_OUTPUTS = "best", "refit", "test", "tables", "report.html", "summary.json", "trials.parquet"


def begun(folder: Path) -> Run | None:
    """The run in that folder, if it has a result."""
    run = journal.read_run(folder) if journal.exists(folder) else None
    return run if run and any(trial.epochs for trial in run.trials) else None


def checked_data(config: DataConfig, run: Run | None = None) -> DataReport:
    """The data, checked without decoding a test image. run: the one to resume, with its split."""
    try:
        same = run and replace(run.space.data, root=config.root) == config
        found = reopen_dataset(config, run.fingerprint, run.rows) if run and same else None
        report = check_dataset(found or open_dataset(config), open_test=False)
    except FieldError as error:
        raise InputError(f"data.{error.key}: {error}") from None
    report.raise_errors()
    return report


def new_run(folder: Path, space: Space, data: DataReport) -> Run:
    if encodable(place := str(folder.absolute())) != place:
        raise InputError(
            f"{encodable(place)}: this name is not UTF-8, which Ray and MLflow need. Rename the "
            "folder, or pass another --out."
        )
    rungs = plan_rungs(space, len(data.dataset.train))
    name, warnings = data.dataset.name, tuple(data.warnings)
    if space.validation.folds and not has_folds(data.dataset):
        cause = "training has no pair and no images to spare for a fold"
        if space.validation.folds != "auto":
            raise InputError(f"validation.folds: in {name}, {cause}. Give 0, or add pairs.")
        space = space.model_copy(update={"validation": ValidationSection(folds=0)})
        warnings += (f"The model's bias rests on validation's few pairs, as {cause}.",)
    run = Run(folder, uuid.uuid4().hex, space, name, data.fingerprint, rungs, warnings)
    run.chance, run.rows = _chance(data.dataset), split_rows(data.dataset)
    run.left_out = dict(data.dataset.left_out)
    run.images = len(data.dataset.train), len(data.dataset.val)
    return run


def _chance(dataset: Dataset) -> float:
    """The harmonic mean of guessing, with the best share of the guesses on seen pairs."""
    return statistics.fmean(
        2
        / (own.column.vocabulary.seen.sum() ** 0.5 + len(set(own.pairs[own.unseen, 0])) ** 0.5) ** 2
        for own in dataset.vocabulary.cells(dataset.val.labels)
        if own.has_seen_and_unseen
    )


def resumable(wanted: Run) -> Run | None:
    """The run in `wanted`'s folder, if it has anything to lose. One that differs is refused."""
    if not journal.exists(wanted.folder):
        if taken := [name for name in _OUTPUTS if (wanted.folder / name).exists()]:
            raise InputError(
                f"{wanted.folder}: is not a run, but has a {taken[0]} that a run would replace. "
                "Pass another --out."
            )
        return None
    stored = journal.read_run(wanted.folder)
    changes = differences(stored, wanted)
    if not any(trial.epochs for trial in stored.trials):
        # No result is at stake, so a run that failed or was set up wrongly may start over.
        failed = any(trial.state == "failed" for trial in stored.trials)
        return None if changes or failed else stored
    if changes:
        warm = f" Add --warm-start {_quoted(wanted)} to start from its best."
        raise InputError(
            f"{wanted.folder} holds a different {stored.kind}:\n"
            + "".join(f"  {change}\n" for change in changes)
            + "Undo that to resume it, or pass another --out."
            + (warm if stored.kind == "search" else "")
        )
    return stored


@contextmanager
def open_run(
    wanted: Run, prefill: Callable[[Run], None] | None = None
) -> Iterator[journal.Journal]:
    """Locks the folder, and resumes or creates the run. prefill: gives a new run trials."""
    try:
        wanted.folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{wanted.folder}: {error.strerror}. Pass another --out.") from None
    with journal.locked(wanted.folder):
        stored = resumable(wanted)
        if prefill and not stored:
            prefill(wanted)
        opened = journal.Journal(wanted.folder) if stored else journal.Journal.create(wanted)
        with closing(opened):
            run = opened.run
            kept = {"parameters": run.space.parameters}  # by which its trials are known
            run.space = wanted.space.model_copy(update=kept)
            run.digests = wanted.digests | run.digests
            run.backbone_sizes = wanted.backbone_sizes | run.backbone_sizes
            run.images = wanted.images
            _update_requests(opened, wanted.requested)
            run.data_warnings = tuple(dict.fromkeys(run.data_warnings + wanted.data_warnings))
            opened.save_run()
            yield opened


def _update_requests(opened: journal.Journal, asked: list[Params]) -> None:
    """Add this launch's `--try` configurations, and withdraw unfinished ones that it leaves out."""
    run = opened.run
    settled = run.decision.requests if run.decision else 0
    for params in run.requested[settled:]:
        trial = run.trial_of(params)
        if params in asked or (trial and trial.finished):
            continue
        run.requested.remove(params)
        if trial and trial.role == Role.REQUESTED:
            trial.state, trial.ended = "pruned", time.time()
            opened.save_trial(trial)
    run.requested += [params for params in asked if params not in run.requested]


def check_store(run: Run) -> None:
    """Refuses an outside store in which a launch would destroy work."""
    if not run.space.checkpoints.storage:
        return
    with open_store(run).checking() as store:
        names = store.names()
    marks = {name for name in names if name.startswith(LAUNCH_MARK)}
    if foreign := marks - set(map(launch_mark, run.launches)):
        raise InputError(
            f"{run.folder}: another copy of this run has gone on in {store.location}, and resuming "
            "this one would delete its files. Go on with that copy, or pass a new --out and "
            f"--warm-start {_quoted(run)}. If it is gone, delete {', '.join(sorted(foreign))} "
            "there."
        )
    # A store that is not mounted looks empty, and must not be taken for lost work.
    if any(trial.files for trial in run.trials) and not trial_files(names):
        raise SearchError(
            f"checkpoints.storage: {store.location} holds none of this run's files. Mount or "
            f"restore it. If they are gone, pass a new --out and --warm-start {_quoted(run)}."
        )


def note_changed_test_images(run: Run, dataset: Dataset, notify: Callable[[str], None]) -> None:
    """The fingerprint leaves them out, so that no search opens one before its test."""
    tested = run.tests[-1].details.get("images") if run.tests else None
    if tested and tested != images_digest(dataset.test):
        notify(
            "Warning: the test images have changed since the test, whose figures are of the "
            f"earlier ones. Restore them, or test on these: protoprop test {_quoted(run)}"
        )


def _quoted(run: Run) -> str:
    return shlex.quote(str(run.folder))


def reopen(opened: journal.Journal, trials: Iterable[Trial]) -> None:
    """Queues ended trials again. One whose best weights were not kept starts over."""
    run = opened.run
    for trial in trials:
        if run.space.budget is None and trial.competes:  # it can still be promoted, and race
            run.decision = None
            opened.save_run()
        elif run.decision and trial.competes and trial.params in run.requested:
            place = min(run.requested.index(trial.params), run.decision.requests)
            run.decision = replace(run.decision, requests=place)  # so that it meets the winner
            opened.save_run()
        if trial.model or trial.scores:
            trial.state, trial.error, trial.ended = "pending", None, None
            opened.save_trial(trial)
        else:
            opened.restart_trial(trial)


def retrain_lost_models(opened: journal.Journal, notify: Callable[[str], None]) -> bool:
    """Queues the seeds of the winner and the priors that lack their weights, if there are any."""
    run, store = opened.run, open_store(opened.run)
    seeds = {
        t.number: t
        for c in (winner(run), default_configuration(run))
        if c
        for t in c.seeds
        if t.finished
    }
    lost = [trial for trial in seeds.values() if not (trial.model and store.is_intact(trial.model))]
    for trial in lost:
        notify(f"The weights of trial {trial.number} are lost, so it is trained again.")
        opened.restart_trial(trial)
    return bool(lost)


def differences(old: Run, new: Run) -> list[str]:
    before, after = _defining(old), _defining(new)
    for name in changed_files(old.digests, new.digests):
        before[name], after[name] = old.digests[name], new.digests[name]
    was, now = _module_digests(old), _module_digests(new)
    for name in changed_files(was, now):  # a run of format 3 recorded none
        before[name], after[name] = was[name], now[name]
    return [
        f"{key}: was {before.get(key, 'not set')}, is now {after.get(key, 'not set')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _module_digests(run: Run) -> dict[str, str]:
    modules = (module for plugin in run.space.plugins for module in plugin.modules)
    return {f"the code of {path}": checksum(source) for path, source in modules}


def _defining(run: Run) -> dict[str, str]:
    flat: dict[str, Any] = {"kind": run.kind, "the data's fingerprint": run.fingerprint}
    space = run.space.to_dict()
    del space["plugins"]
    flat |= {f"the code of {plugin.name}": plugin.digest for plugin in run.space.plugins}
    unlisted = {name: {"value": value} for name, value in run.space.unlisted.items()}
    space["parameters"] = unlisted | space["parameters"]
    for key, value in space.items():
        inner = value.items() if isinstance(value, dict) else [("", value)]
        flat |= {f"{key}.{name}".rstrip("."): item for name, item in inner}
    return {
        key: json.dumps(value, sort_keys=True).replace('"', "")
        for key, value in flat.items()
        if key not in _FREE_KEYS and key.partition(".")[0] not in _FREE_KEYS
    }
