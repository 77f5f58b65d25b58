"""The settings that belong to no single method."""

from dataclasses import dataclass
from typing import Literal

from protoprop.settings.fields import ValidatedConfig, option

World = Literal["closed", "open"]

# `Settings` checks these against each other, and they decide which files a training needs.
COUPLED_SETTINGS = (
    "model",
    "node_features",
    "word_vectors",
    "text_encoder",
    "prompt",
    "backbone",
    "weights",
)
# These augmentations have so few outcomes that frozen features can be cached for each outcome.
CACHEABLE_AUGMENTATIONS = "none", "flip"

# Some methods have no use for one or more of these sets of shared settings. See `MethodSpec`.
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
    """The settings of the backbone, the image embedding, training and validation.

    Those up to `feasibility` apply to every method, except where its `MethodSpec` ignores them.
    Those from `scales` on are opt-in: they apply to a method that lists them in its `reads`.

    Args:
        model: The method, which is `protoprop` or a baseline: `independent`, `additive`, `crm`,
            `le_plus`, `attop`, `tmn`, `symnet`, `causal`, `compcos`, `cge`, `cge_full`, `zero_shot`
            or `csp`. A method of your own is `FILE.py:Class`, or the name of its entry point.
        backbone: The network that turns an image into features: `resnet18`, `small`, a timm name, a
            Hugging Face name or a folder. `small` has four 3×3 convolutions of stride 2 and 16 to
            128 channels, and is meant for CPUs.
        weights: The backbone's initial weights: `torchvision`, `hf:<repo>`, a file, a folder or
            `none`; weights that cannot be fetched or do not fit are an error. `torchvision` means
            IMAGENET1K_V1 for `resnet18`, and a Hugging Face name's or folder's own weights.
        image_size: The model's input size in pixels, which overrides `data.image_size` so that it
            can be searched. Each size has its own feature cache, and models of different sizes can
            be combined only if `data.decode_size` is set.
        freeze: How much of the backbone is frozen, with its batch statistics: `none`, `all`, or up
            to `stage1`, `stage2` or `stage3`. Stages can be named for `resnet18`, `small` and
            four-stage networks from the transformers library, but not for timm models or plain
            vision transformers.
        tuned_blocks: The number of the backbone's last blocks, or of a ResNet's stages, that are
            fine-tuned, where 0 freezes all. Unless it is None, it overrides `freeze`.
        adapter: With `lora` or `ia3`, the backbone keeps its weights, and adapters are trained on
            the linear layers and ungrouped convolutions of the blocks that would be tuned, or with
            `freeze: all` of every block. The stored model has them merged in.
        adapter_rank: The rank of LoRA's adapters, which is also its alpha.
        pooling: How a block's output becomes one vector: the `mean` of its map, the network's
            `token` (its class token or attention pooling, or else the mean), or several
            concatenated, as `token_mean` or `token_mean_max`. For a method that uses the backbone's
            own text tower, `mean` becomes `token_mean`, as texts are compared with the token.
        pooled_blocks: The number of blocks, or of a ResNet's stages, whose pooled outputs are
            concatenated, evenly spaced up to the last: 3 of 12 are blocks 4, 8 and 12. Earlier
            blocks keep more colour and texture, and in SigLIP and timm models their `token` is the
            mean.
        pooled_last: The number of the pooled blocks that the model reads, counted from the deepest,
            or None for all. Unlike `pooled_blocks`, changing it needs no other feature cache.
        backbone_dim: The width of the image embedding, at most 32,768 in a space. If it differs
            from the pooled vector's, that vector passes through a linear layer, ReLU and batch
            norm.
        image_mlp: Whether the image embedding is instead an MLP on the pooled vector:
            standardisation, dropout, a linear layer, layer norm, GELU and dropout.
        feature_dropout: The dropout rate on the standardised features, before the image MLP's
            linear layer. It needs `image_mlp`, except in `crm`, which always applies it.
        mlp_dropout: The dropout rate at the end of the image MLP. It needs `image_mlp`.
        epochs: The length of the training in epochs, which may be fractional. A space allows up to
            100,000 epochs and 1,000,000 validations.
        head_epochs: The number of epochs for which the rest of the model first trains on frozen
            features, before the backbone is fine-tuned (Kumar et al., 2022). Batch normalisation
            then keeps its pretrained statistics. It has no effect if the backbone is wholly frozen.
        batch_size: The number of images in a training batch. A space may give `auto`, which chooses
            from 16 to 128 by the number of images.
        drop_last: Whether only whole batches are used, so that each epoch leaves out a few other
            images. If false, a last partial batch of two images or more is trained on too, as in
            the code of ProtoProp's authors.
        lr: The learning rate, or its peak under the `cosine` schedule.
        backbone_lr: The learning rate of the backbone's trained parameters, or None for `lr`.
        weight_decay: The optimiser's weight decay, on all trained parameters.
        optimizer: The optimiser: `adam`, or `adamw`, whose weight decay is decoupled.
        ema_decay: The decay, at each step, of an exponential moving average (EMA) of the weights
            and batch statistics. If it is above 0, that average is what is validated and stored.
        schedule: The learning rate schedule: `constant`, or a `cosine` decay after a linear
            warm-up.
        warmup: The fraction of the training over which the learning rate rises, under the `cosine`
            schedule.
        augmentation: The augmentation of training images: `none`, a horizontal `flip`, a `shift` by
            up to a twelfth of the image size, `flip_shift`, or `crop`. `crop` is the benchmarks'
            random resized crop and flip, taken from a copy of the whole image at 8/7 of the image
            size.
        precision: The type in which the backbone computes in training, where `auto` is bfloat16 on
            GPUs from Ampere on, float16 on Volta and Turing, and otherwise float32; heads, losses
            and evaluation are always float32, as are cached training features unless `bfloat16` is
            named. On a CPU, `bfloat16` pays only with bfloat16 instructions, so a space may give
            `fastest`, which is `bfloat16` if the search starts on a CPU that has them, and
            otherwise `auto`.
        compile: Whether the backbone is compiled with `torch.compile`. Each trial pays for the
            compilation.
        eval_every: The number of epochs between validations; trials also validate at each rung and
            at the end. None chooses the shortest of 1/8, 1/4, 1/2 and 1 that keeps validation near
            a tenth of the time.
        world: The pairs among which validation chooses: the seen ones and the split's own
            (`closed`), or every attribute × object (`open`). It cannot be searched.
        known_pairs: The pairs in the graph and the training softmax: `all` attributes × objects (or
            as `seen`, if there are more than 4,096), the `seen` ones, or those that the data has
            `listed` in any split. `listed` is the papers' closed-world protocol, and cannot be
            evaluated in the open world.
        topk: The number of highest-scoring pairs among which the true pair counts as correct. It
            cannot be searched.
        feasibility: With `auto`, implausible pairs are scored down in the open world, as far as
            held-out pairs support that. `none` treats all unseen pairs alike.
        scales: The number of the backbone's last feature maps that the method gets. ProtoProp has
            prototype layers on each (appendix A.4.1), sums their scores, averages their other
            losses, and gives the graph the last one's prototypes.
        patch_grid: The most patches along each axis of a feature map, to which larger maps are
            average-pooled, or None to leave them whole. That makes prototypes and the feature cache
            cheaper, and does not change the pooled vector.
        word_vectors: A word2vec, GloVe or fastText file with vectors for the labels. `cge` and
            `node_features: words` need one, and without it the other baselines that read it learn
            vectors from a random start.
        node_features: The input of ProtoProp's graph: its learned `prototypes`, the labels' word
            vectors (`words`), or their features from the text tower (`text`).
        text_encoder: A Hugging Face name or a folder with both towers of a SigLIP or CLIP model
            from transformers, and its tokenizer. `auto` takes the backbone's, which counts as the
            backbone's own text tower only while `weights` keeps its default.
        prompt: The text that stands for a pair, with `{attribute}` and `{object}` once each. An
            attribute alone is given the object "object".
        softmax_pairs: The pairs that the training softmax covers: `all` the `known_pairs`, or only
            the `seen` ones.
        label_smoothing: The label smoothing of each cross-entropy.
    """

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

    # These are the opt-in settings, which apply to a method that has them in its `reads`.
    scales: int = option(1, low=1, high=3)
    patch_grid: int | None = option(None, low=1, high=1024)
    word_vectors: str | None = None
    node_features: Literal["prototypes", "words", "text"] = "prototypes"
    text_encoder: str = "auto"
    prompt: str = "a photo of {attribute} {object}"
    softmax_pairs: Literal["all", "seen"] = "all"
    label_smoothing: float = option(0.0, low=0, below=1)
