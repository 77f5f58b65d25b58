"""The base class of all methods, which embed images, score pairs and define named losses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from protoprop.backbones.base import Backbone, Features
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.embedding import image_embedding
from protoprop.methods.pairs import (
    PairIndex,
    known_vocabulary,
    pair_index_by_scope,
    register_constants,
)
from protoprop.methods.prompts import Prompts
from protoprop.methods.targets import ColumnTargets, Targets, mean_over_columns
from protoprop.settings import Settings, World
from protoprop.settings.plugins import DeclaresSettings
from protoprop.support.errors import InputError

# A classifier maps image embeddings of shape (batch, ...) to scores of shape (batch, pairs).
Classifier = Callable[[Tensor], Tensor]
# Each name maps to a scalar, or to a weight and a scalar. Training minimises their weighted sum.
Losses = dict[str, Tensor | tuple[float | Tensor, Tensor]]


class TrainingSet(NamedTuple):
    """All the training images, for a method that computes statistics over them.

    Args:
        targets: The labels of all the images.
        features: A function that starts a pass over the images. It yields their features a batch
            at a time, in the order of `targets` and without augmentation.
    """

    targets: Targets
    features: Callable[[], Iterator[Features]]


class Model(nn.Module, DeclaresSettings):
    """The base class of a method: a backbone, an image embedding and a classifier of pairs.

    A subclass makes its layers in `build` and must define `classifier`. It may also override
    `embed`, `losses` and the three `before_*` hooks. docs/methods.md is the guide, and
    `DeclaresSettings` explains how a method declares its settings. The trainer constructs models,
    so a subclass needs no constructor of its own.

    Args:
        backbone: The network that turns images into features.
        settings: The settings of this training.
        vocabulary: The attributes, objects and pairs that the data lists.
        words: Word vectors or text features, of shape (attributes + objects, dim). It is None
            unless the method reads `word_vectors` or `text_encoder`.
        prompts: The tensors from which `Prompts` is built. They are given only if the text tower
            is the backbone's own.

    Attributes:
        capturable: Whether a GPU may record the training step once as a CUDA graph and replay it.
            If so, `losses` must not branch on a tensor's value, and whatever changes between steps
            must be a buffer that `before_step` fills. A subclass does not inherit it.
        handles_groups: Whether the method can learn several attribute columns. A subclass does not
            inherit it.
        starts_informed: Whether the model is worth validating before any training.
        vocabulary: The pairs that the setting `known_pairs` lets the model know. They are its
            closed world.
        listed_vocabulary: The pairs that the data lists. The labels of a batch and the results of
            a run are indexed by these.
        project: The module that maps `features.pooled` to a vector of `backbone_dim`.
        words: The constructor's argument, as a buffer.
        has_text_features: Whether `words` comes from a text tower, and not from word vectors.
        has_prompts: Whether the text tower is the backbone's own, so that `prompts` exists.
        prompts: The zero-shot scorer.

    Raises:
        InputError: The data has several attribute columns, and the method cannot learn them.

    Example:
        A method that scores a pair by the sum of its attribute's logit and its object's:

        ```python
        from torch import nn

        from protoprop import Model


        class SumOfLogits(Model):
            def build(self):
                labels = len(self.vocabulary.attributes) + len(self.vocabulary.objects)
                self.head = nn.Linear(self.settings.backbone_dim, labels)

            def classifier(self, world="closed"):
                pairs = self.pairs(world)
                return lambda embeddings: pairs.add(self.head(embeddings))
        ```
    """

    reads = frozenset({"softmax_pairs", "label_smoothing"})
    capturable: ClassVar[bool] = False
    handles_groups: ClassVar[bool] = False
    # A method that does not read the setting `softmax_pairs` fixes its value here.
    _softmax_pairs: ClassVar[str | None] = None
    starts_informed = False
    words: Tensor | None
    prompts: Prompts
    _seen_pairs: Tensor  # (seen pairs,): each seen pair's index in the closed world
    _seen_places: Tensor  # (closed pairs,): a seen pair's index among the seen pairs
    _listed_places: Tensor  # (listed pairs,): each listed pair's index in the open world
    _listed_targets: Tensor  # (3, listed pairs): its closed-world index, attribute and object

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass may change the losses, so it has to make these promises anew.
        cls.capturable = vars(cls).get("capturable", False)
        cls.handles_groups = vars(cls).get("handles_groups", False)

    @classmethod
    def check_attribute_columns(cls, name: str, vocabulary: Vocabulary) -> None:
        """Check that the method can learn as many attribute columns as the data has.

        Args:
            name: The method's name, for the error message.
            vocabulary: The data's labels.

        Raises:
            InputError: There are several attribute columns, and `handles_groups` is false.
        """
        if vocabulary.column_sizes and not cls.handles_groups:
            raise InputError(
                f"model: {name} learns one attribute per image, and the data has "
                f"{', '.join(vocabulary.column_sizes)}. Use protoprop, independent, additive or "
                "crm, or name one column. If a method of your own can learn several, set "
                "handles_groups = True."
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
        self.check_attribute_columns(settings.model, vocabulary)
        known = known_vocabulary(vocabulary, settings.known_pairs)
        self.backbone = backbone
        self.listed_vocabulary = vocabulary
        self.vocabulary = known
        self.settings: Any = settings  # This is a `Settings`, with the fields of `Options` too.
        self.project = image_embedding(backbone.pooled_width, settings)
        self._worlds = pair_index_by_scope(known)

        self.register_buffer("words", words)
        self.has_text_features = settings.uses_text_features
        self.has_prompts = bool(prompts)
        if prompts:
            self.prompts = Prompts(prompts, known, backbone.token_columns)

        listed_in_open_world = vocabulary.open_indices()
        listed_in_closed_world = known.open_indices().searchsorted(listed_in_open_world)
        register_constants(
            self,
            _seen_pairs=known.seen.nonzero()[0],
            _seen_places=known.seen.cumsum() - 1,
            _listed_places=listed_in_open_world,
            _listed_targets=np.stack([listed_in_closed_world, *vocabulary.pairs.T]),
        )
        self._pairs_per_column = [len(column.vocabulary.seen) for column in known.columns]
        self._seen_pairs_per_column = [
            int(column.vocabulary.seen.sum()) for column in known.columns
        ]
        self.build()

    def build(self) -> None:
        """Make the method's layers. By default there are none.

        The constructor calls this last, so `settings`, `vocabulary`, `backbone` and `words` are
        set. Lazy layers, such as `nn.LazyLinear`, get their shapes before training.

        Example:
            ```python
            def build(self):
                self.head = nn.Linear(self.settings.backbone_dim, len(self.vocabulary.objects))
            ```
        """

    def pairs(self, world: World = "closed") -> PairIndex:
        """Return the attribute and the object of each pair of a world.

        Args:
            world: "closed" for the pairs of `vocabulary`, or "open" for every attribute × object.

        Returns:
            Index tensors on the model's device, in the order of the classifier's scores.

        Example:
            ```python
            pairs = self.pairs(world)
            composed = attribute_vectors[pairs.attributes] + object_vectors[pairs.objects]
            ```
        """
        return self._worlds[world]

    def embed(self, features: Features) -> Tensor:
        """Compute everything that the classifier needs to know of each image.

        Args:
            features: The backbone's output for a batch of images.

        Returns:
            One tensor of shape (batch, ...). By default it is `project(features.pooled)`, of shape
            (batch, backbone_dim).

        Example:
            ```python
            def embed(self, features):
                return normalize(self.project(features.pooled), dim=1)
            ```
        """
        return self.project(features.pooled)

    def classifier(self, world: World = "closed") -> Classifier:
        """Make the function that scores embeddings against the pairs of a world.

        Every method must override this. In evaluation the function is made once and used for many
        batches, so compose the pairs outside it.

        Args:
            world: "closed" for the pairs of `vocabulary`, or "open" for every attribute × object.

        Returns:
            A function from the output of `embed` to scores of shape (batch, pairs), in the order
            of `pairs(world)`. A higher score means a likelier pair.

        Example:
            ```python
            def classifier(self, world="closed"):
                pairs = self.pairs(world)
                composed = self.attributes[pairs.attributes] + self.objects[pairs.objects]
                return lambda embeddings: embeddings @ composed.T
            ```
        """
        raise NotImplementedError("a method needs a classifier")

    def listed_classifier(self, world: World) -> Classifier:
        """Make a classifier whose closed world is the data's list of pairs, and not the model's.

        Evaluation uses this, as the model may know more or fewer pairs than the data lists.

        Args:
            world: "closed" for the pairs of `listed_vocabulary`, or "open" for all pairs.

        Returns:
            A function from embeddings to scores of shape (batch, pairs).
        """
        if world == "open" or self.vocabulary is self.listed_vocabulary:
            return self.classifier(world)
        # The model knows either the training pairs alone, or every attribute × object.
        score_all_pairs = self.classifier("open" if self.vocabulary.seen.all() else "closed")
        return lambda embeddings: score_all_pairs(embeddings).index_select(1, self._listed_places)

    def losses(self, features: Features, targets: Targets) -> Losses:
        """Compute the named loss terms of one training batch.

        Args:
            features: The backbone's output for the batch.
            targets: The batch's labels.

        Returns:
            For each name, a scalar tensor or a tuple of a weight and a scalar tensor. The names
            must be the same at every step. By default the only term is "composition", the
            `pair_loss` of the closed world's scores.

        Example:
            ```python
            def losses(self, features, targets):
                norm = features.pooled.square().mean()
                return super().losses(features, targets) | {"norm": (0.1, norm)}
            ```
        """
        embeddings = self.embed(features)
        return {"composition": self.pair_loss(self.classifier()(embeddings), targets)}

    def objective(self, features: Features, labels: Tensor) -> dict[str, Tensor]:
        """Compute the weighted sum of `losses`, which training minimises.

        Args:
            features: The backbone's output for a training batch.
            labels: The batch's labels, as `targets` takes them.

        Returns:
            The weighted sum under "loss", and each term without its weight under "loss_<name>".
        """
        terms: dict[str, Tensor] = {}
        weighted_terms: list[Tensor] = []
        for name, entry in self.losses(features, self.targets(labels)).items():
            if isinstance(entry, tuple):
                terms[f"loss_{name}"] = entry[1]
                weighted_terms.append(entry[0] * entry[1])
            else:
                terms[f"loss_{name}"] = entry
                weighted_terms.append(entry)
        total, *rest = weighted_terms
        if rest:
            total = total + sum(rest[1:], rest[0])
        return {"loss": total, **terms}

    def before_training(self, images: TrainingSet) -> None:
        """Fill the buffers that training needs, such as statistics of the features.

        The trainer calls this before the first step, in evaluation mode and without gradients. By
        default it does nothing.

        Args:
            images: All the training images.

        Example:
            ```python
            def before_training(self, images):
                pooled = torch.cat([features.pooled for features in images.features()])
                self.mean.copy_(pooled.mean(dim=0))
            ```
        """

    def before_scoring(self, images: TrainingSet) -> None:
        """Fill the buffers that follow from the weights, before the model is validated or stored.

        The trainer calls this in evaluation mode and without gradients. By default it does nothing.

        Args:
            images: All the training images.

        Example:
            ```python
            def before_scoring(self, images):
                embeddings = torch.cat([self.embed(features) for features in images.features()])
                self.mean_embedding.copy_(embeddings.mean(dim=0))
            ```
        """

    def before_step(self, step: int, steps: int) -> None:
        """Update whatever follows a schedule, before each training step. By default, nothing.

        Args:
            step: The number of the step that is about to be taken, from 0.
            steps: The number of steps in the whole training.

        Example:
            ```python
            def before_step(self, step, steps):
                self.penalty_weight.fill_(step / steps)
            ```
        """

    def explain(self, features: Features) -> list[Tensor] | None:
        """Show which patches of each image match the model's local prototypes.

        Args:
            features: The backbone's output for a batch of images.

        Returns:
            The four fields of `Explanation` in order: the attributes' and the objects' similarity
            maps, then their pooled patches. It is None if the model has no local prototypes.
        """
        return None

    def targets(self, labels: Tensor) -> Targets:
        """Convert the data's labels to indices into the model's own pairs.

        Args:
            labels: The labels of training images, as indices into the pairs of
                `listed_vocabulary`. The shape is (batch,), or (batch, attribute columns, values)
                as in `Split.labels`, where an entry with no value holds `~object`.

        Returns:
            The labels as `losses` takes them.
        """
        if labels.numel() == len(labels):  # Each image has exactly one attribute.
            return Targets(*self._listed_targets.index_select(1, labels.flatten()))
        given = labels >= 0
        pairs, attributes, objects = self._listed_targets[:, labels.relu()]
        objects = objects.where(given, ~labels)
        targets = Targets(pairs[:, 0, 0], attributes[:, 0, 0], objects[:, 0, 0])
        targets.all_columns = tuple(
            map(ColumnTargets, pairs.unbind(1), attributes.unbind(1), given.unbind(1))
        )
        return targets

    def pair_loss(self, scores: Tensor, targets: Targets) -> Tensor:
        """Compute the cross-entropy of the pairs' scores, with the setting `label_smoothing`.

        Each attribute column has a softmax of its own. It covers the column's seen pairs, or all
        its closed-world pairs, as the setting `softmax_pairs` says.

        Args:
            scores: Logits of shape (batch, closed-world pairs). If the softmax covers only the seen
                pairs, (batch, seen pairs) will do too.
            targets: The batch's labels.

        Returns:
            The mean over the attribute columns, as a scalar.

        Example:
            ```python
            scores = self.classifier()(self.embed(features))
            losses = {"composition": self.pair_loss(scores, targets)}
            ```
        """
        smoothing = self.settings.label_smoothing
        only_seen = (self._softmax_pairs or self.settings.softmax_pairs) == "seen"
        if only_seen and scores.shape[1] > len(self._seen_pairs):
            scores = scores.index_select(1, self._seen_pairs)
        sizes = self._seen_pairs_per_column if only_seen else self._pairs_per_column
        objects_by_column = self._worlds["seen" if only_seen else "closed"].objects.split(sizes)
        # Every column's softmax predicts the object too, but an answer counts it only once. So
        # this share of the object's own loss is taken off again. With one column it is 0.
        repeated_share = (1 - 1 / len(sizes)) * (1 - smoothing)

        losses = []
        first_pair = 0
        for column_targets, logits, pair_objects in zip(
            targets.cells, scores.split(sizes, dim=1), objects_by_column, strict=True
        ):
            pairs = self._seen_places[column_targets.pairs] if only_seen else column_targets.pairs
            loss = column_targets.loss(logits, pairs - first_pair, smoothing)
            if repeated_share:
                has_true_object = pair_objects == targets.objects[:, None]
                loss = loss - repeated_share * column_targets.loss_of_mask(logits, has_true_object)
            losses.append(loss)
            first_pair += logits.shape[1]
        return mean_over_columns(losses)

    def attribute_loss(self, logits: Sequence[Tensor], targets: Targets) -> Tensor:
        """Compute the cross-entropy of the attributes' logits, with the setting `label_smoothing`.

        Args:
            logits: One tensor for each attribute column, of shape (batch, the column's attributes).
            targets: The batch's labels.

        Returns:
            The mean over the attribute columns, as a scalar.

        Example:
            ```python
            logits = [head(embeddings) for head in self.attribute_heads]
            losses = {"attribute": self.attribute_loss(logits, targets)}
            ```
        """
        smoothing = self.settings.label_smoothing
        losses = []
        for column_targets, column_logits, column in zip(
            targets.cells, logits, self.vocabulary.columns, strict=True
        ):
            classes = column_targets.attributes - column.attributes.start
            losses.append(column_targets.loss(column_logits, classes, smoothing))
        return mean_over_columns(losses)
