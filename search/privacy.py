"""Keeps credentials out of messages and records, and turns off the libraries' usage reports."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_MASK = "***"
_SECRET = r"secret|passw(?:or)?d|token|credential|signature|(?:api|access|account|private)[_-]?key"
_SECRET_VARIABLE = re.compile(rf"(?:{_SECRET})s?(?:_key|_id)?$", re.IGNORECASE)
# Shorter values, such as 1 or true, are switches, and masking them would garble the text.
_MIN_SECRET_LENGTH = 6

# This matches up to the last @, because people leave / and @ in a password unescaped.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/:@\[]*:(?!\d+[/?])\S*|[^\s/?'\"]+)@")
_URI_PASSWORD = re.compile(r"://[^/:@]*:(.+)@")
_ASSIGNMENT = re.compile(
    rf"((?:(?:{_SECRET})s?(?:[_-]?(?:key|id))?|[?&;](?:sig|key|pwd))=['\"]?)[^\s&;'\"]+",
    re.IGNORECASE,
)
# Models have tokens and signatures too. Outside a URI's query, such a name holds a credential only
# if its value looks like one: long, and with a letter.
_MODEL_TERM = re.compile(r"token|signature", re.IGNORECASE)
_GENERATED_VALUE = re.compile(r"(?=.*[A-Za-z])[^\s\[\]{},]{12,}")
_HEADER = re.compile(r"(authorization['\"]?: *['\"]?(?:bearer|basic) +)[^\s'\"]+", re.IGNORECASE)

# These environment variables turn off the telemetry of Ray, MLflow and huggingface_hub.
TELEMETRY_OFF = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With the statistics off, a cluster still reports that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def redact(text: str) -> str:
    """Mask the credentials in a text that is about to be shown or stored.

    These are the values of this process's environment variables that are named like secrets, the
    password in MLFLOW_TRACKING_URI, and all that `mask_inline` finds.

    Args:
        text: Any text, such as an error message or a command line.

    Returns:
        The text with `***` in place of each credential.
    """
    for value in _secret_values():
        text = text.replace(value, _MASK)
    return mask_inline(text)


def mask_inline(text: str) -> str:
    """Mask what is a credential by its form alone, whatever the environment holds.

    That is a URI's user and password, an assignment such as `token=...`, and the value of an
    authorization header.

    Args:
        text: Any text.

    Returns:
        The text with `***` in place of each credential.
    """
    text = _USERINFO.sub(f"{_MASK}@", text)
    text = _ASSIGNMENT.sub(_masked_assignment, text)
    return _HEADER.sub(rf"\1{_MASK}", text)


def _masked_assignment(match: re.Match[str]) -> str:
    """Return `name=***`, or the assignment as it is if it seems to be a model's setting."""
    name = match[1]
    value = match[0].removeprefix(name)
    in_query = re.search(r"[?&;][\w-]*$", match.string[: match.start()])
    if _MODEL_TERM.match(name) and not in_query and not _GENERATED_VALUE.fullmatch(value):
        return match[0]
    return name + _MASK


def _secret_values() -> list[str]:
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    # A parser that trips over a password's / or # quotes a piece of it, outside any URI.
    match = _URI_PASSWORD.search(os.environ.get("MLFLOW_TRACKING_URI", ""))
    if match:
        password = match[1]
        values += [password, *re.split(r"[/?#@]", password)]
    long_values = [value for value in values if len(value) >= _MIN_SECRET_LENGTH]
    # The longest come first, so that a secret which contains another is masked whole.
    return sorted(long_values, key=len, reverse=True)


def silence_telemetry() -> None:
    """Turn off the libraries' usage reports, in this process and those that it starts.

    Call it before importing Ray, MLflow or huggingface_hub.
    """
    os.environ.update(TELEMETRY_OFF)


@contextmanager
def temporary_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables within the block, and restore or unset them afterwards.

    No other variable is touched, as other threads may be using them.

    Args:
        variables: The value for each name.
    """
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)
