"""One search, from what was asked to its last line of output. The command and `tune` share it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from search import cluster
from search.cluster.requirements import variants_naming_files
from search.report.text import assignments
from search.space import Params, Space, load_space
from search.space.changes import with_changes
from search.space.overrides import Override
from search.state.invocation import Invocation
from search.state.records import Run
from search.terminal import plan
from search.terminal.console import say
from search.terminal.live import Terminal
from search.terminal.standings import print_standings
from search.workflows import resume
from search.workflows.checks import (
    backbone_sizes,
    check_methods,
    check_new,
    check_plugins,
    check_sampler,
    check_texts,
    unavailable_backbones,
)
from search.workflows.warm_start import read_source


@dataclass(frozen=True)
class SearchRequest:
    """invocation: what the run records, and offers as the way to resume it.

    like: a run that it is compared with, whose split and defaults a new search takes.
    started: when it was made, in Unix seconds. A budget in wall time counts from there.
    tries: configurations to add, as changes to the default. experiment: a new run's, in MLflow.
    """

    invocation: Invocation
    space: str | Path | Mapping[str, Any] | Space
    data: str | None = None
    out: Path | None = None
    trials: int | None = None
    overrides: Sequence[Override] = ()
    address: str | None = None
    test: bool = False
    warm_start: Path | None = None
    retry_failed: bool = False
    dry_run: bool = False
    budget: float | str | None = None
    like: Path | None = None
    started: float | None = None
    tries: Sequence[Params] = ()
    experiment: str | None = None


def run_search(request: SearchRequest, terminal: type[Terminal] = Terminal) -> Path:
    """Returns the run's folder. It needs the main thread, and a process with no Ray session."""
    started = request.started or time.time()
    space = load(request)
    folder = request.out or cluster.default_runs_folder() / space.name
    begun = resume.begun(folder) or resume.begun(request.like or folder)
    if begun and begun.space.defaults != space.defaults:
        space = load(request, begun, quiet=True)
    _requested(space, request.tries)  # refuses a mistake before the data is read
    source = None
    if not begun:
        check_new(space)
        if request.warm_start and (source := resume.begun(request.warm_start)):
            space = _split_like(source, request, space)
    checked = resume.checked_data(space.data, begun or source)
    check_methods(space, checked.dataset.vocabulary)
    if not begun:
        check_texts(variants_naming_files(space), checked.dataset.vocabulary)
    check_plugins(space, checked.dataset.vocabulary)
    check_sampler(space)
    wanted = resume.new_run(folder, space, checked)
    stored = resume.resumable(wanted)
    if request.warm_start and not stored:
        read_source(request.warm_start)
    if not (request.dry_run or begun or isinstance(request.space, Space)):
        before = time.time()
        if unavailable := unavailable_backbones(space, say):
            space = _with_defaults(request, space.defaults | {"unavailable": unavailable})
            wanted = resume.new_run(folder, space, checked)
            stored = resume.resumable(wanted)
        started += time.time() - before  # weights are downloaded once, and not on the budget
    wanted.backbone_sizes = backbone_sizes(space, downloaded=not request.dry_run)
    wanted.requested, wanted.experiment = _requested(space, request.tries), request.experiment
    plan.print_plan(wanted, checked.dataset, stored, in_full=request.dry_run)
    if request.dry_run or (space.recipe and not stored):
        plan.print_estimate(wanted, checked.dataset)
    if request.dry_run:
        return folder

    from search.workflows.search import LaunchOptions, search

    options = LaunchOptions(
        request.invocation,
        started,
        request.address,
        request.test,
        request.warm_start,
        request.retry_failed,
    )
    with terminal(folder) as display:
        run, page = search(wanted, checked.dataset, options, display)
    print_standings(run, active=False)
    plan.print_ending(run, page)
    return folder


def _requested(space: Space, tries: Sequence[Params]) -> list[Params]:
    """Return the default configuration with each `--try`'s changes, without repeats."""
    requested: list[Params] = []
    for changes in tries:
        place = f"--try {assignments(changes, ' ')!r}"
        params = with_changes(space, space.default_params(), changes, place)
        if params not in requested:
            requested.append(params)
    return requested


def _split_like(source: Run, request: SearchRequest, space: Space) -> Space:
    """Under another default split, images that chose the old leaders would be test images."""
    theirs = {key: source.space.defaults["data"][key] for key in ("unseen_pairs", "split_method")}
    return _with_defaults(request, space.defaults | {"data": space.defaults["data"] | theirs})


def _with_defaults(request: SearchRequest, defaults: dict[str, Any]) -> Space:
    return load(request, quiet=True, defaults=defaults)


def load(
    request: SearchRequest, like: Run | None = None, quiet: bool = False, **options: Any
) -> Space:
    """like: the run whose defaults it takes. quiet: its notes were given, or will be."""
    if isinstance(request.space, Space):
        return request.space
    if like:
        options["defaults"] = like.space.defaults
    if quiet:
        options["notify"] = lambda _: None
    return load_space(
        request.space,
        request.overrides,
        data=request.data,
        trials=request.trials,
        budget=request.budget,
        on_cluster=cluster.uses_cluster(request.address),
        **options,
    )
