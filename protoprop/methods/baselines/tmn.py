"""Task-driven modular networks (Purushwalkam et al., 2019): a pair rewires the image's network."""

import math

import torch
from torch import Tensor, nn

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, PairLinear
from protoprop.settings import World
from protoprop.settings.methods import TmnOptions

_GATING_DIM = 64
_CONCEPT_DROP = 0.05  # of the seen pairs, left out of each step's negatives
_BLOCK = 1 << 22  # activations at a time in evaluation


class ModularNetwork(Baseline):
    settings: TmnOptions

    def build(self) -> None:
        super().build()
        count, dim = self.settings.tmn_modules, self.settings.tmn_module_dim
        gated = self.settings.tmn_layers - 1  # the first layer has one input, the image
        self.first = nn.Linear(self.settings.backbone_dim, count * dim)
        self.weights = nn.Parameter(torch.randn(gated, count, dim, dim) * math.sqrt(2 / dim))
        self.biases = nn.Parameter(torch.zeros(gated, count, dim, 1))
        self.score = nn.Linear(count * dim, 1, bias=False)
        self.join = PairLinear(self.vectors.shape[1], _GATING_DIM)
        self.gate = nn.Linear(_GATING_DIM, gated * count * count)
        # With even gates, every module would get the same input and every pair the same score.
        nn.init.normal_(self.gate.weight)

    def tasks(self, world: World = "closed") -> Tensor:
        """The gating network's hidden layer: (pairs, dim)."""
        return self.join(self.vectors, self.pairs(world)).relu()

    def gates(self, tasks: Tensor) -> Tensor:
        """(pairs, layers, to, from). A module's incoming gates are positive and add up to 1."""
        count = self.settings.tmn_modules
        return self.gate(tasks).unflatten(1, (-1, count, count)).softmax(dim=3)

    def embed(self, features: Features) -> Tensor:
        return self.first(self.project(features.pooled)).relu()

    def classifier(self, world: World = "closed") -> Classifier:
        tasks = self.tasks(world)

        def classify(embeddings: Tensor) -> Tensor:
            whole = torch.compiler.is_exporting()  # then the batch has no size yet
            parts = [tasks] if whole else tasks.split(max(1, _BLOCK // max(1, embeddings.numel())))
            return torch.cat([self._scores(embeddings.T[None], part) for part in parts]).T

        return classify

    def losses(self, features: Features, targets: Targets) -> Losses:
        embeddings, tasks, seen = self.embed(features), self.tasks(), self.seen.nonzero()[:, 0]
        count = min(self.settings.tmn_negatives, math.ceil((1 - _CONCEPT_DROP) * len(seen)))
        negatives = seen[torch.randperm(len(seen), device=seen.device)[:count]]
        own = self._scores(embeddings[:, :, None], tasks.index_select(0, targets.pairs))
        others = self._scores(embeddings.T[None], tasks[negatives]).T
        others = others.masked_fill(negatives == targets.pairs[:, None], -math.inf)
        return {"composition": -torch.cat([own, others], dim=1).log_softmax(dim=1)[:, 0].mean()}

    def _scores(self, outputs: Tensor, tasks: Tensor) -> Tensor:
        """(pairs, images), from the first layer's outputs: (pairs or 1, modules × dim, images)."""
        count, dim = self.weights.shape[1:3]
        outputs = outputs.unflatten(1, (count, dim))
        layers = zip(self.gates(tasks).unbind(1), self.weights, self.biases, strict=True)
        for gates, weights, biases in layers:
            inputs = (gates @ outputs.flatten(2)).unflatten(2, (dim, -1))
            outputs = (weights @ inputs).add_(biases).relu_()
        return (self.score.weight.expand(len(tasks), 1, -1) @ outputs.flatten(1, 2))[:, 0]
