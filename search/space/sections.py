"""The sections of a space file, other than `data` and `parameters`."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from protoprop.support.errors import FieldError, did_you_mean
from search.privacy import mask_inline

MOST_TRAININGS = 100_000
# These are the defaults of `run_cap`, with a budget and without one. A budget that would buy more
# trials than this trains its trials for longer instead.
MOST_TRIALS = 2000
TRIALS_WITHOUT_BUDGET = 64

_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
# This matches a number and its unit, such as the "30m" of "1h30m".
_TIME_PART = (
    r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
SAMPLERS = "surrogate", "tpe", "gp", "random", "qmc", "grid"

MetricName = Literal["val_hm", "val_auc", "val_hm_exact", "val_auc_exact"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]


def parse_budget(value: Any) -> float | str | None:
    """Validate a budget, and return it in its standard form.

    Args:
        value: A number of full trainings, a time such as "1.5 hours", or None for no budget.

    Returns:
        The number of trainings as a float, the time as text such as "1.5h", or None.

    Raises:
        ValueError: It is neither a time nor a number from 1 to `MOST_TRAININGS`.
    """
    if value is None:
        return None
    text = str(value).strip().lower()
    if re.fullmatch(f"(?:{_TIME_PART})+", text) and budget_seconds(text):
        parts = re.findall(_TIME_PART, text)
        return "".join(f"{Decimal(amount).normalize():f}{unit[0]}" for amount, unit in parts)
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


def budget_seconds(budget: str) -> float:
    """Convert a budget in wall time to seconds.

    Args:
        budget: A time in lower case, such as "1h30m".

    Returns:
        Its length in seconds.
    """
    parts = re.findall(_TIME_PART, budget)
    return sum(float(amount) * _UNIT_SECONDS[unit[0]] for amount, unit in parts)


class Section(BaseModel):
    """The base class of a space and its sections: immutable, strictly typed, with no extra keys."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                advice = did_you_mean(key, cls.model_fields)
                raise FieldError(key, f"unknown key {key!r}. {advice}")
        return values


def _check_sampler(name: str) -> str:
    """Validate a sampler's name. Stored runs may have `guided`, and continue with `surrogate`."""
    if name not in (*SAMPLERS, "bayes", "guided") and ":" not in name:
        raise ValueError(
            f"sampler cannot be {name!r}. {did_you_mean(name, SAMPLERS)} An Optuna sampler of "
            "your own is FILE.py:Class or package.module:Class."
        )
    return "tpe" if name == "bayes" else name


Sampler = Annotated[str, AfterValidator(_check_sampler)]


class EarlyTerminate(Section):
    """The section `early_terminate` says how weak trials are stopped early.

    Args:
        type: `asha` pauses trials at rungs and promotes the best of them (asynchronous successive
            halving). `none` trains every trial to the end.
        min_epochs: The epoch of the first rung, 0.0001 or more. Further rungs follow at each
            multiple by `eta`, up to 80% of the largest `epochs`. `auto` starts at 2% of a
            training, but not before 20 optimizer steps.
        eta: The reduction factor, from 1.01 to 1,000. About one trial in `eta` is promoted from
            each rung.
    """

    type: Literal["asha", "none"] = "asha"
    min_epochs: Annotated[float, Field(ge=1e-4)] | Literal["auto"] = "auto"
    eta: Annotated[float, Field(ge=1.01, le=1000)] = 3


class Finalists(Section):
    """The section `finalists` sets the trainings that choose and measure the winner.

    With a budget, they are granted as far as they fit in half of it.

    Args:
        top: How many of the leading trials are candidates in the final selection, up to 1,000.
            With 1 the leader wins unopposed, and 0 skips the evaluation seeds too. `auto` follows
            the budget, and is 3 without one.
        seeds: How many evaluation seeds measure the winner, from 1 to 1,000. `auto` follows the
            budget, and is 5 without one.
    """

    top: Annotated[int, Field(ge=0, le=1000)] | Literal["auto"] = "auto"
    seeds: Annotated[int, Field(ge=1, le=1000)] | Literal["auto"] = "auto"


class ValidationSection(Section):
    """The section `validation` sets the cross-validation on pair folds.

    Args:
        folds: How many pair folds the winner is trained on to calibrate the final model, from 0
            to 100. `auto` is 2 from a budget of 12, and 3 from a budget of 18 or without one.
    """

    folds: Annotated[int, Field(ge=0, le=100)] | Literal["auto"] = "auto"


class Limits(Section):
    """The section `limits` bounds the final model's latency and size. By default it has no bounds.

    Args:
        latency_ms: Its maximum time for one image, in milliseconds on one thread of the driver's
            CPU. `--max-latency-ms` sets it.
        size_mb: The maximum size of its file, in millions of bytes. `--max-size-mb` sets it.
    """

    latency_ms: Positive | None = None
    size_mb: Positive | None = None


def _refuse_credentials(location: str | None) -> str | None:
    if location is None:
        return None
    masked = mask_inline(location)
    if masked != location:
        raise ValueError(
            f"{masked} holds credentials, which would be stored with the run. Remove them, and "
            "give each node its own: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a role."
        )
    return location


Location = Annotated[str | None, AfterValidator(_refuse_credentials)]


class Resources(Section):
    """The section `resources` says what each trial is given, and how many run at once.

    Args:
        gpus_per_trial: A trial's share of one GPU, from 0.01 to 1, or 0 to train on CPUs. `auto`
            uses GPUs if there are any, and puts as many trials on each as fit in its memory, up
            to 8.
        cpus_per_trial: A trial's number of cores, which is also its number of threads. Without a
            GPU, `auto` is 1, or more if memory or `concurrency` leaves cores free. With a GPU it
            is the trial's share of the node's cores, up to 4.
        concurrency: The maximum number of trials at once. `auto` runs as many as fit.
        data_storage: A shared folder, or a URI such as `s3://bucket/data`, where the driver puts
            the images for nodes that lack them. By default they are copied from the driver's
            node. It must not contain credentials.
    """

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
    """The section `checkpoints` says where checkpoints are stored, how often, and how many stay.

    Args:
        storage: A folder that all nodes share, or a URI such as `s3://bucket/prefix`. By default
            checkpoints go to the run's folder. It must not contain credentials.
        every_seconds: A trial saves a checkpoint at its first validation after this many seconds.
        keep: How many of the leading trials keep their best weights, and so can be members of the
            final model.
        paused: The maximum number of paused trials that keep a checkpoint. One that has lost it is
            trained again if it is promoted.
    """

    storage: Location = None
    every_seconds: Annotated[float, Field(ge=0)] = 30
    keep: Count = 3
    paused: Count = 32


class Metric(Section):
    """The section `metric` names the validation metric that ranks the trials.

    A trial counts with its best validation, and ties go to the higher exact AUC.

    Args:
        name: `val_hm`, `val_auc`, `val_hm_exact` or `val_auc_exact`. The exact ones try every
            bias, where the field's protocol tries 20. A test metric is refused.
        goal: Always `maximize`, as Weights & Biases sweep files spell it.
    """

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
        """The metric's key among a validation's metrics, such as "hm" for `val_hm`."""
        return self.name.removeprefix("val_")


class Faults(Section):
    """The section `faults` says how lost workers and hanging trials are handled.

    Args:
        retries: How many times in a row a trial may lose its worker without making progress.
        timeout_minutes: The longest that a trial may go without a validation, after which it is
            killed and fails. `auto` is ten times the slowest epoch so far, scaled to the trial's
            cost, and at least 30 minutes. It is 12 hours until some trial has reported.
    """

    retries: Annotated[int, Field(ge=0)] = 5
    timeout_minutes: Positive | Literal["auto"] = "auto"
