"""The settings that all methods share, joined by each method's own. See docs/settings.md."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, make_dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from protoprop.settings.built_in import built_in_methods
from protoprop.settings.fields import Checked, option
from protoprop.settings.own_method import OwnSetting, Plugin, options_of
from protoprop.support.errors import FieldError, InputError

World = Literal["closed", "open"]

BUILT_IN = built_in_methods()
# Each built-in method -> the settings that it reads, beside those that all methods share.
METHODS = {name: frozenset(method.reads) for name, method in BUILT_IN.items()}
METHOD_SETTINGS = frozenset().union(*METHODS.values())
# The settings that `Settings` checks against each other, and that decide which files are needed.
COUPLED = "model", "node_features", "word_vectors", "text_encoder", "prompt", "backbone", "weights"
# The augmentations with so few outcomes that a frozen part's features can be kept for each.
CACHEABLE = "none", "flip"

_FIELDS = ["{attribute}", "{object}"]
# The shared settings that some of our methods do not read. One that reads no tuning stays frozen.
_TUNING = {"freeze", "tuned_blocks", "adapter", "adapter_rank", "backbone_lr", "head_epochs"}
_TUNING |= {"compile"}
_POOLING = {"pooling", "pooled_blocks", "pooled_last"}
_EMBEDDING = {"backbone_dim", "image_mlp", "mlp_dropout"}
_STEPS = {"epochs", "batch_size", "lr", "weight_decay", "optimizer", "ema_decay", "schedule"}
_STEPS |= {"warmup", "augmentation", "eval_every", "drop_last"}
_TOWERS_ONLY = _TUNING | _POOLING | _EMBEDDING | {"feature_dropout"}
_UNREAD = {
    "csp": _TOWERS_ONLY,
    "zero_shot": _TOWERS_ONLY | _STEPS | {"precision"},
    "additive": _TUNING | _EMBEDDING | _STEPS | {"feature_dropout"},
    "crm": _EMBEDDING,
}
# Shared settings that came after plug-ins could be stored, which may have taken their names.
_SHADOWED = "drop_last", "feasibility", "head_epochs", "pooled_last", "prompt", "text_encoder"
# A plug-in's setting of such a name could not be told from a space's key or a table's column.
_RESERVED = frozenset(
    {"name", "data", "metric", "method", "seed", "budget", "trial", "state", "source", "error"}
    | {"run_cap", "max_hours", "finalists", "resources", "checkpoints", "faults", "seconds"}
)


def _by_name(settings: Iterable[OwnSetting]) -> dict[str, OwnSetting]:
    found: dict[str, OwnSetting] = {}
    for setting in settings:
        if found.setdefault(setting.name, setting) != setting:
            raise InputError(f"two methods define {setting.name} in different ways. Rename one.")
    return found


BUILT_IN_OPTIONS = _by_name(own for method in BUILT_IN.values() for own in options_of(method))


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
class Settings(Checked):
    """Every training setting, under one flat name: those below, and each method's `Options`.

    plugins: in a class that `extended` made, the further values of `model`.
    """

    plugins: ClassVar[tuple[Plugin, ...]] = ()

    model: str = "protoprop"

    backbone: str = "resnet18"
    weights: str = "torchvision"
    image_size: int | None = option(None, low=16, high=1024)
    freeze: Literal["none", "stage1", "stage2", "stage3", "all"] = "none"
    tuned_blocks: int | None = option(None, low=0)
    adapter: Literal["none", "lora", "ia3"] = "none"
    adapter_rank: int = option(16, low=1, high=1024)
    pooling: Literal["mean", "token", "token_mean", "token_mean_max"] = "mean"
    pooled_blocks: int = option(1, low=1, high=64)

    pooled_last: int | None = option(None, low=1, high=64)
    backbone_dim: int = option(512, low=1)
    image_mlp: bool = False
    feature_dropout: float = option(0.0, low=0, below=1)
    mlp_dropout: float = option(0.0, low=0, below=1)

    epochs: float = option(5.0, above=0)
    head_epochs: float = option(0.0, low=0)
    batch_size: int = option(256, low=2)
    drop_last: bool = True
    lr: float = option(5e-4, above=0)
    backbone_lr: float | None = option(None, above=0)
    weight_decay: float = option(5e-5, low=0)
    optimizer: Literal["adam", "adamw"] = "adam"
    ema_decay: float = option(0.0, low=0, below=1)
    schedule: Literal["constant", "cosine"] = "constant"
    warmup: float = option(0.1, low=0, high=1)
    augmentation: Literal["none", "flip", "shift", "flip_shift", "crop"] = "none"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    compile: bool = False

    eval_every: float | None = option(None, above=0)
    world: World = "closed"
    known_pairs: Literal["all", "seen", "listed"] = "all"
    topk: int = option(1, low=1)
    feasibility: Literal["auto", "none"] = "auto"

    # Shared code acts on these, for a method that has them in its `reads`.
    scales: int = option(1, low=1, high=3)
    patch_grid: int | None = option(None, low=1, high=1024)
    word_vectors: str | None = None
    node_features: Literal["prototypes", "words", "text"] = "prototypes"
    text_encoder: str = "auto"
    prompt: str = "a photo of {attribute} {object}"
    softmax_pairs: Literal["all", "seen"] = "all"
    label_smoothing: float = option(0.0, low=0, below=1)

    if TYPE_CHECKING:  # a type checker does not see the methods' options

        def __init__(self, **values: Any) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_redefined()
        if self._unread >= _TUNING:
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
        borrowed = self.plugin.reads if self.plugin else METHODS[self.model]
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
        reads = self.plugin.reads if self.plugin else METHODS[self.model]
        return "text_encoder" in reads and (
            "node_features" not in reads or self.node_features == "text"
        )

    @property
    def matching_towers(self) -> bool:
        """Whether the text tower was trained together with the backbone."""
        return self.text_encoder in ("auto", self.backbone) and self.weights == "torchvision"

    @property
    def towers_only(self) -> bool:
        return self._unread >= _TOWERS_ONLY

    @property
    def _unread(self) -> set[str]:
        return set() if self.plugin else _UNREAD.get(self.model, set())

    @property
    def takes_steps(self) -> bool:
        """Whether it learns by gradient descent, and is not solved or left as it was published."""
        return not self._unread >= _STEPS

    @property
    def trains(self) -> bool:
        return self.model != "zero_shot" or bool(self.plugin)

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
        return shared.difference(_UNREAD.get(model, ())) | METHODS[model]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: getattr(cls, name) for name in cls.field_names()}

    @staticmethod
    def extended(plugins: tuple[Plugin, ...]) -> type["Settings"]:
        """A class that also has these methods and their settings. It runs none of their code."""
        return _extended(plugins) if plugins else Settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.plugins, asdict(self))


@cache
def _extended(plugins: tuple[Plugin, ...]) -> type[Settings]:
    own = _by_name(setting for plugin in plugins for setting in plugin.settings)
    # A built-in method's name is free to take, as we may add one after a plug-in was stored.
    _refuse_clashes(Settings, (name for name in own if name not in (*BUILT_IN_OPTIONS, *_SHADOWED)))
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
