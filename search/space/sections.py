"""The sections of a space file, other than `data` and `parameters`."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from protoprop.support.errors import FieldError, did_you_mean
from search.privacy import mask_inline

MOST_TRAININGS = 100_000
# `run_cap`, where a space names none. A larger budget trains its trials for longer.
MOST_TRIALS, TRIALS_WITHOUT_BUDGET = 2000, 64

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
SAMPLERS = "surrogate", "tpe", "gp", "random", "qmc", "grid"

MetricName = Literal["val_hm", "val_auc", "val_hm_exact", "val_auc_exact"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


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


class Section(BaseModel):
    """Immutable, strictly typed, and closed to unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                advice = did_you_mean(key, cls.model_fields)
                raise FieldError(key, f"unknown key {key!r}. {advice}")
        return values


def _check_sampler(name: str) -> str:
    """Stored runs may have `guided`, and go on with `surrogate`."""
    if name not in (*SAMPLERS, "bayes", "guided") and ":" not in name:
        raise ValueError(
            f"sampler cannot be {name!r}. {did_you_mean(name, SAMPLERS)} An Optuna sampler of "
            "your own is FILE.py:Class or package.module:Class."
        )
    return "tpe" if name == "bayes" else name


Sampler = Annotated[str, AfterValidator(_check_sampler)]


class EarlyTerminate(Section):
    type: Literal["asha", "none"] = "asha"
    min_epochs: Annotated[float, Field(ge=1e-4)] | Literal["auto"] = "auto"
    eta: Annotated[float, Field(ge=1.01, le=1000)] = 3


class Finalists(Section):
    """auto: as the budget allows."""

    top: Annotated[int, Field(ge=0, le=1000)] | Literal["auto"] = "auto"
    seeds: Annotated[int, Field(ge=1, le=1000)] | Literal["auto"] = "auto"


class ValidationSection(Section):
    """folds: how many pair folds the winner is trained on, to calibrate the final model."""

    folds: Annotated[int, Field(ge=0, le=100)] | Literal["auto"] = "auto"


class Limits(Section):
    """What the final model may cost to use.

    Args:
        latency_ms: Its time for one image, on one thread of the driver's CPU.
        size_mb: The size of its file, in millions of bytes.
    """

    latency_ms: Positive | None = None
    size_mb: Positive | None = None


def _refuse_credentials(location: str | None) -> str | None:
    if location is not None and (masked := mask_inline(location)) != location:
        raise ValueError(
            f"{masked} holds credentials, which would be stored with the run. Remove them, and "
            "give each node its own: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a role."
        )
    return location


Location = Annotated[str | None, AfterValidator(_refuse_credentials)]


class Resources(Section):
    """data_storage: where the driver puts the images for nodes that lack them, if not the head."""

    gpus_per_trial: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    cpus_per_trial: Count | Literal["auto"] = "auto"
    concurrency: Count | Literal["auto"] = "auto"
    data_storage: Location = None

    @field_validator("gpus_per_trial")
    @classmethod
    def _check_share(cls, gpus: float | str) -> float | str:
        if not isinstance(gpus, str) and gpus != 0 and not 0.01 <= gpus <= 1:
            raise ValueError(
                f"gpus_per_trial cannot be {gpus:g}: a trial trains on one GPU or a share of one. "
                "Give 0, a number from 0.01 to 1, or auto."
            )
        return gpus


class Checkpoints(Section):
    storage: Location = None
    every_seconds: Annotated[float, Field(ge=0)] = 30
    keep: Count = 3
    paused: Count = 32


class Metric(Section):
    name: MetricName = "val_hm"
    goal: Literal["maximize"] = "maximize"

    @field_validator("name", mode="before")
    @classmethod
    def _refuse_test_metrics(cls, name: Any) -> Any:
        if str(name).lower().startswith("test"):
            raise ValueError(
                f"{name} would choose the winner by test data, and spoil the test. Use val_hm."
            )
        return name

    @property
    def key(self) -> str:
        """The name among a validation's metrics."""
        return self.name.removeprefix("val_")


class Faults(Section):
    retries: Annotated[int, Field(ge=0)] = 5
    timeout_minutes: Positive | Literal["auto"] = "auto"
