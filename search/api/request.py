"""Running one search, from the request to the last line of output, for `search` and `tune`."""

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
    check_distinct_labels,
    check_methods,
    check_new_space,
    check_plugins,
    check_sampler,
    unavailable_backbones,
)
from search.workflows.warm_start import read_warm_start_source


@dataclass(frozen=True)
class SearchRequest:
    """What a search was asked to do, by a command or a Python call.

    Args:
        invocation: The command or call that the run records, and offers as the way to resume it.
        space: A space file, the name of a shipped space, or a mapping with a file's keys. It may
            also be a finished `Space`, which `data`, `trials`, `overrides` and `budget` leave as
            it is.
        data: A path that replaces the space's `data.root`.
        out: The run's folder, or None for `runs/<name>`.
        trials: A number that replaces the space's `run_cap`, and drops its budget.
        overrides: Further changes to the space.
        address: A Ray cluster, "local" for this machine, or None to let the environment decide.
        test: Whether to end with the final test.
        warm_start: An earlier run whose results a new search starts from.
        retry_failed: Whether to train failed trials again.
        dry_run: Whether only to check the space and the data, and print the plan and an estimate.
        budget: A number of full trainings or a time that replaces the space's budget.
        like: A run that this one is compared with, whose split and defaults a new search takes.
        started: When the request was made, in Unix seconds. A budget in wall time counts from
            then. None means when the search starts.
        tries: Further configurations to train, each as its changes to the default configuration.
        experiment: The MLflow experiment of a new run, if not the one named after the space.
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
    """Check a search's space and data, print its plan, run it to the end, and print its results.

    A search that its folder already holds is resumed or extended. This needs the main thread, and
    a process with no Ray session; `search_in_subprocess` provides both.

    Args:
        request: The search.
        terminal: The class that displays its progress.

    Returns:
        The run's folder, which a dry run does not create.

    Raises:
        InputError: The space, the data or a method is wrong, or the folder holds another search.
        SearchError: The search cannot go on.
    """
    started = request.started or time.time()
    space = load_request_space(request)
    folder = request.out or cluster.default_runs_folder() / space.name
    # The search takes its split and defaults from its own earlier launches, or else from `like`.
    earlier_run = resume.run_with_results(folder) or resume.run_with_results(request.like or folder)
    if earlier_run and earlier_run.space.defaults != space.defaults:
        space = load_request_space(request, like=earlier_run, quiet=True)
    # The result is not needed yet, but a mistake in `--try` is refused before the data is read.
    _requested_configurations(space, request.tries)
    warm_start_run = None
    if not earlier_run:
        check_new_space(space)
        if request.warm_start:
            warm_start_run = resume.run_with_results(request.warm_start)
        if warm_start_run:
            space = _with_split_defaults_of(warm_start_run, request, space)

    checked = resume.checked_data(space.data, earlier_run or warm_start_run)
    check_methods(space, checked.dataset.vocabulary)
    if not earlier_run:
        check_distinct_labels(variants_naming_files(space), checked.dataset.vocabulary)
    check_plugins(space, checked.dataset.vocabulary)
    check_sampler(space)
    wanted = resume.new_run(folder, space, checked)
    stored = resume.resumable_run(wanted)
    if request.warm_start and not stored:
        read_warm_start_source(
            request.warm_start
        )  # This refuses a folder that cannot be started from.

    if not (request.dry_run or earlier_run or isinstance(request.space, Space)):
        download_started = time.time()
        unavailable = unavailable_backbones(space, say)
        if unavailable:
            space = _reload_with_defaults(request, space.defaults | {"unavailable": unavailable})
            wanted = resume.new_run(folder, space, checked)
            stored = resume.resumable_run(wanted)
        # Weights are downloaded only once, so that time is not charged to the budget.
        started += time.time() - download_started
    wanted.backbone_sizes = backbone_sizes(space, downloaded=not request.dry_run)
    wanted.requested = _requested_configurations(space, request.tries)
    wanted.experiment = request.experiment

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
        run, mlflow_page = search(wanted, checked.dataset, options, display)
    print_standings(run, active=False)
    plan.print_ending(run, mlflow_page)
    return folder


def load_request_space(
    request: SearchRequest, like: Run | None = None, quiet: bool = False, **options: Any
) -> Space:
    """Load the space that a request names, with the request's changes.

    Args:
        request: The request. If it holds a finished `Space`, that is returned as it is.
        like: A run whose stored defaults the space takes, in place of this release's.
        quiet: Whether to leave out the notes on ignored and translated keys, because another load
            prints them.
        **options: Further keyword arguments for `load_space`.

    Returns:
        The validated space.

    Raises:
        InputError: The space or a change has mistakes, or the data does not exist.
    """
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


def _requested_configurations(space: Space, tries: Sequence[Params]) -> list[Params]:
    """Return the default configuration with each `--try`'s changes, without repeats."""
    configurations: list[Params] = []
    for changes in tries:
        flag = f"--try {assignments(changes, ' ')!r}"
        params = with_changes(space, space.default_params(), changes, flag)
        if params not in configurations:
            configurations.append(params)
    return configurations


def _with_split_defaults_of(source: Run, request: SearchRequest, space: Space) -> Space:
    """Return the space with the defaults by which the warm start's source split its data.

    Under another split, images that chose the earlier leaders would be test images.
    """
    source_defaults = source.space.defaults["data"]
    split_defaults = {key: source_defaults[key] for key in ("unseen_pairs", "split_method")}
    data_defaults = space.defaults["data"] | split_defaults
    return _reload_with_defaults(request, space.defaults | {"data": data_defaults})


def _reload_with_defaults(request: SearchRequest, defaults: dict[str, Any]) -> Space:
    return load_request_space(request, quiet=True, defaults=defaults)
