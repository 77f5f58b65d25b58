"""`Settings`: the shared settings and every method's, under flat names as files hold them."""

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

_FIELDS = ["{attribute}", "{object}"]
# A plug-in's setting of such a name could not be told from a space's key or a table's column.
_RESERVED = frozenset(
    {"name", "data", "metric", "method", "seed", "budget", "trial", "state", "source", "error"}
    | {"run_cap", "max_hours", "finalists", "resources", "checkpoints", "faults", "seconds"}
)


def _by_name(settings: Iterable[SettingSpec]) -> dict[str, SettingSpec]:
    found: dict[str, SettingSpec] = {}
    for setting in settings:
        if found.setdefault(setting.name, setting) != setting:
            raise InputError(f"two methods define {setting.name} in different ways. Rename one.")
    return found


BUILT_IN_OPTIONS = _by_name(
    setting for method in METHODS.values() for setting in settings_in(method.options)
)


def _refuse_clashes(cls: type, names: Iterable[str]) -> None:
    for name in names:
        if hasattr(cls, name) or name in _RESERVED:
            raise InputError(f"the setting {name} clashes with one of ours. Rename it.")


def _with_built_in_options(cls: Any) -> Any:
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
    """Every training setting, under one flat name: the shared ones, and each method's own.

    Attributes:
        plugins: In a class that `extended` made, the further values of `model`.
        text_features_file: The labels' text features, if a driver has computed them for this
            training. It is not a setting, and no file stores it.
    """

    plugins: ClassVar[tuple[Plugin, ...]] = ()
    if TYPE_CHECKING:  # mypy does not let an InitVar be read
        text_features_file: str | None = None
    else:
        text_features_file: InitVar[str | None] = None

    if TYPE_CHECKING:  # a type checker does not see the methods' options

        def __init__(self, **values: Any) -> None: ...

    def __post_init__(self, text_features_file: str | None = None) -> None:  # noqa: RUF033
        super().__post_init__()
        if text_features_file:  # `dataclasses.replace` then carries it over
            object.__setattr__(self, "text_features_file", text_features_file)
        self._refuse_redefined()
        if not self.method.tunes_backbone:
            for name, value in ("freeze", "all"), ("tuned_blocks", None), ("adapter", "none"):
                object.__setattr__(self, name, value)
        if self.uses_text and self.matching_towers and self.pooling == "mean":
            object.__setattr__(self, "pooling", "token_mean")  # texts are compared with the token
        if self.uses_text and sorted(re.findall(r"\{.*?\}|[{}]", self.prompt)) != _FIELDS:
            raise FieldError(
                "prompt",
                f"prompt cannot be {self.prompt!r}. It needs {' and '.join(_FIELDS)}, once each, "
                "and no other braces.",
            )
        if self.uses_words and self.word_vectors is None:
            raise FieldError(
                "word_vectors",
                f"model: {self.model} needs word vectors with these settings. "
                "Set word_vectors to a word2vec, GloVe or fastText file.",
            )
        named = self.backbone == "resnet18" or self.from_repository
        if self.weights == "torchvision" and not named:
            raise FieldError(
                "weights",
                f"weights: torchvision fits only resnet18, not {self.backbone!r}. "
                "Set weights to hf:<repo>, a file or none. If it is a folder, write "
                f"./{self.backbone}.",
            )

    def _refuse_redefined(self) -> None:
        """A name has one type and default, so a plug-in's would change another method unasked."""
        borrowed = self.plugin.reads if self.plugin else self.method.reads
        for plugin in self.plugins:
            for own in plugin.settings:
                if own.name in borrowed and own != BUILT_IN_OPTIONS.get(own.name):
                    raise FieldError(
                        "model",
                        f"{plugin.name} and {self.model} define {own.name} in different ways. "
                        "Rename it in your method, or search each model by itself.",
                    )

    @property
    def from_repository(self) -> bool:
        """Whether `backbone` is a Hugging Face name or a folder, and so brings its own weights."""
        return "/" in self.backbone

    @property
    def tunes_part(self) -> bool:
        return self.tuned_blocks is not None or self.adapter != "none"

    @property
    def frozen_backbone(self) -> bool:
        return self.tuned_blocks == 0 or (self.freeze == "all" and not self.tunes_part)

    @property
    def has_adapters(self) -> bool:
        return self.adapter != "none" and not self.frozen_backbone

    @property
    def uses_words(self) -> bool:
        reads = self.read_by(self.model)
        if "baseline_dim" in reads and self.word_vectors is None:
            return False  # it learns vectors of that width
        optional = "node_features" in reads
        return "word_vectors" in reads and (not optional or self.node_features == "words")

    @property
    def uses_text(self) -> bool:
        reads = self.plugin.reads if self.plugin else self.method.reads
        return "text_encoder" in reads and (
            "node_features" not in reads or self.node_features == "text"
        )

    @property
    def matching_towers(self) -> bool:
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
        """Whether it learns by gradient descent, and is not solved or left as it was published."""
        return self.method.takes_steps

    @property
    def trains(self) -> bool:
        """Whether the method uses the training images at all."""
        return self.method.trains

    @property
    def plugin(self) -> Plugin | None:
        return next((plugin for plugin in self.plugins if plugin.name == self.model), None)

    def with_frozen_backbone(self) -> Self:
        """Return the same training on cached features of the backbone as it was published."""
        return replace(self, freeze="all", tuned_blocks=None, adapter="none", augmentation="none")

    def alone(self) -> "Settings":
        """Without the plug-ins that it does not use, and their settings."""
        cls = Settings.extended((self.plugin,) if self.plugin else ())
        foreign = {own.name for p in self.plugins for own in p.settings} - self.read_by(self.model)
        return cls(
            **{name: getattr(self, name) for name in cls.field_names() if name not in foreign}
        )

    @classmethod
    @cache
    def read_by(cls, model: str) -> frozenset[str]:
        """The settings that change a training of `model`."""
        shared = frozenset(Settings.field_names()) - METHOD_SETTINGS
        for plugin in cls.plugins:
            if plugin.name == model:
                return shared.union(plugin.reads, (own.name for own in plugin.settings))
        return (shared - METHODS[model].ignored_settings) | METHODS[model].reads

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: getattr(cls, name) for name in cls.field_names()}

    @staticmethod
    def extended(plugins: tuple[Plugin, ...]) -> type["Settings"]:
        """A class that also has these methods and their settings. It runs none of their code."""
        return _extended(plugins) if plugins else Settings

    def __reduce__(self) -> tuple[Any, ...]:
        values = asdict(self) | {"text_features_file": self.text_features_file}
        return _unpickled, (self.plugins, values)


@cache
def _extended(plugins: tuple[Plugin, ...]) -> type[Settings]:
    own = _by_name(setting for plugin in plugins for setting in plugin.settings)
    # A built-in method's name is free to take, as we may add one after a plug-in was stored.
    _refuse_clashes(
        Settings,
        (name for name in own if name not in (*BUILT_IN_OPTIONS, *SETTINGS_NEWER_THAN_PLUGINS)),
    )
    models: Any = Literal[(*METHODS, *(plugin.name for plugin in plugins))]
    added = [(s.name, s.annotation, option(s.default, **s.bounds)) for s in own.values()]
    return make_dataclass(
        "Settings",
        [("model", models, Settings.model), *added],
        bases=(Settings,),
        namespace={"plugins": plugins},
        frozen=True,
        kw_only=True,
    )


def _unpickled(plugins: tuple[Plugin, ...], values: dict[str, Any]) -> Settings:
    return Settings.extended(plugins)(**values)
