"""A checked space."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    ValidationInfo,
    field_validator,
    model_validator,
)

from protoprop.settings import COUPLED, DataConfig, Settings
from protoprop.settings.plugins import Plugin
from protoprop.support.errors import FieldError
from search.space.parameters import Parameter, Params, Value, parse_parameters
from search.space.sections import (
    MOST_TRIALS,
    TRIALS_WITHOUT_BUDGET,
    Checkpoints,
    Count,
    EarlyTerminate,
    Faults,
    Finalists,
    Limits,
    Metric,
    Positive,
    Resources,
    Sampler,
    Section,
    ValidationSection,
    parse_budget,
)


class Space(Section):
    """The keys of a space file, and five that no file has.

    defaults: what each key and, under `settings`, each setting is where the file does not name it.
    A run keeps those that it began with.
    plugins: the methods that `model` names, with their code. sampler_file: that `sampler` names.
    recipe: the section of the file that was chosen for this machine, if any.
    unavailable: the backbones that could not be downloaded when the run began, and are left out.
    """

    name: str
    data: InstanceOf[DataConfig]
    metric: Metric = Metric()
    sampler: Sampler = "surrogate"
    budget: Annotated[float | str | None, BeforeValidator(parse_budget)] = None
    run_cap: Annotated[int, Field(ge=1, le=1_000_000)] = MOST_TRIALS
    max_hours: Positive | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    early_terminate: EarlyTerminate = EarlyTerminate()
    finalists: Finalists = Finalists()
    validation: ValidationSection = ValidationSection()
    ensemble: Count | Literal["auto"] = "auto"
    limits: Limits = Limits()
    portfolio: list[dict[str, Any]] = Field(default_factory=list)
    resources: Resources = Resources()
    checkpoints: Checkpoints = Checkpoints()
    faults: Faults = Faults()
    defaults: dict[str, Any] = Field(default_factory=dict)
    sampler_file: str | None = None
    recipe: str | None = None
    unavailable: list[str] = Field(default_factory=list)
    plugins: tuple[InstanceOf[Plugin], ...] = ()
    parameters: dict[str, InstanceOf[Parameter]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = _over(todays_defaults(), values.get("defaults", {}))
        keys = {key: value for key, value in defaults.items() if key != "settings"}
        cap = TRIALS_WITHOUT_BUDGET if values.get("budget") is None else MOST_TRIALS
        return _over(keys | {"run_cap": cap}, values) | {"defaults": defaults}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)  # macOS spells accents in file names apart
        if not re.fullmatch(r"\w[\w .+-]*", name):
            raise ValueError(f"name {name!r} cannot name a folder. Use letters, digits, _ and -.")
        return name

    @field_validator("data", mode="before")
    @classmethod
    def _parse_data(cls, data: Any) -> Any:
        if isinstance(data, DataConfig):
            return data
        if not isinstance(data, dict):
            raise ValueError("data needs a mapping. Write data: {root: PATH}.")
        return DataConfig.from_dict(data)

    @field_validator("parameters", mode="before")
    @classmethod
    def _parse_parameters(cls, entries: Any, info: ValidationInfo) -> Any:
        if not isinstance(entries, dict):
            return entries
        plugins = info.data.get("plugins", ())
        defaults = _setting_defaults(info.data["defaults"], plugins)
        return parse_parameters(entries, Settings.extended(plugins), defaults)

    @field_validator("plugins", mode="before")
    @classmethod
    def _parse_plugins(cls, plugins: Any) -> Any:
        return tuple(p if isinstance(p, Plugin) else Plugin.from_dict(p) for p in plugins)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        try:
            list(self.variants(COUPLED))
        except FieldError as error:
            raise FieldError(f"parameters.{error.key}", error.message) from None
        for parameter in self.searched:
            spans = [case.range for case in (parameter, *parameter.cases) if case.range]
            if self.sampler == "grid" and not all(span.step or span.integer for span in spans):
                raise FieldError(
                    f"parameters.{parameter.name}",
                    f"a grid cannot cover the range of {parameter.name}. List its values or add q.",
                )
        return self

    @property
    def searched(self) -> list[Parameter]:
        ignored = self.ignored
        return [p for p in self.parameters.values() if not p.fixed and p not in ignored]

    @property
    def ignored(self) -> list[Parameter]:
        """Those with several values that no model of the space reads. They keep their priors."""
        models = self.parameters["model"].values if "model" in self.parameters else [None]
        read = frozenset().union(*(self.read_by({"model": model}) for model in models))
        return [p for p in self.parameters.values() if not p.fixed and p.name not in read]

    @property
    def known(self) -> type[Settings]:
        """All settings that can be parameters here."""
        return Settings.extended(self.plugins)

    @property
    def own_sampler(self) -> bool:
        return ":" in self.sampler

    @cached_property
    def unlisted(self) -> Params:
        """Each setting's value in a trial that does not name it."""
        return _setting_defaults(self.defaults, self.plugins)

    def settings(self, params: Params) -> Settings:
        return self.known.from_dict(self.unlisted | params)

    def prior(self, name: str) -> Any:
        """Return that setting's value in the default configuration."""
        parameter = self.parameters.get(name)
        if parameter is None:
            return self.unlisted[name]
        return parameter.given(self.default_params()).prior if parameter.cases else parameter.prior

    def takes_steps(self, params: Params) -> bool:
        """Return whether that configuration has a learning curve, on which it could be stopped."""
        return "epochs" in self.read_by(params)

    def epochs(self, params: Params) -> float:
        """The length of that configuration's whole training."""
        return float(params.get("epochs") or self.defaults["settings"]["epochs"])

    def largest(self, name: str) -> float:
        parameter = self.parameters.get(name)
        if parameter is None:
            return self.prior(name)
        parameter = parameter.hull
        numbers = (value for value in parameter.values if isinstance(value, int | float))
        return parameter.range.high if parameter.range else max(numbers)

    def matters(self, parameter: Parameter, chosen: Params) -> bool:
        """Whether its value can change a training, given the parameters that come before it."""
        undecided = "model" in self.parameters and "model" not in chosen
        return parameter.active(chosen) and (undecided or parameter.name in self.read_by(chosen))

    def read_by(self, chosen: Mapping[str, Value]) -> frozenset[str]:
        """The settings that matter to the model in `chosen`, or else to the priors'."""
        return self.known.read_by(str(chosen.get("model") or self.prior("model")))

    def complete(self, chosen: Mapping[str, Value], clip: bool = False) -> Params:
        """A whole configuration: `chosen`, priors for the rest, and nothing that is inactive."""
        params: Params = {}
        read = self.read_by(chosen)
        for name, parameter in self.parameters.items():
            if parameter.active(params):
                case = parameter.given(params)
                value = chosen.get(name, case.prior) if name in read else case.prior
                params[name] = self.known.check(
                    name, case.nearest(value) if clip or parameter.cases else value
                )
        return params

    def nearest(self, chosen: Mapping[str, Value]) -> Params:
        """Return `chosen` moved into the space: ranges clip, and an unlisted value is the prior."""
        if "model" in self.parameters and "model" in chosen:
            chosen = {**chosen, "model": self.parameters["model"].nearest(chosen["model"])}
        else:
            chosen = {name: value for name, value in chosen.items() if name != "model"}
        return self.complete(chosen, clip=True)

    def variants(
        self, names: Collection[str], rest: Mapping[str, Value] | None = None
    ) -> Iterator[Settings]:
        """Each combination of the values that `names` list, with `rest` or else the priors."""
        hulls = (parameter.hull for parameter in self.searched if parameter.name in names)
        listed = {hull.name: hull.values for hull in hulls if hull.values}
        met = set()
        for values in itertools.product(*listed.values()):
            params = self.complete({**(rest or {}), **dict(zip(listed, values, strict=True))})
            if (key := tuple(params.items())) not in met:
                met.add(key)
                yield self.settings(params)

    def default_params(self) -> Params:
        """The configuration of trial 0."""
        return self.complete({})

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `Space.model_validate` reads back."""
        return self.model_dump(exclude={"data", "parameters", "plugins"}) | {
            "plugins": [plugin.to_dict() for plugin in self.plugins],
            "data": asdict(self.data),
            "parameters": {name: p.to_dict() for name, p in self.parameters.items()},
        }


def todays_defaults() -> dict[str, Any]:
    """Of all that decides a result, and of the final. The other keys are logistics."""
    keys = "metric", "sampler", "seed", "early_terminate", "finalists", "validation", "ensemble"
    plain = Space.model_construct().model_dump(include={*keys, "recipe", "unavailable"})
    data = {key: value for key, value in asdict(DataConfig()).items() if key != "root"}
    return plain | {"data": data, "settings": Settings.defaults()}


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Sections merge key by key."""
    both = (key for key in below if isinstance(below[key], dict) and type(above.get(key)) is dict)
    return below | above | {key: below[key] | above[key] for key in both}


def _setting_defaults(defaults: dict[str, Any], plugins: tuple[Plugin, ...]) -> Params:
    own = {setting.name: setting.default for plugin in plugins for setting in plugin.settings}
    return defaults["settings"] | own
