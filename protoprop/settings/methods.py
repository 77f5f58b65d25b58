"""The built-in methods: each one's settings, and the registry that says what each can do.

Nothing here imports torch, so reading a space or a journal does not wait for it.

To give a method a setting, add an annotated attribute to its options class, and describe it under
`Args:` in that class's docstring, from which the manual's reference is generated. Spaces, `--set`,
the report and mypy then know it. Stored runs take its default, so choose one that changes nothing.

A new method needs an options class and an entry in `METHODS` here, and its model in
`protoprop/methods/baselines/`. To use another method's setting, inherit from the class that
declares it. "Adding a baseline" in docs/development.md has the whole checklist.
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
        """Return the names of the settings that the method reads, besides the common ones."""
        return frozenset(cls.reads).union(setting_names(cls, ignoring=SharedSettings))


class GraphSizeOptions(MethodOptions):
    """The size of a graph network over attributes, objects and pairs.

    Args:
        graph_layers: The number of graph convolution layers.
        graph_hidden_dim: The width of the graph's hidden layers, at most 32,768 in a space. It is
            unused with one layer.
    """

    graph_layers: int = option(2, low=1, high=3)
    graph_hidden_dim: int = option(512, low=1)


class GraphClassifierOptions(GraphSizeOptions):
    """The settings of a graph network whose outputs score the pairs.

    Args:
        graph_bias: Whether each graph layer has a bias, as in the code of ProtoProp's authors.
        graph_dropout: The dropout rate between the graph's layers.
        temperature: The number by which the graph's pair scores are divided.
    """

    graph_bias: bool = False
    graph_dropout: float = option(0.0, low=0, below=1)
    temperature: float = option(1.0, above=0)


class ProtoPropOptions(GraphClassifierOptions):
    """The settings of `protoprop`.

    The loss is the composition cross-entropy plus the mean of the attribute head's and the object
    head's losses: cross-entropy, Clst, Sep (for objects only) and HSIC. A pair whose attribute or
    object never occurs in training has no edges in the graph.

    The defaults follow the paper's equations and its choices for AO-CLEVr. Where the authors' code
    differs from the paper, a setting offers the code's way too.

    Args:
        prototype_dim: The width of the prototypes, at most 32,768 in a space. Each head projects
            the feature map to it with a 1×1 convolution, ReLU and batch norm.
        prototype_init: The standard deviation of normally distributed initial prototypes. With
            None, they start uniform in [0, 1).
        similarity: The similarity of a patch and a prototype: `dot`, `cosine`, or `l2`, which is
            the negative squared distance.
        class_score: A head's score for a class: the similarity of the best patch (`max`), or of the
            softmax-pooled patch (`pooled`), as in the authors' code.
        head_weight: The weight with which the heads' log-probabilities are added to a pair's score,
            outside training. It needs `prototype_losses`.
        graph_activation: The activation between the graph's layers, `none` or `relu`.
        graph_primitive_edges: Whether the graph also joins each pair's attribute directly to its
            object, as in the authors' code.
        pair_constants: With `crm`, each pair's score gets the constant of that method's second
            step. It costs a pass over the training images at each validation.
        prototype_losses: Whether the heads' losses are used. If false, only the composition
            cross-entropy is left.
        lambda_composition: The weight of the composition cross-entropy.
        lambda_hsic: The weight of the independence loss (eq. 3), or 0 to turn it off. That is the
            normalised HSIC between the pooled patch of an image's true class and the other head's
            label.
        lambda_clst: The weight of the cluster cost Clst (eq. 2), which draws a patch of each image
            to its class's prototype, or 0 to turn it off.
        lambda_sep: The weight of the separation cost Sep (eq. 2), which pushes an image's patches
            away from other objects' prototypes, or 0 to turn it off.
        hsic_kernel: HSIC's kernel on the pooled patches, `gaussian` or `linear`.
        hsic_bandwidth: With `median`, the Gaussian kernel's σ is the batch's median distance. With
            `median_squared`, as in the authors' code, σ² is twice the square of the median squared
            distance, which makes the kernel almost linear.
        hsic_warmup: The fraction of the training over which HSIC's weight rises linearly from 0.
        cluster_metric: What Clst and Sep are computed on: squared distances (`l2`, eq. 2), `dot`
            products, or the pooled scores (`score`), as in the authors' code. Only with `score` do
            they have a floor; with the others, a `lambda_sep` above `lambda_clst` can drive the
            loss down for ever.
    """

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
    """The settings that the two linear heads, `additive` and `crm`, share.

    Args:
        patch_features: Whether the head also reads the first of the `scales` feature maps, patch by
            patch, which tells it where things are. Use it with `patch_grid`, to keep that map
            small.
        prior_weight: The weight of a seen pair's log prior, which says how common it is in
            training, in that pair's score.
    """

    reads: ClassVar[Set[str]] = frozenset({"scales", "patch_grid"})

    patch_features: bool = False
    prior_weight: float = option(1.0, low=0)


class AdditiveOptions(LinearHeadOptions):
    """The settings of `additive`.

    It is solved in closed form on a frozen backbone, so of the settings of the image embedding and
    of training it reads only `precision`.

    Args:
        ridge: The regularisation of the covariance matrix. It adds this many images' scatter to the
            diagonal, spread evenly over the dimensions.
    """

    ridge: float = option(0.5, low=1e-3)


class CrmOptions(LinearHeadOptions):
    """The settings of `crm`, which reads only `feature_dropout` of the image embedding's."""

    reads = LinearHeadOptions.reads | {"label_smoothing"}


class BaselineOptions(MethodOptions):
    """The settings of every baseline that has a vector for each attribute and object.

    Args:
        baseline_dim: The width of the labels' vectors if they are not word vectors and, except in
            `tmn`, of the space in which images and pairs are compared. A space file allows at most
            32,768.
    """

    reads: ClassVar[Set[str]] = frozenset({"word_vectors"})

    baseline_dim: int = option(300, low=1)


class HiddenLayerOptions(BaselineOptions):
    """The settings of a baseline that has hidden layers.

    Args:
        baseline_hidden_dim: The width of the hidden layers of the baseline's MLPs, at most 32,768
            in a space.
    """

    baseline_hidden_dim: int = option(768, low=1)


class HiddenDropoutOptions(HiddenLayerOptions):
    """The settings of a baseline whose hidden layers have dropout.

    Args:
        baseline_dropout: The dropout rate in the baseline's MLP on the image and, for `cge_full`,
            between the graph's layers.
    """

    baseline_dropout: float = option(0.5, low=0, below=1)


class TripletOptions(BaselineOptions):
    """The settings of a baseline that has a triplet loss.

    Args:
        triplet_margin: The triplet loss's margin, on distances or, for `causal`, on squared
            distances.
    """

    triplet_margin: float = option(0.5, above=0)


class AttOpOptions(TripletOptions):
    """The settings of `attop`.

    Args:
        attop_auxiliary: The weight of the auxiliary loss, by which a composed pair must reveal its
            attribute and its object.
        attop_inverse: The weight of the inverse loss, by which an image with its attribute undone
            and another applied must be near that other pair.
        attop_commutative: The weight of the commutative loss, by which the order of two attributes
            must not matter.
    """

    attop_auxiliary: float = option(1.0, low=0)
    attop_inverse: float = option(1.0, low=0)
    attop_commutative: float = option(1.0, low=0)


class CausalOptions(HiddenLayerOptions, TripletOptions):
    """The settings of `causal`, which takes no word vectors.

    Args:
        causal_triplet: The weight of the generated image's triplet loss. The attribute's and the
            object's triplet losses have weight 1.
        causal_invertibility: The weight of the invertibility loss, by which a prototype and an
            image generated from it must still reveal their label.
        causal_independence: The weight of the independence loss, which is conditional HSIC with
            linear kernels and no normalisation.
    """

    reads = frozenset()

    causal_triplet: float = option(1.0, low=0)
    causal_invertibility: float = option(1.0, low=0)
    causal_independence: float = option(1.0, low=0)


class CgeOptions(GraphClassifierOptions):
    """The settings of `cge`, which needs `word_vectors`."""

    reads = frozenset({"word_vectors", "label_smoothing"})


class FullCgeOptions(HiddenDropoutOptions, GraphSizeOptions):
    """The settings of `cge_full`."""

    reads = BaselineOptions.reads | {"label_smoothing"}


class CompCosOptions(HiddenDropoutOptions):
    """The settings of `compcos`.

    Args:
        compcos_temperature: The number by which the cosines between images and pairs are divided.
    """

    reads = BaselineOptions.reads | {"label_smoothing"}

    compcos_temperature: float = option(0.02, above=0)


class CspOptions(MethodOptions):
    """The settings of `csp`, whose backbone and text tower are always frozen.

    Args:
        csp_dropout: The dropout rate on the attributes' learned tokens.
    """

    reads = frozenset({"text_encoder", "prompt"})

    csp_dropout: float = option(0.3, low=0, below=1)


class IndependentOptions(MethodOptions):
    """The settings of `independent`."""

    reads = frozenset({"label_smoothing"})


class LePlusOptions(HiddenLayerOptions, TripletOptions):
    """The settings of `le_plus`."""


class SymNetOptions(HiddenLayerOptions, TripletOptions):
    """The settings of `symnet`.

    Args:
        symnet_symmetry: The weight of the symmetry loss, by which an image must barely move when an
            attribute that it has is added, or one that it lacks is removed.
        symnet_axioms: The weight of the losses for the group axioms: closure, invertibility and
            commutativity.
        symnet_object: The weight of the object classifier's loss. The attribute classifier's has
            weight 1.
        symnet_triplet: The weight of the triplet loss on how far an image moves.
        symnet_sharpness: The inverse temperature that multiplies the relative moving distance
            before the sigmoid. It changes the scores, but not the training.
    """

    symnet_symmetry: float = option(0.01, low=0)
    symnet_axioms: float = option(0.03, low=0)
    symnet_object: float = option(0.5, low=0)
    symnet_triplet: float = option(0.5, low=0)
    symnet_sharpness: float = option(1.0, above=0)


class TmnOptions(BaselineOptions):
    """The settings of `tmn`.

    Args:
        tmn_layers: The number of layers of modules.
        tmn_modules: The number of modules in each layer.
        tmn_module_dim: The width of each module.
        tmn_negatives: The largest number of seen pairs that a step samples as negatives. A step's
            cost grows with it.
    """

    tmn_layers: int = option(2, low=2, high=8)
    tmn_modules: int = option(24, low=2, high=256)
    tmn_module_dim: int = option(16, low=1, high=1024)
    tmn_negatives: int = option(600, low=1)


class ZeroShotOptions(MethodOptions):
    """The settings of `zero_shot`, which reads none that only training uses."""

    reads = frozenset({"text_encoder", "prompt"})


@dataclass(frozen=True)
class MethodSpec:
    """What a search needs to know of a method without importing it.

    Args:
        model: Its model, as `module:Class` under `protoprop.methods`.
        options: Its options class.
        trains: Whether it uses the training images at all.
        takes_steps: Whether it learns by gradient descent. If not, it is solved in closed form or
            used as it was published.
        tunes_backbone: Whether it can train the backbone, which is otherwise always frozen.
        towers_only: Whether it only compares the outputs of one model's image and text towers.
        trains_through_text_tower: Whether each step runs the text tower, which is slow and large.
        linear_head: Whether its head is one linear layer, which makes its steps cheap.
        ignores: The shared settings that it does not read, besides those that the above imply.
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
        """The names of the settings that the method reads, besides the common ones."""
        return self.options.method_settings()

    @property
    def ignored_settings(self) -> frozenset[str]:
        """The names of all the shared settings that have no effect on the method."""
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

# This is the registry of built-in methods, whose keys are values of the setting `model`.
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

# These settings are read by only some methods. All other settings are the common ones.
METHOD_SETTINGS = frozenset().union(*(method.reads for method in METHODS.values()))
