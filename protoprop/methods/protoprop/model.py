"""ProtoProp (figure 3) and its objective (eq. 1 to 3)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from protoprop.methods.base import Classifier, Features, Losses, Model, Targets, TrainingSet
from protoprop.methods.constants import PairConstants
from protoprop.methods.pairs import Scope, register_constants
from protoprop.methods.protoprop.graph import CompositionGraph, layer_widths
from protoprop.methods.protoprop.losses import (
    cell_kernel,
    cluster_cost,
    dependence,
    label_kernel,
    score_cluster_cost,
    score_separation_cost,
    separation_cost,
)
from protoprop.methods.protoprop.prototypes import Match, PrototypeLayer
from protoprop.settings import World
from protoprop.settings.methods import ProtoPropOptions

_NODE_LENGTH = 4.0


class _Head(NamedTuple):
    """What a head's costs need. own: each image's class. others: the other heads' label kernel."""

    matches: list[Match]
    own: Tensor
    known: Tensor | None
    others: Tensor | None


class ProtoProp(Model):
    """With `node_features`, word vectors or text features are the graph's input.

    If the text tower is the backbone's own, all this is a correction to its zero-shot scores, and
    starts at nothing.

    hsic_weight: λ_h / 2, as a tensor so that a warm-up can change it inside a captured CUDA graph.
    """

    settings: ProtoPropOptions
    capturable = handles_groups = True
    hsic_weight: Tensor
    nodes: Tensor

    def build(self) -> None:
        settings, vocabulary, words = self.settings, self.vocabulary, self.words
        register_constants(self, hsic_weight=settings.lambda_hsic / 2)
        widths = self.backbone.widths if words is None or settings.prototype_losses else []
        sizes = [len(group.vocabulary.attributes) for group in vocabulary.columns]
        options = settings.similarity, settings.prototype_init
        self.attribute_layers, self.object_layers = (
            nn.ModuleList(
                PrototypeLayer(width, settings.prototype_dim, heads, *options) for width in widths
            )
            for heads in (sizes, [len(vocabulary.objects)])
        )
        first = settings.prototype_dim if words is None else words.shape[1]
        self.graph = CompositionGraph(
            vocabulary,
            layer_widths(settings, first, settings.backbone_dim),
            relu=settings.graph_activation == "relu",
            primitive_edges=settings.graph_primitive_edges,
            bias=settings.graph_bias,
            dropout=settings.graph_dropout,
        )
        self._head_weight = settings.head_weight if settings.prototype_losses else 0
        if words is not None and self.has_text_features:
            # Prompts share most of their words, and so most of their features.
            kinds = words.split([*sizes, len(vocabulary.objects)])
            words = _NODE_LENGTH * torch.cat([normalize(own - own.mean(dim=0)) for own in kinds])
        if words is not None:
            register_constants(self, nodes=words)
        if settings.pair_constants == "crm":
            self.constants = PairConstants(vocabulary)
        self.starts_informed = self.has_prompts
        if self.has_prompts:
            for parameter in self.graph.layers[-1].parameters():
                nn.init.zeros_(parameter)
            for layer in *self.attribute_layers, *self.object_layers:
                prototypes = layer.get_parameter("prototypes").detach()
                prototypes[1:] = prototypes[0]  # so that no class is favoured

    def match(self, maps: list[Tensor]) -> list[list[Match]]:
        """For each group's head and then the object's: its prototypes against each scale."""
        layers = zip(self.attribute_layers, self.object_layers, maps, strict=True)
        scales = [attributes(own) + objects(own) for attributes, objects, own in layers]
        return [list(head) for head in zip(*scales, strict=True)]

    def embed(self, features: Features) -> Tensor:
        """The embedding, then any heads' log-probabilities, then what any prompts meet."""
        parts = [super().embed(features)]
        if self._head_weight:
            parts += [self._logits(head).log_softmax(dim=1) for head in self.match(features.maps)]
        if self.has_prompts:
            parts.append(self.prompts.embed(features))
        return torch.cat(parts, dim=1) if parts[1:] else parts[0]

    def classifier(self, world: World = "closed") -> Classifier:
        score = self._scorer(world)
        if self.settings.pair_constants == "none":
            return score
        constants = self.constants.of(self.pairs(world))
        return lambda embeddings: score(embeddings) + constants

    def before_scoring(self, images: TrainingSet) -> None:
        """Give every pair the constant that `crm` would, if `pair_constants` asks for that."""
        if self.settings.pair_constants == "crm":
            scores = map(self._scorer("open"), map(self.embed, images.features()))
            prior = self.constants.log_prior(images.targets)
            self.constants.values.copy_(self.constants.extrapolated(scores) + prior)

    def _scorer(self, world: World) -> Classifier:
        compose, index, dim = self._composer(world), self.pairs(world), self.settings.backbone_dim
        zero_shot = self.prompts.classifier(world) if self.has_prompts else None

        def classify(x: Tensor) -> Tensor:
            scores = compose(x[:, :dim])
            if self._head_weight:
                scores = scores + self._head_weight * index.add(x[:, dim:])
            return scores + zero_shot(x[:, -self.prompts.dim :]) if zero_shot else scores

        return classify

    def before_step(self, step: int, steps: int) -> None:
        if warmup := self.settings.hsic_warmup:
            share = min(1.0, step / (warmup * steps))
            self.hsic_weight.fill_(self.settings.lambda_hsic / 2 * share)

    def losses(self, features: Features, targets: Targets) -> Losses:
        """The composition loss, plus the mean of the attributes' and the object's.

        What belongs to the attributes is a mean over their groups, and a cost one over scales.
        """
        settings = self.settings
        scope: Scope = "seen" if settings.softmax_pairs == "seen" else "closed"
        scores = self._composer(scope)(self.project(features.pooled))
        if self.has_prompts:
            scores = scores + self.prompts.classifier(scope)(self.prompts.embed(features))
        losses: Losses = {
            "composition": (settings.lambda_composition, self.pair_loss(scores, targets))
        }
        if not settings.prototype_losses:
            return losses
        matches, smoothing = self.match(features.maps), settings.label_smoothing
        *attributes, objects = logits = [self._logits(head) for head in matches]
        losses["attribute"] = 0.5, self.attribute_loss(attributes, targets)
        losses["object"] = 0.5, cross_entropy(objects, targets.objects, label_smoothing=smoothing)
        costs: dict[str, list[Tensor]] = {"clst": [], "sep": [], "hsic": []}
        for place, head in enumerate(self._heads(matches, logits, targets)):
            is_object = place == len(attributes)
            for cost, value in self._costs(head, separate=is_object):
                costs[cost].append(value if is_object else value / len(attributes))
        weights: list[float | Tensor] = [
            settings.lambda_clst / 2,
            settings.lambda_sep / 2,
            self.hsic_weight,
        ]
        for (cost, values), weight in zip(costs.items(), weights, strict=True):
            if values:
                losses[cost] = weight, torch.stack(values).sum() / settings.scales
        return losses

    def explain(self, features: Features) -> list[Tensor] | None:
        if not self.settings.prototype_losses:
            return None
        last = [matches[-1] for matches in self.match(features.maps)]
        heat = [m.similarities.mT.unflatten(2, features.maps[-1].shape[2:]) for m in last]
        pooled = [m.pool(m.max_scores().argmax(dim=1)) for m in last]
        return [torch.cat(heat[:-1], dim=1), heat[-1], torch.cat(pooled[:-1], dim=1), pooled[-1]]

    def _composer(self, world: Scope) -> Classifier:
        if self.words is not None:
            features = self.nodes
        else:
            last = self.attribute_layers[-1], self.object_layers[-1]
            features = torch.cat([layer.get_parameter("prototypes") for layer in last])
        classify, temperature = self.graph.classifier(features, world), self.settings.temperature
        return classify if temperature == 1 else lambda x: classify(x) / temperature

    def _heads(
        self, matches: list[list[Match]], logits: list[Tensor], targets: Targets
    ) -> Iterator[_Head]:
        settings = self.settings
        if not (settings.lambda_clst or settings.lambda_sep or settings.lambda_hsic):
            return
        parts = zip(targets.cells, logits, self.vocabulary.columns, strict=False)
        owns = [c.likeliest(own, c.attributes - g.attributes.start) for c, own, g in parts]
        knowns = [*(cell.known for cell in targets.cells), None]
        others: list[Tensor | None] = [None] * len(matches)
        if settings.lambda_hsic:
            kernels = [cell_kernel(cell, len(self.vocabulary.attributes)) for cell in targets.cells]
            kernels.append(label_kernel(targets.objects))
            whole = sum(kernels[1:], kernels[0])
            others = [whole - own for own in kernels]
        yield from map(_Head, matches, [*owns, targets.objects], knowns, others)

    def _costs(self, head: _Head, separate: bool) -> Iterator[tuple[str, Tensor]]:
        """At each scale. A cost of weight 0 is not computed."""
        settings, own = self.settings, head.own
        separate = separate and settings.lambda_sep > 0 and len(head.matches[0].prototypes) > 1
        for match in head.matches:
            if settings.cluster_metric == "score":
                if settings.lambda_clst:
                    yield "clst", score_cluster_cost(match.signed_scores, own, head.known)
                if separate:
                    yield "sep", score_separation_cost(match.signed_scores, own)
            elif settings.lambda_clst or separate:
                far = match.distances() if settings.cluster_metric == "l2" else -match.dots
                if settings.lambda_clst:
                    yield "clst", cluster_cost(far, own, head.known)
                if separate:
                    yield "sep", separation_cost(far, own)
            if head.others is not None:
                kernel = settings.hsic_kernel, settings.hsic_bandwidth
                yield "hsic", dependence(match.pool(own), head.others, *kernel, head.known)

    def _logits(self, matches: list[Match]) -> Tensor:
        """Summed over scales (appendix A.4.1)."""
        pooled = self.settings.class_score == "pooled"
        scores = [match.pooled_scores if pooled else match.max_scores() for match in matches]
        return sum(scores[1:], scores[0])
