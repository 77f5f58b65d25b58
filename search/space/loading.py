"""From a space file and the command line's overrides to a checked `Space`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from protoprop.config import BUILTIN_ROOT, Settings
from protoprop.errors import FieldError, InputError, did_you_mean
from search.space.document import Document, Keys, read_document, read_value
from search.space.schema import Space

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
SHIPPED = _PACKAGE / "spaces" if (_PACKAGE / "spaces").is_dir() else _PACKAGE.parent / "spaces"


def load_space(
    source: str | Path,
    overrides: Sequence[str] = (),
    *,
    data: str | None = None,
    trials: int | None = None,
    on_cluster: bool = False,
) -> Space:
    """Reads a space file, or a shipped space by name, with `--set`, `--data` and `--trials`."""
    path = _find(source)
    document = read_document(path)
    if document.values.get("name") is None:
        document.values["name"] = path.stem
    changes = [parse_override(override) for override in overrides]
    if data is not None:
        changes.append((("data", "root"), data, "--data"))
    if trials is not None:
        changes.append((("run_cap",), trials, "--trials"))

    has_demo = "demo" in document.values
    demo = document.values.pop("demo", None) or {}
    if not isinstance(demo, dict):
        raise InputError(f"{document.place(['demo'])}: demo needs a mapping, as a space has.")
    named_data = any(keys in (("data",), ("data", "root")) for keys, _, _ in changes)
    if has_demo and not named_data and not on_cluster and not _exists(_root(document)):
        _merge_demo(document, demo)
    for keys, value, place in changes:
        document.set(keys, value, place)

    root = _root(document)
    if root is None:
        place = document.place(["data", "root"])
        raise InputError(f"{place}: no data is named. Write data: {{root: PATH}} or pass --data.")
    if root != BUILTIN_ROOT:
        document.values["data"]["root"] = absolute(root)
    space = _validate(document)
    if (storage := space.checkpoints.storage) and "://" not in storage:
        checkpoints = space.checkpoints.model_copy(update={"storage": absolute(storage)})
        space = space.model_copy(update={"checkpoints": checkpoints})
    if not _exists(root):
        raise InputError(
            f"{document.place(['data', 'root'])}: there is no data at {space.data.root}. "
            "Put it there (docs/data.md says where each benchmark is published), "
            "or pass --data PATH."
        )
    return space


def absolute(path: str) -> str:
    """Links stay as they are: a link may lead elsewhere on each node."""
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def parse_override(override: str) -> tuple[Keys, Any, str]:
    """`--set KEY=VALUE` as the key's path, the value and its place."""
    place = f"--set {override}"
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"{place}: write it as KEY=VALUE, such as epochs=2.")
    keys, value = tuple(key.strip().split(".")), read_value(text, place)
    if keys[0] not in Space.model_fields:
        if keys[0] not in Settings.names():
            advice = did_you_mean(keys[0], [*Settings.names(), *Space.model_fields])
            raise InputError(f"{place}: unknown key {keys[0]!r}. {advice}")
        keys = ("parameters", *keys)
    if keys[0] == "parameters" and len(keys) == 2 and not isinstance(value, dict):
        value = {"values" if isinstance(value, list) else "value": value}
    return keys, value, place


def _find(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    if (name := str(source).removesuffix(".yaml")) in shipped:
        return shipped[name]
    raise InputError(
        f"--space {source}: no such file. Give a file, or a shipped space: {', '.join(shipped)}."
    )


def _root(document: Document) -> str | None:
    section = document.values.get("data")
    root = section.get("root") if isinstance(section, dict) else None
    return None if root in (None, "") else str(root)


def _exists(root: str | None) -> bool:
    return root is not None and (root == BUILTIN_ROOT or Path(root).expanduser().exists())


def _merge_demo(document: Document, demo: dict[str, Any]) -> None:
    """Sections merge key by key; so a parameter is replaced whole."""
    for key, value in demo.items():
        if isinstance(value, dict):
            for inner, item in value.items():
                document.set((key, inner), item, document.place(["demo", key, inner]))
        else:
            document.set((key,), value, document.place(["demo", key]))
    document.set(("data", "root"), BUILTIN_ROOT, document.place(["demo"]))
    document.values["name"] = f"{document.values['name']}-demo"


def _validate(document: Document) -> Space:
    try:
        return Space.model_validate(document.values)
    except ValidationError as failure:
        errors = failure.errors()
    first = errors[0]
    keys = [str(key) for key in first["loc"]]
    cause = first.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        raise InputError(f"{document.place(keys + str(cause.key).split('.'))}: {cause}")
    if cause is not None:
        raise InputError(f"{document.place(keys)}: {cause}")

    # A key that takes a number or "auto" fails once for each, with the type appended to its path.
    keys = keys[:2]
    alike = [error for error in errors if [str(key) for key in error["loc"][:2]] == keys]
    wanted = " or ".join(
        "a mapping" if "dictionary" in error["msg"] else error["msg"].split("should be ")[-1]
        for error in alike
    )
    raise InputError(
        f"{document.place(keys)}: {'.'.join(keys)} cannot be {first['input']!r}. "
        f"It must be {wanted}."
    )
