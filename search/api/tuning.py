"""`search.tune`: the `search` command as a function."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from search.api.driver_process import search_in_subprocess
from search.api.request import SearchRequest
from search.api.runs import SearchRun
from search.space.document import as_text, from_mapping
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
    """Starts, resumes or extends a search, and returns when it has ended.

    space: a space file, a shipped space's name, or a dict with a file's keys.
    budget: all that it may spend, in full trainings or as a time such as "6h".
    set: changes to it, as {"epochs": 2, "data.image_size": 64} or as "KEY=VALUE" texts.
    tries: configurations to train to the end, each as its changes to the default: [{"lr": 1e-3}].
    progress: false prints nothing. The other arguments are the command's flags.

    Raises `protoprop.InputError` for bad input, and `search.SearchError` if the search cannot go
    on. An interrupt stops the search cleanly; the same call goes on with it.
    """
    flags: dict[str, Any] = {"data": data, "out": out, "budget": budget, "trials": trials}
    flags |= {"address": address, "warm_start": warm_start, "test": test}
    flags |= {"retry_failed": retry_failed, "tries": json.loads(as_text(tries))}
    request = as_request("tune", space, set, flags)
    # Any code in the run is what the caller's own space has just named.
    return SearchRun(search_in_subprocess(request, progress), trust_code=True)


def as_request(
    function: str,
    space: StrPath | Mapping[str, Any],
    changes: Mapping[str, Any] | Sequence[str],
    flags: dict[str, Any],
    **others: object,
) -> SearchRequest:
    """Turn the arguments of a Python call into a request.

    Args:
        function: The name of the call, such as "tune".
        space: Its `space`.
        changes: Its `set`.
        flags: Those of its arguments that are fields of the request.
        **others: Its remaining arguments, which are only recorded.

    Returns:
        The request, with the call as the way to resume it.
    """
    overrides = as_overrides(changes)
    source = from_mapping(space).values if isinstance(space, Mapping) else fspath(space)
    flags = {name: fspath(v) if isinstance(v, PathLike) else v for name, v in flags.items()}
    texts = [override.source.removeprefix("--set ") for override in overrides]
    arguments = {"space": source, **others, **flags, "set": texts}
    given = {name: value for name, value in arguments.items() if value}
    if function == "tune" and isinstance(source, str) and "tries" not in given:
        # As a command, `status` can offer it in any directory.
        as_flags = {name.replace("_", "-"): value for name, value in given.items()}
        invocation = Invocation.of("search", as_flags)
    else:
        invocation = Invocation.of(function, given, is_python=True)
    for name in "out", "warm_start":
        if flags.get(name) is not None:
            flags[name] = Path(flags[name]).expanduser()
    return SearchRequest(invocation, source, overrides=overrides, **flags)
