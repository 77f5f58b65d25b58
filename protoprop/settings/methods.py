"""The built-in methods: each one's settings, and the registry that says what each can do.

Nothing here imports torch, so reading a space or a journal does not wait for it.

To give a method a setting, add an annotated attribute to its options class. Spaces, `--set`, the
report and mypy then know it. Stored runs take its default, so choose one that changes nothing.

To add a method:
1. Write its options class below. To use a setting of another method, inherit from the class that
   declares it.
2. Add its entry to `METHODS`, at the end of this file.
3. Write its model in `protoprop/methods/baselines/`, with the annotation `settings: YourOptions`.
"""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from protoprop.settings.fields import option, setting_names
from protoprop.settings.shared import (
    EMBEDDING_SETTINGS,
    POOLING_SETTINGS,
    STEP_SETTINGS,
    TUNING_SETTINGS,
    SharedSettings,
)


class MethodOptions(SharedSettings):
    """The settings that one method may read, which is the type of its model's `settings`.

    Each annotated attribute of a subclass is a setting, unless it is a `ClassVar` or `Final`. These
    classes are only declarations: a model is given a `Settings`, which has the fields of them all.

    Attributes:
        reads: The opt-in settings, from the end of `SharedSettings`, that apply to the method.
    """

    reads: ClassVar[Set[str]] = frozenset()

    @classmethod
    def method_settings(cls) -> frozenset[str]:
        """Return the names of the settings that it reads, beside those of all methods."""
        return frozenset(cls.reads).union(setting_names(cls, ignoring=SharedSettings))


class GraphSizeOptions(MethodOptions):
    """The size of a graph network over attributes, objects and pairs."""

    graph_layers: int = option(2, low=1, high=3)
    graph_hidden_dim: int = option(512, low=1)


class GraphClassifierOptions(GraphSizeOptions):
    """The settings of a graph network whose outputs score the pairs."""

    graph_bias: bool = False
    graph_dropout: float = option(0.0, low=0, below=1)
    temperature: float = option(1.0, above=0)


class ProtoPropOptions(GraphClassifierOptions):
    """The settings of `protoprop`."""

    reads = frozenset(
        {"softmax_pairs", "label_smoothing", "scales", "patch_grid"}
        | {"node_features", "word_vectors", "text_encoder", "prompt"}
    )

    prototype_dim: int = option(256, low=1)
    prototype_init: float | None = option(None, above=0)
    similarity: Literal["dot", "cosine", "l2"] = "dot"
    class_score: Literal["max", "pooled"] = "max"
    head_weight: float = option(0.0, low=0)

    graph_activation: Literal["none", "relu"] = "none"
    graph_primitive_edges: bool = False
    pair_constants: Literal["none", "crm"] = "none"

    prototype_losses: bool = True
    lambda_composition: float = option(1.0, above=0)
    lambda_hsic: float = option(10.0, low=0)
    lambda_clst: float = option(0.01, low=0)
    lambda_sep: float = option(0.01, low=0)
    hsic_kernel: Literal["gaussian", "linear"] = "gaussian"
    hsic_bandwidth: Literal["median", "median_squared"] = "median"
    hsic_warmup: float = option(0.0, low=0, high=1)
    cluster_metric: Literal["l2", "dot", "score"] = "l2"


class LinearHeadOptions(MethodOptions):
    """The settings that the two linear heads share."""

    reads: ClassVar[Set[str]] = frozenset({"scales", "patch_grid"})

    patch_features: bool = False
    prior_weight: float = option(1.0, low=0)


class AdditiveOptions(LinearHeadOptions):
    """The settings of `additive`."""

    ridge: float = option(0.5, low=1e-3)


class CrmOptions(LinearHeadOptions):
    """The settings of `crm`."""

    reads = LinearHeadOptions.reads | {"label_smoothing"}


class BaselineOptions(MethodOptions):
    """The settings of every baseline that has a vector for each attribute and object."""

    reads: ClassVar[Set[str]] = frozenset({"word_vectors"})

    baseline_dim: int = option(300, low=1)


class HiddenLayerOptions(BaselineOptions):
    """The settings of a baseline that has hidden layers."""

    baseline_hidden_dim: int = option(768, low=1)


class HiddenDropoutOptions(HiddenLayerOptions):
    """The settings of a baseline whose hidden layers have dropout."""

    baseline_dropout: float = option(0.5, low=0, below=1)


class TripletOptions(BaselineOptions):
    """The settings of a baseline that has a triplet loss."""

    triplet_margin: float = option(0.5, above=0)


class AttOpOptions(TripletOptions):
    """The settings of `attop`."""

    attop_auxiliary: float = option(1.0, low=0)
    attop_inverse: float = option(1.0, low=0)
    attop_commutative: float = option(1.0, low=0)


class CausalOptions(HiddenLayerOptions, TripletOptions):
    """The settings of `causal`, which takes no word vectors."""

    reads = frozenset()

    causal_triplet: float = option(1.0, low=0)
    causal_invertibility: float = option(1.0, low=0)
    causal_independence: float = option(1.0, low=0)


class CgeOptions(GraphClassifierOptions):
    """The settings of `cge`."""

    reads = frozenset({"word_vectors", "label_smoothing"})


class FullCgeOptions(HiddenDropoutOptions, GraphSizeOptions):
    """The settings of `cge_full`."""

    reads = BaselineOptions.reads | {"label_smoothing"}


class CompCosOptions(HiddenDropoutOptions):
    """The settings of `compcos`."""

    reads = BaselineOptions.reads | {"label_smoothing"}

    compcos_temperature: float = option(0.02, above=0)


class CspOptions(MethodOptions):
    """The settings of `csp`."""

    reads = frozenset({"text_encoder", "prompt"})

    csp_dropout: float = option(0.3, low=0, below=1)


class IndependentOptions(MethodOptions):
    """The settings of `independent`."""

    reads = frozenset({"label_smoothing"})


class LePlusOptions(HiddenLayerOptions, TripletOptions):
    """The settings of `le_plus`."""


class SymNetOptions(HiddenLayerOptions, TripletOptions):
    """The settings of `symnet`."""

    symnet_symmetry: float = option(0.01, low=0)
    symnet_axioms: float = option(0.03, low=0)
    symnet_object: float = option(0.5, low=0)
    symnet_triplet: float = option(0.5, low=0)
    symnet_sharpness: float = option(1.0, above=0)


class TmnOptions(BaselineOptions):
    """The settings of `tmn`."""

    tmn_layers: int = option(2, low=2, high=8)
    tmn_modules: int = option(24, low=2, high=256)
    tmn_module_dim: int = option(16, low=1, high=1024)
    tmn_negatives: int = option(600, low=1)


class ZeroShotOptions(MethodOptions):
    """The settings of `zero_shot`."""

    reads = frozenset({"text_encoder", "prompt"})


@dataclass(frozen=True)
class MethodSpec:
    """What a search needs to know of a method without importing it.

    Args:
        model: Its model, as `module:Class` under `protoprop.methods`.
        options: Its options class.
        trains: Whether it uses the training images at all.
        takes_steps: Whether it learns by gradient descent, and is not solved or left as published.
        tunes_backbone: Whether it can train the backbone, which is otherwise always frozen.
        towers_only: Whether it only compares the outputs of one model's image and text towers.
        trains_through_text_tower: Whether each step runs the text tower, which is slow and large.
        linear_head: Whether its head is one linear layer, which makes its steps cheap.
        ignores: The shared settings that it does not read, beside those that the above imply.
    """

    model: str
    options: type[MethodOptions]
    trains: bool = True
    takes_steps: bool = True
    tunes_backbone: bool = True
    towers_only: bool = False
    trains_through_text_tower: bool = False
    linear_head: bool = False
    ignores: frozenset[str] = frozenset()

    @cached_property
    def reads(self) -> frozenset[str]:
        """The settings that it reads, beside those of all methods."""
        return self.options.method_settings()

    @property
    def ignored_settings(self) -> frozenset[str]:
        """All the shared settings that have no effect on it."""
        ignored = self.ignores
        if not self.takes_steps:
            ignored |= STEP_SETTINGS
        if not self.tunes_backbone:
            ignored |= TUNING_SETTINGS
        if self.towers_only:
            ignored |= POOLING_SETTINGS | EMBEDDING_SETTINGS | {"feature_dropout"}
        return ignored


# A user's method is trained in the usual way. Its `Plugin` has its code and its settings.
PLUGIN_METHOD = MethodSpec("", MethodOptions)

# The built-in values of the setting `model`.
METHODS = {
    "protoprop": MethodSpec("protoprop.model:ProtoProp", ProtoPropOptions),
    "additive": MethodSpec(
        "baselines.additive:Additive",
        AdditiveOptions,
        takes_steps=False,
        tunes_backbone=False,
        linear_head=True,
        ignores=EMBEDDING_SETTINGS | {"feature_dropout"},
    ),
    "attop": MethodSpec("baselines.attop:AttributeOperators", AttOpOptions),
    "causal": MethodSpec("baselines.causal:Causal", CausalOptions),
    "cge": MethodSpec("baselines.cge:Cge", CgeOptions),
    "cge_full": MethodSpec("baselines.cge:FullCge", FullCgeOptions),
    "compcos": MethodSpec("baselines.compcos:CompCos", CompCosOptions),
    "crm": MethodSpec(
        "baselines.crm:Crm", CrmOptions, linear_head=True, ignores=EMBEDDING_SETTINGS
    ),
    "csp": MethodSpec(
        "baselines.csp:CSP",
        CspOptions,
        tunes_backbone=False,
        towers_only=True,
        trains_through_text_tower=True,
    ),
    "independent": MethodSpec("baselines.independent:Independent", IndependentOptions),
    "le_plus": MethodSpec("baselines.le_plus:LabelEmbedPlus", LePlusOptions),
    "symnet": MethodSpec("baselines.symnet:SymNet", SymNetOptions),
    "tmn": MethodSpec("baselines.tmn:ModularNetwork", TmnOptions),
    "zero_shot": MethodSpec(
        "baselines.zero_shot:ZeroShot",
        ZeroShotOptions,
        trains=False,
        takes_steps=False,
        tunes_backbone=False,
        towers_only=True,
        ignores=frozenset({"precision"}),
    ),
}

# The settings that only some methods read.
METHOD_SETTINGS = frozenset().union(*(method.reads for method in METHODS.values()))
