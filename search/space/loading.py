"""From a space file and the command line's overrides to a checked `Space`."""

import copy
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from protoprop.methods.plugins.loading import find_plugin
from protoprop.settings import BUILTIN_ROOT, METHODS, Settings
from protoprop.settings.plugins import Plugin
from protoprop.support.errors import InputError, did_you_mean
from protoprop.support.wording import raise_all
from search.space.document import Document, from_mapping, read_document
from search.space.overrides import Override, as_overrides
from search.space.per_model import choose_section, listed_models, model_entry
from search.space.portfolio import portfolio_problems
from search.space.recipe import WITHOUT_GPU, fitted, lacks_gpu, own_network, take_automatic
from search.space.schema import Space
from search.space.validation import remove, validate
from search.space.wandb import translate

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
SHIPPED = _PACKAGE / "spaces" if (_PACKAGE / "spaces").is_dir() else _PACKAGE.parent / "spaces"
# The demo stands in for this folder alone. A root that a user wrote is meant to be there.
_DEMO_ROOT = "data/ao_clevr"
_NOT_KEYS = "plugins", "defaults", "sampler_file", "recipe", "unavailable"
# What Weights & Biases calls a key, and what we call it.
_OTHER_NAMES = {"method": "sampler"}
_KEYS = [key for key in (*Space.model_fields, *_OTHER_NAMES) if key not in _NOT_KEYS]


def _print_note(note: str) -> None:
    print(note, file=sys.stderr)


def load_space(
    source: str | Path | Mapping[str, Any],
    overrides: Sequence[Override | str] = (),
    *,
    data: str | None = None,
    trials: int | None = None,
    budget: float | str | None = None,
    on_cluster: bool = False,
    plugins: Sequence[Plugin] = (),
    defaults: Mapping[str, Any] | None = None,
    notify: Callable[[str], None] = _print_note,
) -> Space:
    """Reads a space file, a shipped space's name or a dict, with the command line's changes.

    It runs the file of a method that `model` names. plugins: methods that need no file.
    defaults: those of the run to resume.
    notify: is told what is ignored or translated, or read otherwise than Weights & Biases would.
    """
    path = Path("space") if isinstance(source, Mapping) else _find(source)
    document = from_mapping(source) if isinstance(source, Mapping) else read_document(path)
    if document.values.get("name") is None:
        document.values["name"] = path.stem
    _rename_keys(document)
    given = as_overrides(overrides)
    changes = [_in_the_file(override) for override in given]
    if data is not None:
        changes.append(Override(("data", "root"), data, "--data"))
    if trials is not None:
        changes.append(Override(("run_cap",), trials, "--trials"))
    if budget is not None:
        changes.append(Override(("budget",), budget, "--budget"))
    named = {keys for keys, _, _ in changes}
    if ("run_cap",) in named and ("budget",) not in named:  # a number of trials replaces a budget
        changes.append(Override(("budget",), None, "--trials"))

    resolved = dict(defaults or {})
    _choose_recipe(document, changes, resolved, on_cluster, notify)
    model, section, remaining = choose_section(document, changes)
    _merge(document, section, "models", model)
    has_demo = "demo" in document.values
    demo = document.values.pop("demo", None) or {}
    if not isinstance(demo, dict):
        raise InputError(f"{document.place(['demo'])}: demo needs a mapping, as a space has.")
    named_data = named & {("data",), ("data", "root")}
    unnamed = not named_data and not on_cluster and _root(document) in (None, _DEMO_ROOT)
    if has_demo and unnamed and not _exists(_root(document)):
        _merge(document, demo, "demo")
        document.set(("data", "root"), BUILTIN_ROOT, document.place(["demo"]))
        document.values["name"] = f"{document.values['name']}-demo"
    if ("data", "image_size") in named and ("parameters", "image_size") not in named:
        _fix_image_size(document, notify)
    for keys, value, place in remaining:
        document.set(keys, value, place)

    _leave_out(document, resolved.get("unavailable", []))
    for key in document.values.keys() & set(_NOT_KEYS):
        raise InputError(
            f"{document.place([key])}: unknown key {key!r}. {did_you_mean(key, _KEYS)}"
        )
    folders = [path.parent, Path()]
    problems = _add_plugins(document, plugins, folders) + _add_sampler(document, folders)
    document.values["defaults"] = resolved
    settings = Settings.extended(document.values["plugins"])
    known = [*settings.field_names(), *_KEYS]
    for (key, *_), _, place in given:
        if key not in known:
            raise InputError(f"{place}: unknown key {key!r}. {did_you_mean(key, known)}")

    for note in translate(document, settings):
        notify(note)

    root = _root(document)
    if root is None:
        place = document.place(["data", "root"])
        problems.append(f"{place}: no data is named. Write data: {{root: PATH}} or pass --data.")
        document.set(("data", "root"), BUILTIN_ROOT, place)  # so that the rest can be checked
    elif root != BUILTIN_ROOT:
        document.values["data"]["root"] = absolute(root)
    automatic = take_automatic(document)
    space = validate(document, problems)
    changed = {keys[-1] if keys[0] == "data" else keys[1] for keys in named if keys[1:]}
    changed |= {"backbone"} if space.unavailable else set()
    if ("parameters",) not in named and not section:  # which may replace any parameter
        place = document.place(["portfolio"])
        raise_all(f"{place}: {problem}" for problem in portfolio_problems(space, changed))
    if (storage := space.checkpoints.storage) and "://" not in storage:
        checkpoints = space.checkpoints.model_copy(update={"storage": absolute(storage)})
        space = space.model_copy(update={"checkpoints": checkpoints})
    if not _exists(root):
        raise InputError(
            f"{document.place(['data', 'root'])}: there is no data at {space.data.root}. "
            "Put it there (docs/data.md says where each benchmark is published), "
            "or pass --data PATH."
        )
    automatic |= {"batch_size", "precision"} if space.recipe else set()
    if defaults or not automatic:
        return space
    on_cpu = "precision" in automatic and not on_cluster and lacks_gpu(document, changes)
    return fitted(space, automatic, on_cpu)


def _rename_keys(document: Document) -> None:
    """Give each key that is written under its other name our own."""
    for other, own in _OTHER_NAMES.items():
        if other in document.values:
            place = document.place([other])
            if own in document.values:
                raise InputError(f"{place}: {other} is another name for {own}. Keep one of them.")
            document.set((own,), document.values.pop(other), place)


def _fix_image_size(document: Document, notify: Callable[[str], None]) -> None:
    """Let a flag's `data.image_size` stand, where the file's parameter would overrule it."""
    place = document.place(["parameters", "image_size"])
    if remove(document.values, ("parameters", "image_size")):
        notify(f"Note: {place}: image_size is not searched, as --set gives data.image_size.")


def _leave_out(document: Document, backbones: Sequence[str]) -> None:
    entry = document.values["parameters"].get("backbone") if backbones else None
    if isinstance(entry, dict) and "values" in entry:
        entry["values"] = [name for name in entry["values"] if name not in backbones]
        if entry.get("prior", next(iter(backbones))) in backbones and entry["values"]:
            entry["prior"] = entry["values"][0]


def _choose_recipe(
    document: Document,
    changes: Sequence[Override],
    defaults: dict[str, Any],
    on_cluster: bool,
    notify: Callable[[str], None],
) -> None:
    """A run that has begun keeps its choice, on any machine. A cluster is taken to have GPUs."""
    section = document.values.pop(WITHOUT_GPU, None)
    if section is None:
        return
    if not isinstance(section, dict):
        place = document.place([WITHOUT_GPU])
        raise InputError(f"{place}: {WITHOUT_GPU} needs a mapping, as a space has.")
    if not (defaults or on_cluster) and lacks_gpu(document, changes):
        if flag := own_network(changes):
            notify(f"Note: {flag}: chooses the network, so the section {WITHOUT_GPU} is not used.")
        else:
            defaults["recipe"] = WITHOUT_GPU
    if defaults.get("recipe"):
        if "parameters" in section:  # another network's priors would mean nothing here
            document.values.pop("parameters", None)
        _merge(document, section, WITHOUT_GPU)


def absolute(path: str) -> str:
    """Links stay as they are: a link may lead elsewhere on each node."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _in_the_file(override: Override) -> Override:
    """Return the override as a file would have it: `lr=1` becomes `parameters.lr={value: 1}`."""
    keys, value = override.keys, copy.deepcopy(override.value)
    if keys[0] not in _KEYS:
        keys = ("parameters", *keys)
    if keys[0] == "parameters" and len(keys) == 2 and not isinstance(value, dict):
        value = {"values" if isinstance(value, list) else "value": value}
    return Override((_OTHER_NAMES.get(keys[0], keys[0]), *keys[1:]), value, override.source)


def _add_plugins(document: Document, given: Sequence[Plugin], folders: list[Path]) -> list[str]:
    """Returns what is wrong with `model`, if the rest can be checked without it."""
    names = [name for name in listed_models(model_entry(document.values)) if isinstance(name, str)]
    found = {plugin.name: plugin for plugin in given}
    document.values["plugins"] = ()
    try:
        with document.locating("parameters"):
            document.values["plugins"] = tuple(
                found.get(name) or find_plugin(name, folders)
                for name in dict.fromkeys(names)
                if name not in METHODS
            )
    except InputError as error:
        if any(".py" in name for name in names):  # its own settings would all seem unknown
            raise
        remove(document.values, ("parameters", "model"))
        return [str(error)]
    return []


def _add_sampler(document: Document, folders: list[Path]) -> list[str]:
    file = str(document.values.get("sampler")).rpartition(":")[0]
    if not file.endswith(".py"):
        return []
    paths = [absolute(str(folder / Path(file).expanduser())) for folder in folders]
    document.values["sampler_file"] = found = next(filter(os.path.isfile, paths), None)
    return [] if found else [f"{document.place(['sampler'])}: there is no file {paths[0]}."]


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
    # Unlike pathlib, os.path takes a name that is too long, or an unknown ~user, for absent.
    return root is not None and (root == BUILTIN_ROOT or os.path.exists(absolute(root)))  # noqa: PTH110


def _merge(document: Document, partial: dict[str, Any], *at: str) -> None:
    """Sections merge key by key; so a parameter is replaced whole."""
    for key, value in partial.items():
        if isinstance(value, dict):
            for inner, item in value.items():
                document.set((key, inner), item, document.place([*at, key, inner]))
        else:
            document.set((_OTHER_NAMES.get(key, key),), value, document.place([*at, key]))
