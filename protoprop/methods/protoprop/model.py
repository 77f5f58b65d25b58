"""The ProtoProp model (figure 3 of the paper) and its objective (eq. 1 to 3)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Model, Targets, TrainingSet
from protoprop.methods.constants import PairConstants
from protoprop.methods.pairs import Scope, register_constants
from protoprop.methods.protoprop.graph import CompositionGraph, layer_widths
from protoprop.methods.protoprop.losses import (
    cluster_cost,
    column_label_kernel,
    hsic_with_labels,
    label_kernel,
    score_cluster_cost,
    score_separation_cost,
    separation_cost,
)
from protoprop.methods.protoprop.prototypes import PrototypeLayer, PrototypeMatch
from protoprop.settings import World
from protoprop.settings.methods import ProtoPropOptions

# Text features are scaled to this length before they enter the graph.
_TEXT_NODE_NORM = 4.0


class _HeadBatch(NamedTuple):
    """What the Clst, Sep and HSIC terms of one head need to know of a batch.

    Args:
        matches: The head's prototypes against the patches, at each scale.
        labels: Each image's class in this head, of shape (batch,).
        known: A (batch,) mask of the images that have such a label, or None if all do.
        other_labels_kernel: The sum of the other heads' label kernels, of shape (batch, batch). It
            is None if HSIC is turned off.
    """

    matches: list[PrototypeMatch]
    labels: Tensor
    known: Tensor | None
    other_labels_kernel: Tensor | None


class ProtoProp(Model):
    """Independent prototype propagation (Ruis, Burghouts and Bucur 2021, figure 3).

    Heads learn a local prototype for each attribute and each object, and an HSIC loss makes each
    head independent of the others' labels. A graph network composes those prototypes into one for
    each pair. A pair's score is the dot product of its prototype with the image's embedding.

    With the setting `node_features`, the graph's input is word vectors or text features in place
    of the prototypes. If the text tower is the backbone's own, the whole model is a correction to
    the zero-shot scores, and that correction starts at zero.

    The constructor's arguments are those of `Model`.

    Attributes:
        attribute_layers: For each scale, a `PrototypeLayer` with a head for each attribute column.
        object_layers: For each scale, a `PrototypeLayer` with the objects' head.
        graph: The graph network of eq. 4.
        hsic_weight: λ_h / 2 of eq. 3. It is a tensor, so that a warm-up can change it inside a
            captured CUDA graph.
        nodes: The graph's input if that is word vectors or text features, (primitives, dim).

    Example:
        A variant with one more loss term, and a setting for its weight:

        ```python
        from protoprop import ProtoProp, option


        class Tight(ProtoProp):
            class Options:
                lambda_norm: float = option(0.5, low=0)

            def losses(self, features, targets):
                norm = self.settings.lambda_norm, features.pooled.square().mean()
                return super().losses(features, targets) | {"norm": norm}
        ```
    """

    settings: ProtoPropOptions
    capturable = True
    handles_groups = True
    hsic_weight: Tensor
    nodes: Tensor

    @override
    def build(self) -> None:
        settings = self.settings
        vocabulary = self.vocabulary
        label_vectors = self.words
        attribute_counts = [len(column.vocabulary.attributes) for column in vocabulary.columns]
        register_constants(self, hsic_weight=settings.lambda_hsic / 2)
        self.attribute_layers = self._prototype_layers(attribute_counts)
        self.object_layers = self._prototype_layers([len(vocabulary.objects)])
        node_dim = settings.prototype_dim if label_vectors is None else label_vectors.shape[1]
        self.graph = CompositionGraph(
            vocabulary,
            layer_widths(settings, node_dim, settings.backbone_dim),
            relu=settings.graph_activation == "relu",
            primitive_edges=settings.graph_primitive_edges,
            bias=settings.graph_bias,
            dropout=settings.graph_dropout,
        )
        self._head_weight = settings.head_weight if settings.prototype_losses else 0

        if label_vectors is not None:
            if self.has_text_features:
                # Prompts share most of their words, and so most of their features. Centring each
                # head's prompts leaves what tells them apart.
                by_head = label_vectors.split([*attribute_counts, len(vocabulary.objects)])
                centred = [normalize(vectors - vectors.mean(dim=0)) for vectors in by_head]
                label_vectors = _TEXT_NODE_NORM * torch.cat(centred)
            register_constants(self, nodes=label_vectors)
        if settings.pair_constants == "crm":
            self.constants = PairConstants(vocabulary)
        self.starts_informed = self.has_prompts
        if self.has_prompts:
            self._start_from_zero_shot_scores()

    def _prototype_layers(self, classes_per_head: list[int]) -> nn.ModuleList:
        """Make a layer for each scale, or none if neither the graph nor a loss uses prototypes."""
        settings = self.settings
        uses_prototypes = self.words is None or settings.prototype_losses
        channels_per_scale = self.backbone.widths if uses_prototypes else []
        return nn.ModuleList(
            PrototypeLayer(
                channels,
                settings.prototype_dim,
                classes_per_head,
                similarity=settings.similarity,
                initial_std=settings.prototype_init,
            )
            for channels in channels_per_scale
        )

    def _start_from_zero_shot_scores(self) -> None:
        """Initialise the graph and the heads so that they favour no pair."""
        for parameter in self.graph.layers[-1].parameters():
            nn.init.zeros_(parameter)
        for layer in *self.attribute_layers, *self.object_layers:
            prototypes = layer.get_parameter("prototypes").detach()
            prototypes[1:] = prototypes[0]

    def match(self, maps: list[Tensor]) -> list[list[PrototypeMatch]]:
        """Compare every head's prototypes with the patches at every scale (figure 2).

        Args:
            maps: A feature map for each scale, of shape (batch, channels, height, width).

        Returns:
            The matches, indexed by head and then by scale. The attribute columns' heads come
            first, and the objects' head is last.
        """
        by_scale = [
            attribute_layer(feature_map) + object_layer(feature_map)
            for attribute_layer, object_layer, feature_map in zip(
                self.attribute_layers, self.object_layers, maps, strict=True
            )
        ]
        return [list(head_matches) for head_matches in zip(*by_scale, strict=True)]

    @override
    def embed(self, features: Features) -> Tensor:
        """Return up to three parts side by side, of which the paper has only the first.

        They are the image's embedding (batch, backbone_dim), then with `head_weight` the heads'
        log-probabilities (batch, primitives), then any zero-shot embedding (batch, prompts.dim).
        """
        parts = [super().embed(features)]
        if self._head_weight:
            for matches in self.match(features.maps):
                parts.append(self._head_logits(matches).log_softmax(dim=1))
        if self.has_prompts:
            parts.append(self.prompts.embed(features))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        score = self._classifier_without_constants(world)
        if self.settings.pair_constants == "none":
            return score
        constants = self.constants.for_pairs(self.pairs(world))
        return lambda embeddings: score(embeddings) + constants

    @override
    def before_scoring(self, images: TrainingSet) -> None:
        """Give every pair the constant that `crm` would, if `pair_constants` asks for that."""
        if self.settings.pair_constants == "crm":
            score = self._classifier_without_constants("open")
            energies = (score(self.embed(features)) for features in images.features())
            log_prior = self.constants.log_prior(images.targets)
            self.constants.values.copy_(self.constants.extrapolate(energies) + log_prior)

    def _classifier_without_constants(self, world: World) -> Classifier:
        """Return a classifier that adds up a score from each part of `embed`'s output."""
        graph_classifier = self._graph_classifier(world)
        pairs = self.pairs(world)
        dim = self.settings.backbone_dim
        zero_shot_classifier = self.prompts.classifier(world) if self.has_prompts else None

        def classify(embeddings: Tensor) -> Tensor:
            scores = graph_classifier(embeddings[:, :dim])
            if self._head_weight:
                scores = scores + self._head_weight * pairs.add(embeddings[:, dim:])
            if zero_shot_classifier is not None:
                scores = scores + zero_shot_classifier(embeddings[:, -self.prompts.dim :])
            return scores

        return classify

    @override
    def before_step(self, step: int, steps: int) -> None:
        """Raise the weight of HSIC linearly from 0, over the first `hsic_warmup` of the steps."""
        warmup = self.settings.hsic_warmup
        if warmup:
            progress = min(1.0, step / (warmup * steps))
            self.hsic_weight.fill_(self.settings.lambda_hsic / 2 * progress)

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the composition loss, and the mean of the attribute head's and the object head's.

        The terms and their weights are:

        - "composition", `lambda_composition`: the cross-entropy of the pairs' scores (section 3.3).
        - "attribute" and "object", 1/2 each: the heads' cross-entropies (eq. 1).
        - "clst", `lambda_clst` / 2: Clst (eq. 2) of the attributes plus that of the objects.
        - "sep", `lambda_sep` / 2: Sep (eq. 2) of the objects alone.
        - "hsic", `lambda_hsic` / 2: HSIC(z_a, O) + HSIC(z_o, A) (eq. 3).

        The attributes' part of a term is a mean over the attribute columns. The last three terms
        are means over the scales, and are left out if their setting is 0. Without
        `prototype_losses` there is only the first term.
        """
        settings = self.settings
        scope: Scope = "seen" if settings.softmax_pairs == "seen" else "closed"
        scores = self._graph_classifier(scope)(self.project(features.pooled))
        if self.has_prompts:
            scores = scores + self.prompts.classifier(scope)(self.prompts.embed(features))
        losses: Losses = {
            "composition": (settings.lambda_composition, self.pair_loss(scores, targets))
        }
        if not settings.prototype_losses:
            return losses

        matches_by_head = self.match(features.maps)
        *attribute_logits, object_logits = [
            self._head_logits(matches) for matches in matches_by_head
        ]
        losses["attribute"] = 0.5, self.attribute_loss(attribute_logits, targets)
        object_loss = cross_entropy(
            object_logits, targets.objects, label_smoothing=settings.label_smoothing
        )
        losses["object"] = 0.5, object_loss
        if not (settings.lambda_clst or settings.lambda_sep or settings.lambda_hsic):
            return losses

        column_count = len(attribute_logits)
        costs: dict[str, list[Tensor]] = {"clst": [], "sep": [], "hsic": []}
        *attribute_heads, object_head = self._head_batches(
            matches_by_head, attribute_logits, targets
        )
        for head in attribute_heads:
            for name, cost in self._head_costs(head, with_separation=False):
                costs[name].append(cost / column_count)
        for name, cost in self._head_costs(object_head, with_separation=True):
            costs[name].append(cost)
        weights: dict[str, float | Tensor] = {
            "clst": settings.lambda_clst / 2,
            "sep": settings.lambda_sep / 2,
            "hsic": self.hsic_weight,
        }
        for name, values in costs.items():
            if values:
                losses[name] = weights[name], torch.stack(values).sum() / settings.scales
        return losses

    @override
    def explain(self, features: Features) -> list[Tensor] | None:
        if not self.settings.prototype_losses:
            return None
        coarsest_matches = [matches[-1] for matches in self.match(features.maps)]
        map_size = features.maps[-1].shape[2:]
        *attribute_maps, object_maps = [
            match.similarities.mT.unflatten(2, map_size) for match in coarsest_matches
        ]
        *attribute_patches, object_patches = [
            match.pool(match.max_scores().argmax(dim=1)) for match in coarsest_matches
        ]
        return [
            torch.cat(attribute_maps, dim=1),
            object_maps,
            torch.cat(attribute_patches, dim=1),
            object_patches,
        ]

    def _graph_classifier(self, world: Scope) -> Classifier:
        """Return the paper's s_c (section 3.3), from (batch, backbone_dim) to (batch, pairs)."""
        if self.words is not None:
            node_features = self.nodes
        else:
            coarsest_layers = self.attribute_layers[-1], self.object_layers[-1]
            node_features = torch.cat(
                [layer.get_parameter("prototypes") for layer in coarsest_layers]
            )
        classify = self.graph.classifier(node_features, world)
        temperature = self.settings.temperature
        if temperature == 1:
            return classify
        return lambda embeddings: classify(embeddings) / temperature

    def _head_batches(
        self,
        matches_by_head: list[list[PrototypeMatch]],
        attribute_logits: list[Tensor],
        targets: Targets,
    ) -> list[_HeadBatch]:
        """Return each head's matches with its labels, in the order of `match`.

        Where a cell holds several attributes, the head's label is the one that it finds likeliest.
        """
        labels = []
        for column_targets, logits, column in zip(
            targets.cells, attribute_logits, self.vocabulary.columns, strict=True
        ):
            classes = column_targets.attributes - column.attributes.start
            labels.append(column_targets.likeliest_class(logits, classes))
        labels.append(targets.objects)
        known_masks = [*(column_targets.known for column_targets in targets.cells), None]

        other_kernels: list[Tensor | None] = [None] * len(matches_by_head)
        if self.settings.lambda_hsic:
            attribute_count = len(self.vocabulary.attributes)
            kernels = [
                column_label_kernel(column_targets, attribute_count)
                for column_targets in targets.cells
            ]
            kernels.append(label_kernel(targets.objects))
            total = sum(kernels[1:], kernels[0])
            other_kernels = [total - kernel for kernel in kernels]
        return list(map(_HeadBatch, matches_by_head, labels, known_masks, other_kernels))

    def _head_costs(self, head: _HeadBatch, with_separation: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield one head's Clst, Sep and HSIC at each scale, by name, except those of weight 0."""
        settings = self.settings
        class_count = len(head.matches[0].prototypes)
        with_separation = with_separation and settings.lambda_sep > 0 and class_count > 1
        for match in head.matches:
            if settings.cluster_metric == "score":
                if settings.lambda_clst:
                    yield "clst", score_cluster_cost(match.signed_scores, head.labels, head.known)
                if with_separation:
                    yield "sep", score_separation_cost(match.signed_scores, head.labels)
            elif settings.lambda_clst or with_separation:
                distances = match.distances() if settings.cluster_metric == "l2" else -match.dots
                if settings.lambda_clst:
                    yield "clst", cluster_cost(distances, head.labels, head.known)
                if with_separation:
                    yield "sep", separation_cost(distances, head.labels)
            if head.other_labels_kernel is not None:
                hsic = hsic_with_labels(
                    match.pool(head.labels),
                    head.other_labels_kernel,
                    kernel=settings.hsic_kernel,
                    bandwidth=settings.hsic_bandwidth,
                    known=head.known,
                )
                yield "hsic", hsic

    def _head_logits(self, matches: list[PrototypeMatch]) -> Tensor:
        """Return s of eq. 1, (batch, classes), summed over the scales as in appendix A.4.1."""
        if self.settings.class_score == "pooled":
            scores = [match.pooled_scores for match in matches]
        else:
            scores = [match.max_scores() for match in matches]
        return sum(scores[1:], scores[0])
