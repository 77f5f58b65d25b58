"""`Space`, the validated content of a space file."""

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

from protoprop.settings import COUPLED_SETTINGS, DataConfig, Settings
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
    """A search space: which settings to search, how, and on which data.

    A resumed search may change `name`, `data.root`, `budget`, `run_cap`, `max_hours`, `finalists`,
    `ensemble`, `limits`, `resources`, `faults`, and all of `checkpoints` except `storage`. A
    change to any other key is refused.

    A file may have three further keys. Each holds partial spaces, which are merged over the file
    before it is validated:

    - `models` has one for each model, which applies when that model is searched.
    - `without_gpu` applies where a new search has no GPU and names no cluster.
    - `demo` applies when no data is named and `data/ao_clevr` does not exist. The search then
      runs on the built-in shapes.

    Args:
        name: The search's name, by default that of the file. The run goes to `runs/<name>`.
        data: Where the data is, and how it is split and resized. `data.root` is a table, a folder
            or an archive, relative to the working directory. In a file, `data.image_size` and
            `data.decode_size` may be `auto`, which follows the size of the images.
        metric: The validation metric to maximise.
        sampler: What proposes configurations: `surrogate` (our Gaussian process), `tpe` (also
            called `bayes`), `gp`, `qmc`, `random`, `grid`, or any Optuna sampler as
            `FILE.py:Class` or `package.module:Class`. A file may call this key `method`.
        budget: All that the search may spend, finalists included. It is either a number of full
            trainings of the default configuration, from 1 to 100,000, or a wall time such as `6h`
            or `1h30m`. With no budget, only `run_cap` and `max_hours` limit the search.
        run_cap: The maximum number of search trials, up to a million. The default is 2,000 with a
            budget and 64 without one, or the whole of a grid. `--trials` sets it, and drops the
            file's `budget`.
        max_hours: No further search trial starts once the launches add up to this many hours.
            Running trials and the finalists still finish. By default there is no limit.
        seed: The seed of the sampler, and of every search trial's training.
        early_terminate: How weak trials are stopped early.
        finalists: How many trainings choose and measure the winner after the search trials.
        validation: The cross-validation on pair folds.
        ensemble: The maximum number of members of the final model. `auto` allows up to 12, and 1
            gives the winner's best seed alone.
        limits: The maximum latency and size of the final model.
        portfolio: Configurations to train to the end, in order, after the default configuration
            and before the sampler's proposals. An entry names some parameters, and the others
            keep their `prior`. With `base: best` it takes `backbone` and `image_size` from the
            best of the leading frozen backbones that the budget affords.
        resources: What each trial is given, and how many trials run at once.
        checkpoints: Where checkpoints are stored, how often, and how many are kept.
        faults: How lost workers and hanging trials are handled.
        defaults: Not a key of a file. It holds the value of each key that the file does not name,
            and under `settings` that of each setting. A run keeps the defaults that it began with.
        sampler_file: Not a key of a file. It is the absolute path of the Python file that
            `sampler` names, if it names one.
        recipe: Not a key of a file. It is "without_gpu" if that section was chosen for this
            machine, and otherwise None.
        unavailable: Not a key of a file. It lists the backbones that could not be downloaded when
            the run began, and are left out.
        plugins: Not a key of a file. It holds the users' methods that the parameter `model`
            names, with their code.
        parameters: An entry for each setting to fix or search, in the syntax of Weights & Biases
            sweeps: a `value`, a list of `values`, or a `min` and a `max` with an optional
            `distribution` and step `q`. An entry may add `prior` (its value in trial 0), `when`
            (the values of other parameters under which it applies) and `cases` (other entries,
            each with a `when`, that replace it). Settings that are not listed keep their defaults.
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
    def _fill_in_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = _merge_sections(current_defaults(), values.get("defaults", {}))
        key_defaults = {key: value for key, value in defaults.items() if key != "settings"}
        run_cap = TRIALS_WITHOUT_BUDGET if values.get("budget") is None else MOST_TRIALS
        return _merge_sections(key_defaults | {"run_cap": run_cap}, values) | {"defaults": defaults}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        # macOS stores an accent in a file name as a separate character.
        name = unicodedata.normalize("NFC", name)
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
        return parse_parameters(entries, Settings.with_plugins(plugins), defaults)

    @field_validator("plugins", mode="before")
    @classmethod
    def _parse_plugins(cls, plugins: Any) -> Any:
        return tuple(
            plugin if isinstance(plugin, Plugin) else Plugin.from_dict(plugin) for plugin in plugins
        )

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        try:
            list(self.variants(COUPLED_SETTINGS))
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
        """The parameters that the sampler chooses: those that are neither fixed nor ignored."""
        ignored = self.ignored
        return [
            parameter
            for parameter in self.parameters.values()
            if not parameter.fixed and parameter not in ignored
        ]

    @property
    def ignored(self) -> list[Parameter]:
        """The parameters with several values that no model reads, which stay at their `prior`."""
        models = self.parameters["model"].values if "model" in self.parameters else [None]
        read_settings = frozenset().union(*(self.read_by({"model": model}) for model in models))
        return [
            parameter
            for parameter in self.parameters.values()
            if not parameter.fixed and parameter.name not in read_settings
        ]

    @property
    def settings_class(self) -> type[Settings]:
        """The class of all settings that can be parameters here, the plug-ins' included."""
        return Settings.with_plugins(self.plugins)

    @property
    def has_custom_sampler(self) -> bool:
        """Whether `sampler` names a class of the user's choice rather than a built-in sampler."""
        return ":" in self.sampler

    @cached_property
    def setting_defaults(self) -> Params:
        """Each setting's value in a trial whose configuration does not name it."""
        return _setting_defaults(self.defaults, self.plugins)

    def settings(self, params: Params) -> Settings:
        """Return the settings that a configuration is trained with.

        Args:
            params: The configuration.

        Returns:
            Its values, and the space's defaults for all other settings.

        Raises:
            FieldError: A value is invalid, alone or in this combination.
        """
        return self.settings_class.from_dict(self.setting_defaults | params)

    def prior(self, name: str) -> Any:
        """Return a setting's value in the default configuration.

        Args:
            name: The setting, which need not be a parameter of the space.

        Returns:
            The `prior` of the parameter or of its case that applies, or else the setting's default.
        """
        parameter = self.parameters.get(name)
        if parameter is None:
            return self.setting_defaults[name]
        if parameter.cases:
            return parameter.case_for(self.default_params()).prior
        return parameter.prior

    def takes_steps(self, params: Params) -> bool:
        """Return whether a configuration has a learning curve, on which it could be stopped early.

        Args:
            params: The configuration.

        Returns:
            False for a method that is solved in one step, or is not trained at all.
        """
        return "epochs" in self.read_by(params)

    def epochs(self, params: Params) -> float:
        """Return the length of a configuration's full training.

        Args:
            params: The configuration.

        Returns:
            Its `epochs`, or the setting's default if it does not name them.
        """
        return float(params.get("epochs") or self.defaults["settings"]["epochs"])

    def largest(self, name: str) -> float:
        """Return the largest value that a numeric setting can take in this space.

        Args:
            name: The setting.

        Returns:
            The maximum over all its cases, or its default if it is not a parameter.
        """
        parameter = self.parameters.get(name)
        if parameter is None:
            return self.prior(name)
        parameter = parameter.merged_cases
        if parameter.range:
            return parameter.range.high
        return max(value for value in parameter.values if isinstance(value, int | float))

    def affects_training(self, parameter: Parameter, chosen: Params) -> bool:
        """Return whether a parameter's value can change a training.

        Args:
            parameter: The parameter that is to be chosen next.
            chosen: The values of the parameters that come before it.

        Returns:
            True if its `when` holds, and the model reads it or has not been chosen yet.
        """
        is_model_undecided = "model" in self.parameters and "model" not in chosen
        if not parameter.active(chosen):
            return False
        return is_model_undecided or parameter.name in self.read_by(chosen)

    def read_by(self, chosen: Mapping[str, Value]) -> frozenset[str]:
        """Return the names of the settings that a configuration's model reads.

        Args:
            chosen: A whole or partial configuration. If it names no `model`, the default
                configuration's is used.

        Returns:
            The settings that can change a training of that model.
        """
        return self.settings_class.read_by(str(chosen.get("model") or self.prior("model")))

    def without_unread(self, params: Params) -> Params:
        """Return a configuration as it is shown to people.

        Args:
            params: A whole configuration, in which other models' settings have their priors.

        Returns:
            Only the settings that its own model reads.
        """
        read_settings = self.read_by(params)
        return {name: value for name, value in params.items() if name in read_settings}

    def complete(self, chosen: Mapping[str, Value], clip: bool = False) -> Params:
        """Fill in a partial configuration.

        Args:
            chosen: Values for some parameters. Names that are not parameters are dropped.
            clip: Whether to move each value into its parameter's range or list. That is always
                done for a parameter with cases.

        Returns:
            A value for each parameter whose `when` holds. One that is not in `chosen`, or that
            the model does not read, has its `prior`.

        Raises:
            FieldError: A value is not valid for its setting.
        """
        params: Params = {}
        read_settings = self.read_by(chosen)
        for name, parameter in self.parameters.items():
            if not parameter.active(params):
                continue
            case = parameter.case_for(params)
            value = chosen.get(name, case.prior) if name in read_settings else case.prior
            if clip or parameter.cases:
                value = case.nearest(value)
            params[name] = self.settings_class.check(name, value)
        return params

    def nearest(self, chosen: Mapping[str, Value]) -> Params:
        """Return the configuration of this space that is nearest to the given values.

        Args:
            chosen: Any values, such as a configuration of another space.

        Returns:
            A whole configuration. Numbers are clipped to their ranges, and a value that its
            parameter does not list is replaced by the `prior`.
        """
        if "model" in self.parameters and "model" in chosen:
            chosen = {**chosen, "model": self.parameters["model"].nearest(chosen["model"])}
        else:
            chosen = {name: value for name, value in chosen.items() if name != "model"}
        return self.complete(chosen, clip=True)

    def variants(
        self, names: Collection[str], rest: Mapping[str, Value] | None = None
    ) -> Iterator[Settings]:
        """Yield the settings for each combination of some parameters' listed values.

        Args:
            names: The parameters to vary. Those that are ranges or are not searched do not vary.
            rest: Values for the other parameters, which otherwise have their `prior`.

        Yields:
            The settings of each distinct configuration, once.

        Raises:
            FieldError: A combination is not valid.
        """
        varied = (parameter.merged_cases for parameter in self.searched if parameter.name in names)
        choices = {parameter.name: parameter.values for parameter in varied if parameter.values}
        yielded = set()
        for values in itertools.product(*choices.values()):
            combination = dict(zip(choices, values, strict=True))
            params = self.complete({**(rest or {}), **combination})
            key = tuple(params.items())
            if key not in yielded:
                yielded.add(key)
                yield self.settings(params)

    def default_params(self) -> Params:
        """Return the default configuration, which trial 0 trains: each parameter at its `prior`."""
        return self.complete({})

    def to_dict(self) -> dict[str, Any]:
        """Return the space as plain data that `Space.model_validate` reads back."""
        return self.model_dump(exclude={"data", "parameters", "plugins"}) | {
            "plugins": [plugin.to_dict() for plugin in self.plugins],
            "data": asdict(self.data),
            "parameters": {name: entry.to_dict() for name, entry in self.parameters.items()},
        }


def current_defaults() -> dict[str, Any]:
    """Return this release's defaults, which a new run stores as `Space.defaults`.

    Returns:
        The defaults of the data keys, of the settings, and of every other key that decides a
        result or the final selection. The remaining keys only affect how the work is carried out.
    """
    keys = "metric", "sampler", "seed", "early_terminate", "finalists", "validation", "ensemble"
    key_defaults = Space.model_construct().model_dump(include={*keys, "recipe", "unavailable"})
    data = {key: value for key, value in asdict(DataConfig()).items() if key != "root"}
    return key_defaults | {"data": data, "settings": Settings.defaults()}


def _merge_sections(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `update` laid over it. A section that both have is merged key by key."""
    merged = base | update
    for key, section in base.items():
        if isinstance(section, dict) and type(update.get(key)) is dict:
            merged[key] = section | update[key]
    return merged


def _setting_defaults(defaults: dict[str, Any], plugins: tuple[Plugin, ...]) -> Params:
    plugin_defaults = {
        setting.name: setting.default for plugin in plugins for setting in plugin.settings
    }
    return defaults["settings"] | plugin_defaults
