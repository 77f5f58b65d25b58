"""Reads a Weights & Biases sweep file as a space. docs/spaces.md lists what becomes of each key.

What has no equivalent is left as it is, for the checks to refuse.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, get_args

from protoprop.settings import Settings
from protoprop.support.errors import InputError
from search.space.document import Document, Keys

_AGENT_KEYS = (
    *("program", "command", "project", "entity", "description"),
    *("controller", "scheduler", "job", "launch"),
)
_UNUSED = {"metric": ("target", "impute", "impute_while_running"), "early_terminate": ("strict",)}
_SYNONYMS = {
    "lr": ("learning_rate", "learningrate", "learn_rate"),
    "epochs": ("epoch", "num_epochs", "n_epochs", "max_epochs", "num_train_epochs"),
    "batch_size": ("batchsize", "bs", "train_batch_size", "per_device_train_batch_size"),
    "weight_decay": ("wd",),
    "image_size": ("img_size", "imgsz"),
    "warmup": ("warmup_ratio",),
    "schedule": ("scheduler", "lr_scheduler", "lr_schedule", "lr_scheduler_type"),
}
_OURS = {word: name for name, words in _SYNONYMS.items() for word in words}
# A distribution whose ends are exponents -> their sign.
_EXPONENTS = {"log_uniform": 1, "q_log_uniform": 1, "inv_log_uniform": -1}
_ETA = 3  # W&B's default
_LARGEST_GRID = 1_000_000  # the limit of run_cap

Note = tuple[Keys, str]


def translate(document: Document, known: type[Settings]) -> Iterator[str]:
    """Changes the document, and yields a line for each change and each difference in meaning."""
    values = document.values
    theirs = [key for key in _AGENT_KEYS if key in values]
    # Some words mean one thing to W&B and may mean another to someone who has never used it.
    for_wandb = bool(theirs) or _section(values, "early_terminate").get("type") == "hyperband"
    notes: list[Note] = []
    if theirs:
        notes.append(((theirs[0],), f"ignored, as only W&B needs it: {', '.join(theirs)}"))
    for key in theirs:
        del values[key]
    notes += [*_unused(values), *_metric(values), *_stopping(values, for_wandb)]
    notes += _names(document, known)
    for name, entry in _section(values, "parameters").items():
        if name in known.field_names() and isinstance(entry, dict):
            kind = known.kind(name)
            said = [*_choices(entry, kind), *_range(entry, kind, for_wandb)]
            notes += [(("parameters", name), f"{name} {text}") for text in said]
    if values.get("sampler") == "grid" and "run_cap" not in values:
        _cover_grid(document)
    return (f"Note: {document.place(keys)}: {text}." for keys, text in notes)


def _cover_grid(document: Document) -> None:
    """A grid ends with its last point. `when` and unread settings can only make it smaller."""
    size = math.prod(map(_points, _section(document.values, "parameters").values()))
    if size > _LARGEST_GRID and document.values.get("budget") is None:
        raise InputError(
            f"{document.place(['sampler'])}: this grid has more than {_LARGEST_GRID:,} points. "
            "List fewer values, or limit it with --trials or --budget."
        )
    document.values["run_cap"] = int(min(size, _LARGEST_GRID))


def _points(entry: Any) -> float:
    """1 for a malformed entry, which the checks refuse."""
    entry = entry if isinstance(entry, dict) else {}
    if isinstance(entry.get("values"), list):
        return float(len(entry["values"]) or 1)
    low, high, step = entry.get("min", ""), entry.get("max", ""), entry.get("q", 1)
    if _is_number(low, high, step) and low < high and step > 0:
        return min((high - low) / step + 1e-9, _LARGEST_GRID) // 1 + 1.0
    return 1


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    return values[key] if isinstance(values.get(key), dict) else {}


def _is_number(*values: Any) -> bool:
    return all(type(value) in (int, float) and math.isfinite(value) for value in values)


def _unused(values: dict[str, Any]) -> Iterator[Note]:
    for name, keys in _UNUSED.items():
        for key in keys:
            if _section(values, name).pop(key, None) is not None:
                yield (name, key), f"{name}.{key} is ignored: it has no effect here"


def _metric(values: dict[str, Any]) -> Iterator[Note]:
    name = str((metric := _section(values, "metric")).get("name"))
    found = re.fullmatch(r"(?:val|valid|validation|eval)[/._ -]((hm|auc)(_exact)?)", name.lower())
    if found and name != (ours := f"val_{found[1]}"):
        metric["name"] = ours
        yield ("metric", "name"), f"{name} is read as {ours}"


def _stopping(values: dict[str, Any], for_wandb: bool) -> Iterator[Note]:
    if for_wandb and "early_terminate" not in values:
        yield (), "trials are stopped early, unlike W&B's, unless early_terminate is {type: none}"
    stopping = _section(values, "early_terminate")
    if stopping.get("type") != "hyperband":
        return
    stopping["type"], eta = "asha", stopping.setdefault("eta", _ETA)
    first, last, brackets = (stopping.pop(key, None) for key in ("min_iter", "max_iter", "s"))
    if first is None and _is_number(last, brackets, eta) and eta > 1 and brackets > 0:
        first = round(last * eta**-brackets, 9)
    if first is not None:
        stopping.setdefault("min_epochs", first)
    terms = f"eta {eta} and min_epochs {stopping.get('min_epochs', 'auto')}"
    yield ("early_terminate",), f"hyperband is read as asha with {terms}: an iteration is an epoch"


def _names(document: Document, known: type[Settings]) -> Iterator[Note]:
    """Nested and dotted names lose their groups, and common names become ours."""
    parameters = _section(document.values, "parameters")
    waiting = list(parameters)
    for name in waiting:
        entry, place = parameters[name], document.place(["parameters", name])
        if isinstance(entry, dict) and (inner := _section(entry, "parameters")):
            del parameters[name]
            for key, item in inner.items():
                at = document.place(["parameters", name, "parameters", key])
                dotted = f"{name}.{key}"
                while dotted in parameters:  # written twice: this one is refused
                    dotted += "'"
                document.set(("parameters", dotted), item, at)
                waiting.append(dotted)
            continue
        word = name.rpartition(".")[2].strip("-").replace("-", "_").lower()
        ours = word if word in known.field_names() else _OURS.get(word)
        if name in known.field_names() or ours is None:
            continue
        if ours not in parameters:
            document.set(("parameters", ours), parameters.pop(name), place)
            yield ("parameters", ours), f"{name} is read as {ours}"
        elif document.place(["parameters", ours]).startswith("--set"):
            del parameters[name]


def _choices(entry: dict[str, Any], kind: Any) -> Iterator[str]:
    if entry.pop("probabilities", None) is not None:
        yield "has probabilities, which are ignored: its values are equally likely"
    if entry.get("distribution") == "categorical_w_probabilities":
        entry["distribution"] = "categorical"

    def ours(value: Any) -> Any:
        """Scripts take Adam for adam, and a flag as text."""
        word = value.lower() if isinstance(value, str) else None
        if kind is bool and word in ("true", "false"):
            return word == "true"
        return word if word in get_args(kind) else value

    if "value" in entry:
        entry["value"] = ours(entry["value"])
    if isinstance(entry.get("values"), list):
        entry["values"] = list(map(ours, entry["values"]))


def _range(entry: dict[str, Any], kind: Any, for_wandb: bool) -> Iterator[str]:
    low, high, named = entry.get("min", ""), entry.get("max", ""), str(entry.get("distribution"))
    if not _is_number(low, high):
        return
    if named == "inv_log_uniform_values":  # the same distribution
        entry["distribution"] = "log_uniform_values"
    whole = type(low) is type(high) is int
    # People write values where exponents belong. Ends that look so are left to be refused.
    like_values = low > 0 and (low <= 0.1 or high <= 1 or (whole and not for_wandb))
    if named in _EXPONENTS and -700 < low < high < 700 and not like_values:
        ends = (math.exp(_EXPONENTS[named] * end) for end in (low, high))
        low, high = sorted(round(end) if kind is int else float(f"{end:.4g}") for end in ends)
        entry |= {"min": low, "max": high, "distribution": f"{named.removeprefix('inv_')}_values"}
        yield f"has {named}, whose ends are exponents: it is read as {low:g} to {high:g}"
    step: Any = entry.get("q", 1 if named.startswith("q_") else None)
    if _is_number(step) and step > 0 and abs(math.remainder(low, step)) > 1e-9 * step:
        yield (
            f"takes {low:g}, {low + step:g} and so on, as q counts from min here. W&B takes the "
            f"multiples of {step:g}: for those, make min one"
        )
    if for_wandb and whole and kind is float and "distribution" not in entry and step is None:
        yield "takes fractions too, where W&B takes whole numbers: add distribution: int_uniform"
