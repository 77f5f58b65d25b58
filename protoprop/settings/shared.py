"""The settings that belong to no single method. docs/settings.md describes each."""

from dataclasses import dataclass
from typing import Literal

from protoprop.settings.fields import ValidatedConfig, option

World = Literal["closed", "open"]

# The settings that `Settings` checks against each other, and that decide which files are needed.
COUPLED = "model", "node_features", "word_vectors", "text_encoder", "prompt", "backbone", "weights"
# The augmentations with so few outcomes that a frozen part's features can be kept for each.
CACHEABLE = "none", "flip"


# Sets of shared settings that some methods have no use for; see `MethodSpec`.
TUNING_SETTINGS = frozenset(
    {"freeze", "tuned_blocks", "adapter", "adapter_rank", "backbone_lr", "head_epochs", "compile"}
)
POOLING_SETTINGS = frozenset({"pooling", "pooled_blocks", "pooled_last"})
EMBEDDING_SETTINGS = frozenset({"backbone_dim", "image_mlp", "mlp_dropout"})
STEP_SETTINGS = frozenset(
    {"epochs", "batch_size", "lr", "weight_decay", "optimizer", "ema_decay", "schedule"}
    | {"warmup", "augmentation", "eval_every", "drop_last"}
)


@dataclass(frozen=True, kw_only=True)
class SharedSettings(ValidatedConfig):
    """The settings of the backbone, the image embedding, training and validation."""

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

    # Opt-in settings: shared code acts on these for a method that has them in its `reads`.
    scales: int = option(1, low=1, high=3)
    patch_grid: int | None = option(None, low=1, high=1024)
    word_vectors: str | None = None
    node_features: Literal["prototypes", "words", "text"] = "prototypes"
    text_encoder: str = "auto"
    prompt: str = "a photo of {attribute} {object}"
    softmax_pairs: Literal["all", "seen"] = "all"
    label_smoothing: float = option(0.0, low=0, below=1)
