"""Formatting of metric names, settings' values and times for the report and the terminal."""

from collections.abc import Mapping
from datetime import UTC, datetime

_METRIC_NAMES = {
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
    """Return the name under which a metric is shown to users.

    Args:
        key: The metric's key without `val_` or a suffix, such as "hm_exact".

    Returns:
        Its name, such as "exact HM".
    """
    return _METRIC_NAMES[key]


def capitalised(text: str) -> str:
    """Put the first letter in upper case and, unlike `str.capitalize`, leave the others alone.

    Args:
        text: A phrase such as "exact HM".

    Returns:
        The phrase, such as "Exact HM".
    """
    return text[:1].upper() + text[1:]


def value_text(value: object) -> str:
    """Format a setting's value as a space file would have it.

    Args:
        value: The value.

    Returns:
        Text such as "null", "true", "0.005" or "5e-5". A float has four significant digits at most.
    """
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 1e-3:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    rounded = float(f"{value:.4g}")
    return f"{rounded:g}"


def assignments(values: Mapping[str, object], separator: str = ", ") -> str:
    """Format settings as a list of `name=value`.

    Args:
        values: The settings' values by name.
        separator: What stands between two assignments.

    Returns:
        Text such as "lr=5e-4, epochs=20", which is empty if there are no settings.
    """
    return separator.join(f"{name}={value_text(value)}" for name, value in values.items())


def time_unit(seconds: float) -> tuple[str, int]:
    """Choose the unit in which to show a duration.

    Args:
        seconds: The duration.

    Returns:
        The unit and its length in seconds: "s" below two minutes, "min" below two hours, else "h".
    """
    if seconds < 120:
        return "s", 1
    if seconds < 7200:
        return "min", 60
    return "h", 3600


def duration(seconds: float) -> str:
    """Format a duration in the unit that suits it.

    Args:
        seconds: The duration.

    Returns:
        Text such as "45 s", "2.5 min" or "12 h".
    """
    unit, unit_seconds = time_unit(seconds)
    amount = seconds / unit_seconds
    decimals = 1 if amount < 10 else 0
    return f"{amount:,.{decimals}f} {unit}"


def timestamp_text(unix_seconds: float) -> str:
    """Format a point in time, to the minute.

    Args:
        unix_seconds: The time, as `time.time` gives it.

    Returns:
        Text such as "2025-06-15 15:06 UTC".
    """
    return f"{datetime.fromtimestamp(unix_seconds, UTC):%Y-%m-%d %H:%M} UTC"
