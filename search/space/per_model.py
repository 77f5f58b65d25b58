"""The `models` key of a space file, which holds a partial space for each model."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from protoprop.methods.plugins.loading import ENTRY_POINTS
from protoprop.settings import METHODS, Settings
from protoprop.support.errors import InputError, did_you_mean
from search.space.document import Document
from search.space.overrides import Override

_MODEL_KEYS = "parameters", "model"


def choose_model_section(
    document: Document, changes: Sequence[Override]
) -> tuple[str, dict[str, Any], list[Override]]:
    """Remove `models` from a document, and pick the section of the model that is searched.

    A section that sets `model` itself is a variant under a name of the user's choice. That name
    only picks the section, so the override that gave it is not applied.

    Args:
        document: The space's keys, which are changed in place.
        changes: The overrides, as a file would have them.

    Returns:
        The name of the model or variant, its section (empty if it has none), and the overrides
        that remain to be applied after that section has been merged.

    Raises:
        InputError: `models` is malformed, or the space has it and searches several models.
    """
    sections = _pop_sections(document)
    overridden_entries = [change.value for change in changes if change.keys == _MODEL_KEYS]
    entry = overridden_entries[-1] if overridden_entries else model_entry(document.values)
    models = listed_models(entry)
    if sections and len(models) > 1:
        raise InputError(
            f"{document.location(['models'])}: models needs one model a search, and this one has "
            "several. Choose one with --set model=NAME, or use `protoprop compare`."
        )
    name = str(models[0] if models and models[0] else Settings.model)
    section = sections.get(name, {})
    is_variant = model_entry(section) is not None
    if is_variant:
        return name, section, [change for change in changes if change.keys != _MODEL_KEYS]
    return name, section, list(changes)


def model_entry(values: dict[str, Any]) -> Any:
    """Return the entry of the parameter `model`, before it has been validated.

    Args:
        values: The content of a whole or partial space.

    Returns:
        The entry, such as `{"value": "crm"}`, or None if there is none.
    """
    parameters = values.get("parameters")
    return parameters.get("model") if isinstance(parameters, dict) else None


def listed_models(entry: Any) -> list[Any]:
    """Return the models that an entry of the parameter `model` names.

    Args:
        entry: The entry, before it has been validated.

    Returns:
        Its `values`, or a list of its one `value` (None if it has neither). The list is empty for
        a missing or malformed entry, which validation refuses later.
    """
    if not isinstance(entry, dict):
        return []
    models = entry.get("values", [entry.get("value")])
    return models if isinstance(models, list) else []


def _pop_sections(document: Document) -> dict[str, dict[str, Any]]:
    """Remove `models` from the document, and return its sections, which may be empty."""
    sections = document.values.pop("models", None) or {}
    if not isinstance(sections, dict):
        raise InputError(
            f"{document.location(['models'])}: models needs a mapping from each model to a partial "
            "space. Write models: {cge: {parameters: ...}}."
        )
    if not sections:
        return {}
    model_names = [*METHODS, *metadata.entry_points(group=ENTRY_POINTS).names]
    for name, section in sections.items():
        location = document.location(["models", name])
        if not isinstance(section or {}, dict):
            raise InputError(f"{location}: {name} needs a mapping, as a space has.")
        if name not in model_names and ".py:" not in name and model_entry(section or {}) is None:
            raise InputError(
                f"{location}: there is no model {name!r}. {did_you_mean(name, model_names)} A name "
                "of your own needs parameters: {model: {value: MODEL}}."
            )
    return {name: section or {} for name, section in sections.items()}
