"""Reading a Weights & Biases (W&B) sweep file as a space.

docs/spaces.md lists what becomes of each key. A key with no equivalent is left as it is, so that
validation refuses it.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, get_args

from protoprop.settings import Settings
from protoprop.support.errors import InputError
from search.space.document import Document, Keys

_WANDB_ONLY_KEYS = (
    "program",
    "command",
    "project",
    "entity",
    "description",
    "controller",
    "scheduler",
    "job",
    "launch",
)
_UNUSED_SECTION_KEYS = {
    "metric": ("target", "impute", "impute_while_running"),
    "early_terminate": ("strict",),
}
_SYNONYMS = {
    "lr": ("learning_rate", "learningrate", "learn_rate"),
    "epochs": ("epoch", "num_epochs", "n_epochs", "max_epochs", "num_train_epochs"),
    "batch_size": ("batchsize", "bs", "train_batch_size", "per_device_train_batch_size"),
    "weight_decay": ("wd",),
    "image_size": ("img_size", "imgsz"),
    "warmup": ("warmup_ratio",),
    "schedule": ("scheduler", "lr_scheduler", "lr_schedule", "lr_scheduler_type"),
}
_SETTING_BY_SYNONYM = {
    synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms
}
# In these distributions, `min` and `max` are exponents of e, which have this sign.
_EXPONENT_SIGNS = {"log_uniform": 1, "q_log_uniform": 1, "inv_log_uniform": -1}
_WANDB_DEFAULT_ETA = 3
_MAX_GRID_SIZE = 1_000_000  # This is the limit of `run_cap`.

# A note is the path to the key that it is about, and its text.
Note = tuple[Keys, str]


def translate_sweep_file(document: Document, settings_type: type[Settings]) -> Iterator[str]:
    """Rewrite the keys of a W&B sweep file as those of a space.

    Every space passes through this. It also gives a grid search with no `run_cap` one that covers
    the whole grid.

    Args:
        document: The file's keys, which are changed in place before this returns.
        settings_type: The class that declares the settings.

    Returns:
        A note for the user on each change, and on each key whose meaning differs from W&B's.

    Raises:
        InputError: The space is a grid of more than a million points, and nothing limits it.
    """
    values = document.values
    wandb_only_keys = [key for key in _WANDB_ONLY_KEYS if key in values]
    # Some words mean one thing to W&B and may mean another to someone who has never used it.
    uses_hyperband = _section(values, "early_terminate").get("type") == "hyperband"
    is_wandb_file = bool(wandb_only_keys) or uses_hyperband

    notes: list[Note] = []
    if wandb_only_keys:
        text = f"ignored, as only W&B needs it: {', '.join(wandb_only_keys)}"
        notes.append(((wandb_only_keys[0],), text))
    for key in wandb_only_keys:
        del values[key]
    notes += _drop_unused_keys(values)
    notes += _translate_metric(values)
    notes += _translate_early_stopping(values, is_wandb_file)
    notes += _translate_names(document, settings_type)
    for name, entry in _section(values, "parameters").items():
        if name in settings_type.field_names() and isinstance(entry, dict):
            value_type = settings_type.field_type(name)
            remarks = list(_translate_choices(entry, value_type))
            remarks += _translate_range(entry, value_type, is_wandb_file)
            notes += [(("parameters", name), f"{name} {remark}") for remark in remarks]
    if values.get("sampler") == "grid" and "run_cap" not in values:
        _set_grid_run_cap(document)
    return (f"Note: {document.location(keys)}: {text}." for keys, text in notes)


def _set_grid_run_cap(document: Document) -> None:
    """Set `run_cap` to the grid's size, which `when` and unread settings can only reduce."""
    entries = _section(document.values, "parameters").values()
    grid_size = math.prod(map(_count_grid_points, entries))
    if grid_size > _MAX_GRID_SIZE and document.values.get("budget") is None:
        raise InputError(
            f"{document.location(['sampler'])}: this grid has more than {_MAX_GRID_SIZE:,} points. "
            "List fewer values, or limit it with --trials or --budget."
        )
    document.values["run_cap"] = int(min(grid_size, _MAX_GRID_SIZE))


def _count_grid_points(entry: Any) -> float:
    """Return how many values an entry has, or 1 for a malformed one, which validation refuses."""
    if not isinstance(entry, dict):
        return 1
    if isinstance(entry.get("cases"), list):
        without_cases = {key: value for key, value in entry.items() if key != "cases"}
        return max(map(_count_grid_points, [without_cases, *entry["cases"]]))
    if isinstance(entry.get("values"), list):
        return float(len(entry["values"]) or 1)
    low, high = entry.get("min", ""), entry.get("max", "")
    step = entry.get("q", 1)
    if _are_numbers(low, high, step) and low < high and step > 0:
        return min((high - low) / step + 1e-9, _MAX_GRID_SIZE) // 1 + 1.0
    return 1


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the mapping under a key, or an empty one if the key holds anything else."""
    return values[key] if isinstance(values.get(key), dict) else {}


def _are_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _drop_unused_keys(values: dict[str, Any]) -> Iterator[Note]:
    for section_name, keys in _UNUSED_SECTION_KEYS.items():
        for key in keys:
            if _section(values, section_name).pop(key, None) is not None:
                yield (section_name, key), f"{section_name}.{key} is ignored: it has no effect here"


def _translate_metric(values: dict[str, Any]) -> Iterator[Note]:
    """Rename a metric such as `val/hm` to `val_hm`."""
    metric = _section(values, "metric")
    name = str(metric.get("name"))
    match = re.fullmatch(r"(?:val|valid|validation|eval)[/._ -]((hm|auc)(_exact)?)", name.lower())
    if not match:
        return
    our_name = f"val_{match[1]}"
    if name != our_name:
        metric["name"] = our_name
        yield ("metric", "name"), f"{name} is read as {our_name}"


def _translate_early_stopping(values: dict[str, Any], is_wandb_file: bool) -> Iterator[Note]:
    """Rewrite W&B's `hyperband` as `asha`, whose first rung is at W&B's first bracket."""
    if is_wandb_file and "early_terminate" not in values:
        yield (), "trials are stopped early, unlike W&B's, unless early_terminate is {type: none}"
    stopping = _section(values, "early_terminate")
    if stopping.get("type") != "hyperband":
        return
    stopping["type"] = "asha"
    eta = stopping.setdefault("eta", _WANDB_DEFAULT_ETA)
    min_iter = stopping.pop("min_iter", None)
    max_iter = stopping.pop("max_iter", None)
    brackets = stopping.pop("s", None)
    if min_iter is None and _are_numbers(max_iter, brackets, eta) and eta > 1 and brackets > 0:
        min_iter = round(max_iter * eta**-brackets, 9)
    if min_iter is not None:
        stopping.setdefault("min_epochs", min_iter)
    terms = f"eta {eta} and min_epochs {stopping.get('min_epochs', 'auto')}"
    yield ("early_terminate",), f"hyperband is read as asha with {terms}: an iteration is an epoch"


def _translate_names(document: Document, settings_type: type[Settings]) -> Iterator[Note]:
    """Cut nested and dotted parameter names to their last part, and replace common synonyms."""
    parameters = _section(document.values, "parameters")
    queue = list(parameters)
    for name in queue:  # The queue grows as nested parameters are flattened.
        entry = parameters[name]
        location = document.location(["parameters", name])
        nested_entries = _section(entry, "parameters") if isinstance(entry, dict) else {}
        if nested_entries:
            del parameters[name]
            for key, nested_entry in nested_entries.items():
                nested_location = document.location(["parameters", name, "parameters", key])
                dotted_name = f"{name}.{key}"
                while dotted_name in parameters:
                    # The name is written twice, so this copy gets one that validation refuses.
                    dotted_name += "'"
                document.set(("parameters", dotted_name), nested_entry, nested_location)
                queue.append(dotted_name)
            continue

        last_part = name.rpartition(".")[2].strip("-").replace("-", "_").lower()
        setting_names = settings_type.field_names()
        our_name = last_part if last_part in setting_names else _SETTING_BY_SYNONYM.get(last_part)
        if name in setting_names or our_name is None:
            continue
        if our_name not in parameters:
            document.set(("parameters", our_name), parameters.pop(name), location)
            yield ("parameters", our_name), f"{name} is read as {our_name}"
        elif document.location(["parameters", our_name]).startswith("--set"):
            del parameters[name]


def _translate_choices(entry: dict[str, Any], value_type: Any) -> Iterator[str]:
    """Drop an entry's `probabilities`, and spell its values as the setting does."""
    if entry.pop("probabilities", None) is not None:
        yield "has probabilities, which are ignored: its values are equally likely"
    if entry.get("distribution") == "categorical_w_probabilities":
        entry["distribution"] = "categorical"

    def normalise(value: Any) -> Any:
        """Accept `Adam` for `adam`, and a Boolean written as text, as training scripts do."""
        lower_case = value.lower() if isinstance(value, str) else None
        if value_type is bool and lower_case in ("true", "false"):
            return lower_case == "true"
        return lower_case if lower_case in get_args(value_type) else value

    if "value" in entry:
        entry["value"] = normalise(entry["value"])
    if isinstance(entry.get("values"), list):
        entry["values"] = list(map(normalise, entry["values"]))


def _translate_range(entry: dict[str, Any], value_type: Any, is_wandb_file: bool) -> Iterator[str]:
    """Turn ends that are exponents into values, and remark on what W&B would draw differently."""
    low, high = entry.get("min", ""), entry.get("max", "")
    distribution = str(entry.get("distribution"))
    if not _are_numbers(low, high):
        return
    if distribution == "inv_log_uniform_values":
        # The two names describe the same distribution.
        entry["distribution"] = "log_uniform_values"

    has_whole_ends = type(low) is int and type(high) is int
    # People write values where exponents belong. Ends that look like values are left as they are,
    # so that validation refuses them.
    looks_like_values = low > 0 and (
        low <= 0.1 or high <= 1 or (has_whole_ends and not is_wandb_file)
    )
    if distribution in _EXPONENT_SIGNS and -700 < low < high < 700 and not looks_like_values:
        ends = (math.exp(_EXPONENT_SIGNS[distribution] * end) for end in (low, high))
        low, high = sorted(round(end) if value_type is int else float(f"{end:.4g}") for end in ends)
        our_distribution = f"{distribution.removeprefix('inv_')}_values"
        entry |= {"min": low, "max": high, "distribution": our_distribution}
        yield f"has {distribution}, whose ends are exponents: it is read as {low:g} to {high:g}"

    step: Any = entry.get("q", 1 if distribution.startswith("q_") else None)
    if _are_numbers(step) and step > 0 and abs(math.remainder(low, step)) > 1e-9 * step:
        yield (
            f"takes {low:g}, {low + step:g} and so on, as q counts from min here. W&B takes the "
            f"multiples of {step:g}: for those, make min one"
        )
    is_plain_range = "distribution" not in entry and step is None
    if is_wandb_file and has_whole_ends and value_type is float and is_plain_range:
        yield "takes fractions too, where W&B takes whole numbers: add distribution: int_uniform"
