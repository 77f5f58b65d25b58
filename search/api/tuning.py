"""`search.tune`: the `search` command as a function."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from search.api.driver_process import run_apart
from search.api.request import Request
from search.api.runs import SearchRun
from search.space.document import as_text, from_mapping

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
    request = replace(as_request("tune", space, set, flags), retry_failed=retry_failed)
    request = replace(request, tries=[_as_try(changes) for changes in tries])
    # Any code in the run is what the caller's own space has just named.
    return SearchRun(run_apart(request, progress), trust_code=True)


def _as_try(changes: Mapping[str, Any]) -> str:
    return shlex.join(f"{name}={as_text(value)}" for name, value in changes.items())


def as_request(
    function: str,
    space: StrPath | Mapping[str, Any],
    changes: Mapping[str, Any] | Sequence[str],
    flags: dict[str, Any],
    **shown: object,
) -> Request:
    """A call's arguments. flags: the request's fields. shown: others, for the recorded command."""
    if isinstance(changes, Mapping):
        changes = [f"{key}={as_text(value)}" for key, value in changes.items()]
    overrides = [changes] if isinstance(changes, str) else list(changes)
    source = from_mapping(space).values if isinstance(space, Mapping) else fspath(space)
    flags = {key: fspath(v) if isinstance(v, PathLike) else v for key, v in flags.items()}
    given = {key: v for key, v in ({"space": source} | shown | flags).items() if v}
    if function == "tune" and isinstance(source, str):  # `status` can offer it in any directory
        words = ["protoprop", "search"]
        for key, value in [*given.items(), *(("set", override) for override in overrides)]:
            words += [f"--{key.replace('_', '-')}", *[str(value)] * (value is not True)]
        command = shlex.join(words)
    else:
        given |= {"set": overrides} if overrides else {}
        command = f"search.{function}({', '.join(f'{k}={v!r}' for k, v in given.items())})"
    flags |= {
        k: Path(flags[k]).expanduser() for k in ("out", "warm_start") if flags.get(k) is not None
    }
    return Request(command, source, overrides=overrides, **flags)
