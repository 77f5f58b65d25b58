"""Loading a space: from a file and the command line's overrides to a validated `Space`."""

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
from protoprop.support.wording import raise_if_any
from search.space.document import Document, Keys, from_mapping, read_document
from search.space.overrides import Override, as_overrides
from search.space.per_model import choose_model_section, listed_models, model_entry
from search.space.portfolio import portfolio_problems
from search.space.recipe import (
    WITHOUT_GPU,
    flag_choosing_network,
    lacks_gpu,
    pop_automatic_values,
    resolve_automatic_values,
)
from search.space.schema import Space
from search.space.validation import remove_key, validate
from search.space.wandb import translate_sweep_file

_PACKAGE = Path(__file__).resolve().parents[1]
# The shipped spaces are inside the package once it is installed, and beside it in a checkout.
SHIPPED = _PACKAGE / "spaces" if (_PACKAGE / "spaces").is_dir() else _PACKAGE.parent / "spaces"
# The demo stands in for this folder alone, because a root that a user wrote is meant to exist.
_DEMO_ROOT = "data/ao_clevr"
# These fields of `Space` are filled in while loading, and a file may not set them.
_INTERNAL_FIELDS = "plugins", "defaults", "sampler_file", "recipe", "unavailable"
# This maps the name that Weights & Biases gives a key to ours.
_KEY_ALIASES = {"method": "sampler"}
_FILE_KEYS = [key for key in (*Space.model_fields, *_KEY_ALIASES) if key not in _INTERNAL_FIELDS]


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
    """Read a space, apply the command line's changes to it, and validate it.

    The sections `without_gpu`, `models` and `demo` are merged over the file in that order, where
    they apply, and the overrides come last. If `model` names a method in a Python file, that file
    is run. If a new space leaves a value to `auto`, the labels and a few images may be read.

    Args:
        source: A space file, the name of a shipped space, or a mapping with a file's keys.
        overrides: Changes to it, as `--set` gives them. A string is `KEY=VALUE`.
        data: A path that replaces `data.root`.
        trials: A number that replaces `run_cap`. It drops the file's `budget`.
        budget: A number of trainings or a time that replaces `budget`.
        on_cluster: Whether the search runs on a Ray cluster, which is assumed to have GPUs and
            never gets the demo.
        plugins: Users' methods that are already loaded, and so need no file.
        defaults: The `Space.defaults` of the run to resume, or None for a new run.
        notify: Called with a note on each key that is ignored or translated, or is read otherwise
            than Weights & Biases would. By default the notes go to standard error.

    Returns:
        The space, with absolute paths for its data and its checkpoint folder.

    Raises:
        InputError: The file or an override has mistakes, or the data does not exist.
    """
    if isinstance(source, Mapping):
        path = Path("space")
        document = from_mapping(source)
    else:
        path = _find_space_file(source)
        document = read_document(path)
    if document.values.get("name") is None:
        document.values["name"] = path.stem
    _resolve_key_aliases(document)

    user_overrides = as_overrides(overrides)
    changes = [_in_file_form(override) for override in user_overrides]
    if data is not None:
        changes.append(Override(("data", "root"), data, "--data"))
    if trials is not None:
        changes.append(Override(("run_cap",), trials, "--trials"))
    if budget is not None:
        changes.append(Override(("budget",), budget, "--budget"))
    changed_keys = {change.keys for change in changes}
    if ("run_cap",) in changed_keys and ("budget",) not in changed_keys:
        # A number of trials replaces the file's budget.
        changes.append(Override(("budget",), None, "--trials"))

    run_defaults = dict(defaults or {})
    _apply_without_gpu(document, changes, run_defaults, on_cluster, notify)
    model, model_section, remaining_changes = choose_model_section(document, changes)
    _merge(document, model_section, "models", model)
    _apply_demo(document, changed_keys, on_cluster)
    if ("data", "image_size") in changed_keys and ("parameters", "image_size") not in changed_keys:
        _drop_image_size_parameter(document, notify)
    for change in remaining_changes:
        document.set(change.keys, change.value, change.source)
    _drop_backbones(document, run_defaults.get("unavailable", []))

    for key in document.values.keys() & set(_INTERNAL_FIELDS):
        raise InputError(
            f"{document.location([key])}: unknown key {key!r}. {did_you_mean(key, _FILE_KEYS)}"
        )
    folders = [path.parent, Path()]
    problems = _add_plugins(document, plugins, folders) + _add_sampler_file(document, folders)
    document.values["defaults"] = run_defaults
    settings_type = Settings.with_plugins(document.values["plugins"])
    _refuse_unknown_overrides(user_overrides, settings_type)
    for note in translate_sweep_file(document, settings_type):
        notify(note)

    root = _data_root(document)
    if root is None:
        location = document.location(["data", "root"])
        problems.append(f"{location}: no data is named. Write data: {{root: PATH}} or pass --data.")
        # With a stand-in for the data, the rest of the space can still be checked.
        document.set(("data", "root"), BUILTIN_ROOT, location)
    elif root != BUILTIN_ROOT:
        document.values["data"]["root"] = absolute_path(root)
    automatic = pop_automatic_values(document)
    space = validate(document, problems)

    # A new `parameters` or a model's section may replace any parameter that the portfolio names.
    if ("parameters",) not in changed_keys and not model_section:
        _check_portfolio(document, space, changed_keys)
    storage = space.checkpoints.storage
    if storage and "://" not in storage:
        checkpoints = space.checkpoints.model_copy(update={"storage": absolute_path(storage)})
        space = space.model_copy(update={"checkpoints": checkpoints})
    if not _data_exists(root):
        raise InputError(
            f"{document.location(['data', 'root'])}: there is no data at {space.data.root}. "
            "Put it there (docs/data.md says where each benchmark is published), "
            "or pass --data PATH."
        )

    if space.recipe:
        automatic |= {"batch_size", "precision"}
    if defaults or not automatic:
        return space
    on_cpu = "precision" in automatic and not on_cluster and lacks_gpu(document, changes)
    return resolve_automatic_values(space, automatic, on_cpu)


def absolute_path(path: str) -> str:
    """Make a path absolute without resolving symbolic links, which may differ between nodes.

    Args:
        path: A path, which may start with `~`.

    Returns:
        The normalised absolute path. It need not exist.
    """
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _find_space_file(source: str | Path) -> Path:
    if Path(source).is_file():
        return Path(source)
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    name = str(source).removesuffix(".yaml")
    if name in shipped:
        return shipped[name]
    raise InputError(
        f"--space {source}: no such file. Give a file, or a shipped space: {', '.join(shipped)}."
    )


def _resolve_key_aliases(document: Document) -> None:
    """Rename each key that is written under an alias, such as `method` for `sampler`."""
    for alias, key in _KEY_ALIASES.items():
        if alias in document.values:
            location = document.location([alias])
            if key in document.values:
                raise InputError(
                    f"{location}: {alias} is another name for {key}. Keep one of them."
                )
            document.set((key,), document.values.pop(alias), location)


def _in_file_form(override: Override) -> Override:
    """Return the override as a file would have it: `lr=1` becomes `parameters.lr={value: 1}`."""
    keys = override.keys
    value = copy.deepcopy(override.value)
    if keys[0] not in _FILE_KEYS:
        keys = ("parameters", *keys)
    if keys[0] == "parameters" and len(keys) == 2 and not isinstance(value, dict):
        value = {"values" if isinstance(value, list) else "value": value}
    return Override((_KEY_ALIASES.get(keys[0], keys[0]), *keys[1:]), value, override.source)


def _apply_without_gpu(
    document: Document,
    changes: Sequence[Override],
    defaults: dict[str, Any],
    on_cluster: bool,
    notify: Callable[[str], None],
) -> None:
    """Remove the section `without_gpu`, and merge it over the document if it applies.

    A new run's choice is recorded in `defaults`. A run that has begun keeps its choice on any
    machine, and a cluster is assumed to have GPUs.
    """
    section = document.values.pop(WITHOUT_GPU, None)
    if section is None:
        return
    if not isinstance(section, dict):
        location = document.location([WITHOUT_GPU])
        raise InputError(f"{location}: {WITHOUT_GPU} needs a mapping, as a space has.")
    if not defaults and not on_cluster and lacks_gpu(document, changes):
        flag = flag_choosing_network(changes)
        if flag:
            notify(f"Note: {flag}: chooses the network, so the section {WITHOUT_GPU} is not used.")
        else:
            defaults["recipe"] = WITHOUT_GPU
    if defaults.get("recipe"):
        if "parameters" in section:
            # The file's parameters were chosen for another network, so none of them is kept.
            document.values.pop("parameters", None)
        _merge(document, section, WITHOUT_GPU)


def _apply_demo(document: Document, changed_keys: set[Keys], on_cluster: bool) -> None:
    """Remove the section `demo`, and merge it over the document if no data is named or found."""
    has_demo = "demo" in document.values
    section = document.values.pop("demo", None) or {}
    if not isinstance(section, dict):
        raise InputError(f"{document.location(['demo'])}: demo needs a mapping, as a space has.")
    if not has_demo or on_cluster or changed_keys & {("data",), ("data", "root")}:
        return
    root = _data_root(document)
    if root in (None, _DEMO_ROOT) and not _data_exists(root):
        _merge(document, section, "demo")
        document.set(("data", "root"), BUILTIN_ROOT, document.location(["demo"]))
        document.values["name"] = f"{document.values['name']}-demo"


def _merge(document: Document, partial_space: dict[str, Any], *origin: str) -> None:
    """Merge a partial space, which the file has at the path `origin`, over the document.

    Sections are merged key by key, so a parameter's entry is replaced whole.
    """
    for key, value in partial_space.items():
        if isinstance(value, dict):
            for inner_key, inner_value in value.items():
                location = document.location([*origin, key, inner_key])
                document.set((key, inner_key), inner_value, location)
        else:
            document.set((_KEY_ALIASES.get(key, key),), value, document.location([*origin, key]))


def _drop_image_size_parameter(document: Document, notify: Callable[[str], None]) -> None:
    """Remove the file's parameter `image_size`, which would overrule `--set data.image_size`."""
    location = document.location(["parameters", "image_size"])
    if remove_key(document.values, ("parameters", "image_size")):
        notify(f"Note: {location}: image_size is not searched, as --set gives data.image_size.")


def _drop_backbones(document: Document, backbones: Sequence[str]) -> None:
    """Remove these backbones from the values of the parameter `backbone`."""
    if not backbones:
        return
    entry = document.values.get("parameters", {}).get("backbone")
    if not isinstance(entry, dict) or "values" not in entry:
        return
    entry["values"] = [name for name in entry["values"] if name not in backbones]
    needs_new_prior = "prior" not in entry or entry["prior"] in backbones
    if needs_new_prior and entry["values"]:
        entry["prior"] = entry["values"][0]


def _add_plugins(document: Document, loaded: Sequence[Plugin], folders: list[Path]) -> list[str]:
    """Load the users' methods that `model` names into the document's `plugins`.

    Returns:
        A message for what is wrong with `model`, if the rest can be checked without it.
    """
    names = [name for name in listed_models(model_entry(document.values)) if isinstance(name, str)]
    loaded_by_name = {plugin.name: plugin for plugin in loaded}
    document.values["plugins"] = ()
    try:
        with document.locating_errors("parameters"):
            document.values["plugins"] = tuple(
                loaded_by_name.get(name) or find_plugin(name, folders)
                for name in dict.fromkeys(names)
                if name not in METHODS
            )
    except InputError as error:
        if any(".py" in name for name in names):
            # Without the method, each of its own settings would be reported as unknown.
            raise
        remove_key(document.values, ("parameters", "model"))
        return [str(error)]
    return []


def _add_sampler_file(document: Document, folders: list[Path]) -> list[str]:
    """Record the path of the Python file that `sampler` names. Return a message if it is absent."""
    file = str(document.values.get("sampler")).rpartition(":")[0]
    if not file.endswith(".py"):
        return []
    paths = [absolute_path(str(folder / Path(file).expanduser())) for folder in folders]
    existing_path = next(filter(os.path.isfile, paths), None)
    document.values["sampler_file"] = existing_path
    if existing_path:
        return []
    return [f"{document.location(['sampler'])}: there is no file {paths[0]}."]


def _refuse_unknown_overrides(overrides: Sequence[Override], settings_type: type[Settings]) -> None:
    valid_keys = [*settings_type.field_names(), *_FILE_KEYS]
    for override in overrides:
        key = override.keys[0]
        if key not in valid_keys:
            advice = did_you_mean(key, valid_keys)
            raise InputError(f"{override.source}: unknown key {key!r}. {advice}")


def _check_portfolio(document: Document, space: Space, changed_keys: set[Keys]) -> None:
    """Raise `InputError` for mistakes in the portfolio, except in parameters that were changed."""
    changed_names = {
        keys[-1] if keys[0] == "data" else keys[1] for keys in changed_keys if len(keys) > 1
    }
    if space.unavailable:
        changed_names.add("backbone")
    location = document.location(["portfolio"])
    raise_if_any(f"{location}: {problem}" for problem in portfolio_problems(space, changed_names))


def _data_root(document: Document) -> str | None:
    section = document.values.get("data")
    root = section.get("root") if isinstance(section, dict) else None
    return None if root in (None, "") else str(root)


def _data_exists(root: str | None) -> bool:
    if root is None:
        return False
    # Unlike pathlib, os.path treats a name that is too long, or an unknown ~user, as absent.
    return root == BUILTIN_ROOT or os.path.exists(absolute_path(root))  # noqa: PTH110
