"""The `models` key of a space file: a partial space for each model."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from protoprop.methods.plugins.loading import ENTRY_POINTS
from protoprop.settings import METHODS, Settings
from protoprop.support.errors import InputError, did_you_mean
from search.space.document import Document
from search.space.overrides import Override

_MODEL = "parameters", "model"


def _take_sections(document: Document) -> dict[str, dict[str, Any]]:
    """Removes `models` from the document. A section may be empty."""
    sections = document.values.pop("models", None) or {}
    if not isinstance(sections, dict):
        raise InputError(
            f"{document.place(['models'])}: models needs a mapping from each model to a partial "
            "space. Write models: {cge: {parameters: ...}}."
        )
    known = [*METHODS, *(metadata.entry_points(group=ENTRY_POINTS).names if sections else ())]
    for name, section in sections.items():
        place = document.place(["models", name])
        if not isinstance(section or {}, dict):
            raise InputError(f"{place}: {name} needs a mapping, as a space has.")
        if name not in known and ".py:" not in name and model_entry(section or {}) is None:
            raise InputError(
                f"{place}: there is no model {name!r}. {did_you_mean(name, known)} A name of "
                "your own needs parameters: {model: {value: MODEL}}."
            )
    return {name: section or {} for name, section in sections.items()}


def choose_section(
    document: Document, changes: Sequence[Override]
) -> tuple[str, dict[str, Any], list[Override]]:
    """The space's model, its section, and the changes that are left to make after merging that.

    A section that names a model is a variant under a name of its own, which only chooses it.
    """
    sections = _take_sections(document)
    asked = [value for keys, value, _ in changes if keys == _MODEL]
    listed = listed_models(asked[-1] if asked else model_entry(document.values))
    if sections and len(listed) > 1:
        raise InputError(
            f"{document.place(['models'])}: models needs one model a search, and this one has "
            "several. Choose one with --set model=NAME, or use `protoprop compare`."
        )
    name = str(next(iter(listed), None) or Settings.model)
    section = sections.get(name, {})
    variant = model_entry(section) is not None
    return name, section, [change for change in changes if not (variant and change[0] == _MODEL)]


def model_entry(space: dict[str, Any]) -> Any:
    parameters = space.get("parameters")
    return parameters.get("model") if isinstance(parameters, dict) else None


def listed_models(entry: Any) -> list[Any]:
    """Nothing for a malformed entry, which the checks refuse."""
    listed = entry.get("values", [entry.get("value")]) if isinstance(entry, dict) else []
    return listed if isinstance(listed, list) else []
