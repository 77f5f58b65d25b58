"""The class `Settings`, which joins the shared settings and every method's under flat names."""

import re
from collections.abc import Iterable
from dataclasses import InitVar, asdict, dataclass, make_dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from protoprop.compat import SETTINGS_NEWER_THAN_PLUGINS
from protoprop.settings.fields import option
from protoprop.settings.methods import METHOD_SETTINGS, METHODS, PLUGIN_METHOD, MethodSpec
from protoprop.settings.plugins import Plugin, SettingSpec, settings_in
from protoprop.settings.shared import SharedSettings
from protoprop.support.errors import FieldError, InputError

_PROMPT_PLACEHOLDERS = ["{attribute}", "{object}"]
# A plug-in's setting of such a name could not be told from a space's key or a table's column.
_RESERVED_NAMES = frozenset(
    {"name", "data", "metric", "method", "seed", "budget", "trial", "state", "source", "error"}
    | {"run_cap", "max_hours", "finalists", "resources", "checkpoints", "faults", "seconds"}
)


def _index_by_name(settings: Iterable[SettingSpec]) -> dict[str, SettingSpec]:
    """Index settings by name, and refuse two different declarations of one name."""
    by_name: dict[str, SettingSpec] = {}
    for setting in settings:
        if by_name.setdefault(setting.name, setting) != setting:
            raise InputError(f"two methods define {setting.name} in different ways. Rename one.")
    return by_name


# These are the settings that the built-in methods' options classes declare.
BUILT_IN_OPTIONS = _index_by_name(
    setting for method in METHODS.values() for setting in settings_in(method.options)
)


def _refuse_clashes(cls: type, names: Iterable[str]) -> None:
    """Refuse new settings whose names are reserved, or are already attributes of the class."""
    for name in names:
        if hasattr(cls, name) or name in _RESERVED_NAMES:
            raise InputError(f"the setting {name} clashes with one of ours. Rename it.")


def _with_built_in_options(cls: Any) -> Any:
    """Add the built-in methods' settings to a class, before `dataclass` makes fields of them."""
    _refuse_clashes(cls, BUILT_IN_OPTIONS)
    hints = {"model": Literal[tuple(METHODS)]}
    for name, setting in BUILT_IN_OPTIONS.items():
        hints[name] = setting.annotation
        setattr(cls, name, option(setting.default, **setting.bounds))
    cls.__annotations__ = cls.__annotations__ | hints
    return cls


@dataclass(frozen=True, kw_only=True)
@_with_built_in_options
class Settings(SharedSettings):
    """Every setting of a training, each under one flat name, as in a space file.

    The fields are those of `SharedSettings` and of each method's options class in
    `protoprop.settings.methods`, which describe them. The defaults are the paper's for AO-CLEVr. An
    instance is frozen, so change it with `dataclasses.replace`.

    The constructor overrides values that the method cannot follow. It freezes the backbone of a
    method that cannot tune one, and turns `pooling: mean` into `token_mean` for a method that uses
    the backbone's own text tower.

    Args:
        **values: Any settings, by name. The others keep their defaults.

    Attributes:
        plugins: The users' methods that `model` may name too, in a class that `with_plugins` made.
        text_features_file: The file of the labels' text features, if a driver has computed them
            for this training. It is not a setting, and no run or model stores it.

    Raises:
        InputError: If a value has the wrong type, is out of bounds or conflicts with another.

    Example:
        >>> from protoprop import Settings
        >>> settings = Settings(model="independent", epochs=2, freeze="all")
        >>> settings.epochs, settings.frozen_backbone
        (2.0, True)
    """

    plugins: ClassVar[tuple[Plugin, ...]] = ()
    if TYPE_CHECKING:  # mypy does not let an InitVar be read.
        text_features_file: str | None = None
    else:
        text_features_file: InitVar[str | None] = None

    if TYPE_CHECKING:  # A type checker does not see the methods' options.

        def __init__(self, **values: Any) -> None: ...

    def __post_init__(self, text_features_file: str | None = None) -> None:  # noqa: RUF033
        super().__post_init__()
        if text_features_file:
            # As an attribute, it is carried over by `dataclasses.replace`.
            object.__setattr__(self, "text_features_file", text_features_file)
        self._refuse_redefined_settings()
        if not self.method.tunes_backbone:
            object.__setattr__(self, "freeze", "all")
            object.__setattr__(self, "tuned_blocks", None)
            object.__setattr__(self, "adapter", "none")
        if self.uses_text_features and self.text_tower_matches_backbone and self.pooling == "mean":
            # Texts are compared with the token, so the pooled vector must include it.
            object.__setattr__(self, "pooling", "token_mean")
        if self.uses_text_features:
            placeholders = sorted(re.findall(r"\{.*?\}|[{}]", self.prompt))
            if placeholders != _PROMPT_PLACEHOLDERS:
                raise FieldError(
                    "prompt",
                    f"prompt cannot be {self.prompt!r}. It needs "
                    f"{' and '.join(_PROMPT_PLACEHOLDERS)}, once each, and no other braces.",
                )
        if self.uses_word_vectors and self.word_vectors is None:
            raise FieldError(
                "word_vectors",
                f"model: {self.model} needs word vectors with these settings. "
                "Set word_vectors to a word2vec, GloVe or fastText file.",
            )
        has_default_weights = self.backbone == "resnet18" or self.backbone_is_repository
        if self.weights == "torchvision" and not has_default_weights:
            raise FieldError(
                "weights",
                f"weights: torchvision fits only resnet18, not {self.backbone!r}. "
                "Set weights to hf:<repo>, a file or none. If it is a folder, write "
                f"./{self.backbone}.",
            )

    def _refuse_redefined_settings(self) -> None:
        """Refuse a plug-in's new declaration of a built-in setting that `model` reads.

        A name has one type and one default in a class, so that declaration would silently change
        the other method.
        """
        reads = self.plugin.reads if self.plugin else self.method.reads
        for plugin in self.plugins:
            for setting in plugin.settings:
                if setting.name in reads and setting != BUILT_IN_OPTIONS.get(setting.name):
                    raise FieldError(
                        "model",
                        f"{plugin.name} and {self.model} define {setting.name} in different ways. "
                        "Rename it in your method, or search each model by itself.",
                    )

    @property
    def backbone_is_repository(self) -> bool:
        """Whether `backbone` is a Hugging Face name or a folder, and so brings its own weights."""
        return "/" in self.backbone

    @property
    def tunes_part_of_backbone(self) -> bool:
        """Whether `tuned_blocks` or `adapter` is set, to limit what is tuned of the backbone."""
        return self.tuned_blocks is not None or self.adapter != "none"

    @property
    def frozen_backbone(self) -> bool:
        """Whether nothing in the backbone is trained, not even an adapter."""
        return self.tuned_blocks == 0 or (self.freeze == "all" and not self.tunes_part_of_backbone)

    @property
    def has_adapters(self) -> bool:
        """Whether adapters are added to the backbone and trained."""
        return self.adapter != "none" and not self.frozen_backbone

    @property
    def uses_word_vectors(self) -> bool:
        """Whether the method, with these settings, reads the file `word_vectors`."""
        reads = self.read_by(self.model)
        if "baseline_dim" in reads and self.word_vectors is None:
            return False  # The baseline learns vectors of that width instead.
        if "word_vectors" not in reads:
            return False
        return "node_features" not in reads or self.node_features == "words"

    @property
    def uses_text_features(self) -> bool:
        """Whether the method, with these settings, needs the labels' features from a text tower."""
        reads = self.plugin.reads if self.plugin else self.method.reads
        if "text_encoder" not in reads:
            return False
        return "node_features" not in reads or self.node_features == "text"

    @property
    def text_tower_matches_backbone(self) -> bool:
        """Whether the text tower was trained together with the backbone."""
        return self.text_encoder in ("auto", self.backbone) and self.weights == "torchvision"

    @property
    def method(self) -> MethodSpec:
        """The registry's entry for `model`, which says what the method can do."""
        return PLUGIN_METHOD if self.plugin else METHODS[self.model]

    @property
    def towers_only(self) -> bool:
        """Whether the method only compares the outputs of one model's image and text towers."""
        return self.method.towers_only

    @property
    def takes_steps(self) -> bool:
        """Whether the method learns by gradient descent, and not in closed form or not at all."""
        return self.method.takes_steps

    @property
    def trains(self) -> bool:
        """Whether the method uses the training images at all."""
        return self.method.trains

    @property
    def plugin(self) -> Plugin | None:
        """The user's method that `model` names, or None if it names a built-in one."""
        return next((plugin for plugin in self.plugins if plugin.name == self.model), None)

    def with_frozen_backbone(self) -> Self:
        """Return a copy with a frozen backbone and no augmentation, so features can be cached."""
        return replace(self, freeze="all", tuned_blocks=None, adapter="none", augmentation="none")

    def without_other_plugins(self) -> "Settings":
        """Return a copy without the plug-ins that `model` does not name, and their settings."""
        cls = Settings.with_plugins((self.plugin,) if self.plugin else ())
        plugin_settings = {setting.name for plugin in self.plugins for setting in plugin.settings}
        unread = plugin_settings - self.read_by(self.model)
        values = {name: getattr(self, name) for name in cls.field_names() if name not in unread}
        return cls(**values)

    @classmethod
    @cache
    def read_by(cls, model: str) -> frozenset[str]:
        """Return the names of the settings that affect the training of a method.

        Args:
            model: A value of the setting `model`, either built in or one of this class's plug-ins.

        Returns:
            The common settings that the method does not ignore, and those that it declares or
            opts in to.
        """
        common = frozenset(Settings.field_names()) - METHOD_SETTINGS
        for plugin in cls.plugins:
            if plugin.name == model:
                return common.union(plugin.reads, (setting.name for setting in plugin.settings))
        return (common - METHODS[model].ignored_settings) | METHODS[model].reads

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the default value of every setting, by name."""
        return {name: getattr(cls, name) for name in cls.field_names()}

    @staticmethod
    def with_plugins(plugins: tuple[Plugin, ...]) -> type["Settings"]:
        """Return a class of settings that also knows some users' methods.

        Args:
            plugins: The methods. None of their code is run.

        Returns:
            A subclass whose `model` may name the plug-ins, and which has a field for each of their
            settings. Equal plug-ins give the same class, and no plug-ins give `Settings` itself.

        Raises:
            InputError: If a plug-in's setting has a name that is taken, or two plug-ins declare one
                name differently.
        """
        return _subclass_with(plugins) if plugins else Settings

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle cannot import a subclass that was made at run time, so it is made again.
        values = asdict(self) | {"text_features_file": self.text_features_file}
        return _unpickled, (self.plugins, values)


@cache
def _subclass_with(plugins: tuple[Plugin, ...]) -> type[Settings]:
    settings = _index_by_name(setting for plugin in plugins for setting in plugin.settings)
    # A plug-in may take the name of a built-in method's setting, as we may add such a setting after
    # the plug-in was stored.
    free_to_take = (*BUILT_IN_OPTIONS, *SETTINGS_NEWER_THAN_PLUGINS)
    _refuse_clashes(Settings, (name for name in settings if name not in free_to_take))
    model_type: Any = Literal[(*METHODS, *(plugin.name for plugin in plugins))]
    added_fields = [
        (setting.name, setting.annotation, option(setting.default, **setting.bounds))
        for setting in settings.values()
    ]
    return make_dataclass(
        "Settings",
        [("model", model_type, Settings.model), *added_fields],
        bases=(Settings,),
        namespace={"plugins": plugins},
        frozen=True,
        kw_only=True,
    )


def _unpickled(plugins: tuple[Plugin, ...], values: dict[str, Any]) -> Settings:
    return Settings.with_plugins(plugins)(**values)
