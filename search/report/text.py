"""How the report and the terminal spell things."""

from collections.abc import Mapping
from datetime import UTC, datetime

_METRICS = {
    "hm": "HM",
    "auc": "AUC",
    "hm_exact": "exact HM",
    "auc_exact": "exact AUC",
    "hm_seen": "seen at best HM",
    "hm_unseen": "unseen at best HM",
    "best_seen": "best seen",
    "best_unseen": "best unseen",
    "hm_at_val_bias": "HM at validation bias",
    "accuracy": "accuracy",
    "new_combination_accuracy": "new combinations",
}


def metric_name(key: str) -> str:
    return _METRICS[key]


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def value_text(value: object) -> str:
    """A setting's value as a space file would have it, to four digits."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 1e-3:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{float(f'{value:.4g}'):g}"


def assignments(values: Mapping[str, object], between: str = ", ") -> str:
    return between.join(f"{name}={value_text(value)}" for name, value in values.items())


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit that suits a duration, and its length in seconds."""
    if seconds < 120:
        return "s", 1
    return ("min", 60) if seconds < 7200 else ("h", 3600)


def duration(seconds: float) -> str:
    unit, length = time_unit(seconds)
    amount = seconds / length
    return f"{amount:,.{1 if amount < 10 else 0}f} {unit}"


def moment(unix: float) -> str:
    return f"{datetime.fromtimestamp(unix, UTC):%Y-%m-%d %H:%M} UTC"
