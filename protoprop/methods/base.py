"""The three parts of a method: embed images, make the pair classifier, give named losses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from protoprop.backbones.base import Backbone, Features
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.embedding import image_embedding
from protoprop.methods.pairs import PairIndex, known_vocabulary, register_constants, worlds
from protoprop.methods.prompts import Prompts
from protoprop.methods.targets import ColumnTargets, Targets, mean_over_columns
from protoprop.settings import Settings, World
from protoprop.settings.plugins import DeclaresSettings
from protoprop.support.errors import InputError

# Image embeddings (batch, dim) -> scores (batch, pairs).
Classifier = Callable[[Tensor], Tensor]
# A name -> a scalar, or a weight and a scalar. Training minimises their weighted sum.
Losses = dict[str, Tensor | tuple[float | Tensor, Tensor]]


class TrainingSet(NamedTuple):
    """The training images, for what a method computes from all of them at once.

    Args:
        targets: Their labels.
        features: Gives their features in the same order, a batch at a time, without augmentation.
    """

    targets: Targets
    features: Callable[[], Iterator[Features]]


class Model(nn.Module, DeclaresSettings):
    """A backbone, an image embedding, and a classifier of embeddings into pairs.

    docs/methods.md shows how to write one, and `DeclaresSettings` how it states its settings.

    capturable: whether a GPU may record its step once and replay it. Then `losses` must not branch
        on a tensor's value, and whatever changes must be a buffer that `before_step` fills. It is
        not inherited.
    handles_groups: whether it can learn several groups of attributes. Nor is this inherited.
    vocabulary: the pairs that `known_pairs` lets it know, which are its closed world. The labels of
        a batch and the results of a run go by `listed_vocabulary`, the data's own.
    words: (attributes + objects, dim) word vectors or text features, if it reads
        `word_vectors` or `text_encoder`.
    has_text_features: whether `words` come from a text tower.
    prompts: the zero-shot scorer, if it `has_prompts`: the text tower is the backbone's own.
    starts_informed: whether it is worth validating before any training.
    """

    reads = frozenset({"softmax_pairs", "label_smoothing"})
    capturable: ClassVar[bool] = False
    handles_groups: ClassVar[bool] = False
    _softmax_pairs: ClassVar[str | None] = None  # in place of the setting
    starts_informed = False
    words: Tensor | None
    prompts: Prompts
    _seen_pairs: Tensor
    _seen_places: Tensor
    _listed_places: Tensor
    _listed_targets: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.capturable = vars(cls).get("capturable", False)
        cls.handles_groups = vars(cls).get("handles_groups", False)

    @classmethod
    def require_fit(cls, name: str, vocabulary: Vocabulary) -> None:
        if vocabulary.column_sizes and not cls.handles_groups:
            raise InputError(
                f"model: {name} learns one attribute an image, and the data has "
                f"{', '.join(vocabulary.column_sizes)}. Use protoprop or independent, or name "
                "one column. "
                "A method of your own says that it can with handles_groups = True."
            )

    def __init__(
        self,
        backbone: Backbone,
        settings: Settings,
        vocabulary: Vocabulary,
        words: Tensor | None = None,
        prompts: State | None = None,
    ) -> None:
        super().__init__()
        self.require_fit(settings.model, vocabulary)
        self.backbone, self.listed_vocabulary = backbone, vocabulary
        self.vocabulary = known = known_vocabulary(vocabulary, settings.known_pairs)
        self.settings: Any = settings  # a `Settings`, with the fields of `Options` too
        self.project = image_embedding(backbone.pooled_width, settings)
        self._worlds = worlds(known)
        self.register_buffer("words", words)
        self.has_text_features = settings.uses_text
        self.has_prompts = bool(prompts)
        if prompts:
            self.prompts = Prompts(prompts, known, backbone.token_columns)
        listed = vocabulary.open_indices()
        targets = np.stack([known.open_indices().searchsorted(listed), *vocabulary.pairs.T])
        register_constants(
            self, _seen_pairs=known.seen.nonzero()[0], _seen_places=known.seen.cumsum() - 1
        )
        register_constants(self, _listed_places=listed, _listed_targets=targets)
        self._pair_sizes = [len(group.vocabulary.seen) for group in known.columns]
        self._seen_sizes = [int(group.vocabulary.seen.sum()) for group in known.columns]
        self.build()

    def build(self) -> None:
        """Makes the method's layers. `settings`, `vocabulary`, `backbone` and `words` are set."""

    def pairs(self, world: World = "closed") -> PairIndex:
        """The attribute and the object of each pair, in the order of the classifier's scores."""
        return self._worlds[world]

    def embed(self, features: Features) -> Tensor:
        """All that the classifier needs of each image: (batch, any width)."""
        return self.project(features.pooled)

    def classifier(self, world: World = "closed") -> Classifier:
        """Scores embeddings against the world's pairs. It is made once for many batches."""
        raise NotImplementedError("a method needs a classifier")

    def listed_classifier(self, world: World) -> Classifier:
        """`classifier`, with the pairs that the data lists as the closed world."""
        if world == "open" or self.vocabulary is self.listed_vocabulary:
            return self.classifier(world)
        classify = self.classifier("open" if self.vocabulary.seen.all() else "closed")
        return lambda embeddings: classify(embeddings).index_select(1, self._listed_places)

    def losses(self, features: Features, targets: Targets) -> Losses:
        embeddings = self.embed(features)
        return {"composition": self.pair_loss(self.classifier()(embeddings), targets)}

    def objective(self, features: Features, labels: Tensor) -> dict[str, Tensor]:
        """The weighted sum as "loss", and each term unweighted as "loss_<name>"."""
        terms, weighted = {}, []
        for name, entry in self.losses(features, self.targets(labels)).items():
            terms[f"loss_{name}"] = entry[1] if isinstance(entry, tuple) else entry
            weighted.append(entry[0] * entry[1] if isinstance(entry, tuple) else entry)
        first, *rest = weighted
        return {"loss": first + sum(rest[1:], rest[0]) if rest else first, **terms}

    def before_training(self, images: TrainingSet) -> None:
        """Set the buffers that training needs, such as statistics of the features."""

    def before_scoring(self, images: TrainingSet) -> None:
        """Set the buffers that follow from the weights, before the model is validated or stored."""

    def before_step(self, step: int, steps: int) -> None:
        """Called before each of a training's `steps`."""

    def explain(self, features: Features) -> list[Tensor] | None:
        """The fields of `Explanation`, for a model with local prototypes."""
        return None

    def targets(self, labels: Tensor) -> Targets:
        """labels: those of training images, in `listed_vocabulary`."""
        if labels.numel() == len(labels):
            return Targets(*self._listed_targets.index_select(1, labels.flatten()))
        given, (pairs, attributes, objects) = labels >= 0, self._listed_targets[:, labels.relu()]
        targets = Targets(
            *(own[:, 0, 0] for own in (pairs, attributes, objects.where(given, ~labels)))
        )
        targets.several = tuple(
            map(ColumnTargets, pairs.unbind(1), attributes.unbind(1), given.unbind(1))
        )
        return targets

    def pair_loss(self, scores: Tensor, targets: Targets) -> Tensor:
        """Cross-entropy with `label_smoothing`, over the `softmax_pairs` of each group.

        scores: of the closed world's pairs, or only of the `softmax_pairs`.
        """
        settings, losses, start = self.settings, [], 0
        only_seen = (self._softmax_pairs or settings.softmax_pairs) == "seen"
        if only_seen and scores.shape[1] > len(self._seen_pairs):
            scores = scores.index_select(1, self._seen_pairs)
        sizes = self._seen_sizes if only_seen else self._pair_sizes
        objects = self._worlds["seen" if only_seen else "closed"].objects.split(sizes)
        # Each group's softmax holds the object too, and an answer counts it once.
        repeated = (1 - 1 / len(sizes)) * (1 - settings.label_smoothing)
        for cell, own, of in zip(targets.cells, scores.split(sizes, dim=1), objects, strict=True):
            places = self._seen_places[cell.pairs] if only_seen else cell.pairs
            losses.append(cell.loss(own, places - start, settings.label_smoothing))
            if repeated:
                losses[-1] = losses[-1] - repeated * cell.loss_of(
                    own, of == targets.objects[:, None]
                )
            start += own.shape[1]
        return mean_over_columns(losses)

    def attribute_loss(self, logits: Sequence[Tensor], targets: Targets) -> Tensor:
        """The same for attributes. logits: (batch, its attributes) for each group."""
        parts = zip(targets.cells, logits, self.vocabulary.columns, strict=True)
        smoothing = self.settings.label_smoothing
        return mean_over_columns(
            [c.loss(own, c.attributes - g.attributes.start, smoothing) for c, own, g in parts]
        )
