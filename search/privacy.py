"""What must not leave the machine: credentials, and the usage reports of the libraries."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_MASK = "***"
_SECRET = r"secret|passw(?:or)?d|token|credential|signature|(?:api|access|account|private)[_-]?key"
_SECRET_VARIABLE = re.compile(rf"(?:{_SECRET})s?(?:_key|_id)?$", re.IGNORECASE)
# Shorter values, such as 1 or true, are switches, and masking them would garble the text.
_SHORTEST_VALUE = 6

# Up to the last @, because people leave / and @ in a password unescaped.
_USERINFO = re.compile(r"(?<=://)(?:[^\s/:@\[]*:(?!\d+[/?])\S*|[^\s/?'\"]+)@")
_URI_PASSWORD = re.compile(r"://[^/:@]*:(.+)@")
_ASSIGNMENT = re.compile(
    rf"((?:(?:{_SECRET})s?(?:[_-]?(?:key|id))?|[?&;](?:sig|key|pwd))=['\"]?)[^\s&;'\"]+",
    re.IGNORECASE,
)
# Models have tokens and signatures too. Outside a URI's query, such a name holds a credential only
# if its value looks like one: long, and with a letter.
_MODEL_TERM = re.compile(r"token|signature", re.IGNORECASE)
_GENERATED = re.compile(r"(?=.*[A-Za-z])[^\s\[\]{},]{12,}")
_HEADER = re.compile(r"(authorization['\"]?: *['\"]?(?:bearer|basic) +)[^\s'\"]+", re.IGNORECASE)
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With the statistics off, a cluster still reports that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def redact(text: str) -> str:
    """Masks what `mask_inline` does, and the values of this process's secret variables."""
    for value in _secret_values():
        text = text.replace(value, _MASK)
    return mask_inline(text)


def mask_inline(text: str) -> str:
    """Masks what is a credential by its form: a URI's user and password, `token=...` and so on."""
    text = _USERINFO.sub(f"{_MASK}@", text)
    return _HEADER.sub(rf"\1{_MASK}", _ASSIGNMENT.sub(_masked_assignment, text))


def _masked_assignment(match: re.Match[str]) -> str:
    name, value = match[1], match[0].removeprefix(match[1])
    in_query = re.search(r"[?&;][\w-]*$", match.string[: match.start()])
    is_setting = _MODEL_TERM.match(name) and not in_query and not _GENERATED.fullmatch(value)
    return match[0] if is_setting else name + _MASK


def _secret_values() -> list[str]:
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    # A parser that trips over a password's / or # quotes a piece of it, outside any URI.
    if match := _URI_PASSWORD.search(os.environ.get("MLFLOW_TRACKING_URI", "")):
        values += [match[1], *re.split(r"[/?#@]", match[1])]
    # Longest first, so that a secret which holds another is masked whole.
    return sorted((v for v in values if len(v) >= _SHORTEST_VALUE), key=len, reverse=True)


def silence_telemetry() -> None:
    """Call it before importing Ray, MLflow or huggingface_hub. Child processes inherit it."""
    os.environ.update(QUIET)


@contextmanager
def temporary_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables meanwhile. No other is touched, as other threads may be using them."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
