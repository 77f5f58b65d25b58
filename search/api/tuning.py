"""`search.tune`, which is the `search` command as a function."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from search.api.driver_process import search_in_subprocess
from search.api.request import SearchRequest
from search.api.runs import SearchRun
from search.space.document import from_mapping, to_json_text
from search.space.overrides import as_overrides
from search.state.invocation import Invocation

StrPath = str | PathLike[str]


def tune(
    space: StrPath | Mapping[str, Any],
    *,
    data: StrPath | None = None,
    out: StrPath | None = None,
    budget: float | str | None = None,
    trials: int | None = None,
    set: Mapping[str, Any] | Sequence[str] = (),
    address: str | None = None,
    test: bool = False,
    warm_start: StrPath | None = None,
    retry_failed: bool = False,
    tries: Sequence[Mapping[str, Any]] = (),
    progress: bool = True,
) -> SearchRun:
    """Start, resume or extend a search, and return its run when it has ended.

    The command `protoprop search` gives the same trials, and each can resume the other's run.

    The search runs in a process of its own. So this works in a notebook, in a thread and in a
    script with no main guard, installs no signal handler, and leaves your own Ray session alone.
    For the same reason, a method of your own must be in a file. An interrupt or the caller's death
    stops the search cleanly, and the same call resumes it.

    Args:
        space: A space file, the name of a shipped space, or a dict with a file's keys. A dict may
            hold paths and NumPy values, and its search is named "space" unless it has a `name`.
        data: A table, a folder or an archive of labelled images, in place of the space's
            `data.root`.
        out: The run's folder, `runs/<name>` by default. If it holds this search, that is resumed.
        budget: All that the search may spend, as a number of full trainings of the default
            configuration or as a wall time such as "6h". By default it is the space's. A higher
            one extends a finished search.
        trials: The maximum number of search trials, in place of the space's budget.
        set: Changes to the space, as a dict such as
            `{"epochs": 2, "lr": [1e-4, 1e-3], "data.image_size": 64}` or as `KEY=VALUE` strings.
            A setting is fixed by one value, and searched over a list.
        address: A Ray cluster to run on, as "auto" or "HOST:PORT", or "local" for this machine.
            By default a cluster is used only if `RAY_ADDRESS` is set or this is a Ray job.
        test: Whether to end with the final test, unless this very model has had it. The run
            records that use of the test set.
        warm_start: An earlier run's folder, whose results a new search adopts where they are
            comparable. Where they are not, its best configurations are trained first.
        retry_failed: Whether to train failed trials again.
        tries: Further configurations to train to the end, each as its changes to the default
            configuration, such as `[{"lr": 1e-3}]`. They may lie outside the space's ranges.
        progress: Whether to print the plan, the progress and the results. In a notebook, one
            leaderboard is redrawn in place.

    Returns:
        The run. It needs no `trust_code`, because any code in it is what your own space named.

    Raises:
        protoprop.InputError: The space, the data, a method or an argument is wrong, or `out` holds
            a different search.
        search.SearchError: The search cannot go on, as when the disk is full.

    Example:
        >>> import search
        >>> run = search.tune("custom", data="labels.csv", out="runs/mine", budget=20)
        >>> run.trials.nlargest(5, "val_hm")
        >>> run.model().predict(["photo.jpg"])
    """
    request_fields = {
        "data": data,
        "out": out,
        "budget": budget,
        "trials": trials,
        "address": address,
        "warm_start": warm_start,
        "test": test,
        "retry_failed": retry_failed,
        "tries": json.loads(to_json_text(tries)),
    }
    request = as_request("tune", space, set, request_fields)
    # Any code in the run is what the caller's own space has just named.
    return SearchRun(search_in_subprocess(request, progress), trust_code=True)


def as_request(
    function: str,
    space: StrPath | Mapping[str, Any],
    changes: Mapping[str, Any] | Sequence[str],
    request_fields: dict[str, Any],
    **other_arguments: object,
) -> SearchRequest:
    """Turn the arguments of a Python call into a request.

    Args:
        function: The name of the function that was called, such as "tune".
        space: Its argument `space`.
        changes: Its argument `set`.
        request_fields: Those of its arguments that are fields of `SearchRequest`.
        **other_arguments: Its remaining arguments, which are only recorded.

    Returns:
        The request, whose `invocation` is the call or, where there is one, the equivalent command.
    """
    overrides = as_overrides(changes)
    source = from_mapping(space).values if isinstance(space, Mapping) else fspath(space)
    fields: dict[str, Any] = {
        name: fspath(value) if isinstance(value, PathLike) else value
        for name, value in request_fields.items()
    }

    assignments = [override.source.removeprefix("--set ") for override in overrides]
    arguments = {"space": source, **other_arguments, **fields, "set": assignments}
    arguments = {name: value for name, value in arguments.items() if value}
    if function == "tune" and isinstance(source, str) and "tries" not in arguments:
        # It is recorded as a command, because `status` can offer that in any directory.
        flags = {name.replace("_", "-"): value for name, value in arguments.items()}
        invocation = Invocation.from_arguments("search", flags)
    else:
        invocation = Invocation.from_arguments(function, arguments, is_python=True)

    for name in "out", "warm_start":
        if fields.get(name) is not None:
            fields[name] = Path(fields[name]).expanduser()
    return SearchRequest(invocation, source, overrides=overrides, **fields)
