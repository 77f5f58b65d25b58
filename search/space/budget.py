"""`budget`: a number of full trainings of the priors, or wall time such as `6h`."""

import re
from decimal import Decimal
from typing import Any

MOST_TRAININGS = 100_000
# `run_cap`, where a space names none. A larger budget trains its trials for longer.
MOST_TRIALS, TRIALS_WITHOUT_BUDGET = 2000, 64

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def parse_budget(value: Any) -> float | str | None:
    if value is None:
        return None
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_PART})+", text) and seconds(text):
        return "".join(
            f"{Decimal(n).normalize():f}{unit[0]}" for n, unit in re.findall(_PART, text)
        )
    if not re.fullmatch(r"-?\d*\.?\d+(e[+-]?\d+)?", text):
        raise ValueError(
            f"budget cannot be {value!r}. Give a number of full trainings, such as 20, or a time, "
            "such as 6h or 1h30m."
        )
    if float(text) < 1:
        raise ValueError(
            f"a budget of {text} cannot finish one training. The least that works is 1."
        )
    if float(text) > MOST_TRAININGS:
        raise ValueError(f"budget cannot be {text}: the limit is {MOST_TRAININGS:,} trainings.")
    return float(text)


def seconds(budget: str) -> float:
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_PART, budget))
