"""Task-driven modular networks (TMN; Purushwalkam et al. 2019), which each pair rewires."""

import math

import torch
from torch import Tensor, nn
from typing_extensions import override

from protoprop.methods.base import Classifier, Features, Losses, Targets
from protoprop.methods.baselines.base import Baseline, PairLinear
from protoprop.settings import World
from protoprop.settings.methods import TmnOptions

_GATING_DIM = 64
# The paper's ConceptDrop leaves this share of the seen pairs out of each step's negatives.
_CONCEPT_DROP = 0.05
# Evaluation scores the pairs in blocks of about this many activations, to save memory.
_ACTIVATIONS_PER_BLOCK = 1 << 22


class ModularNetwork(Baseline):
    """The method `tmn`, which scores a pair by running the image through a gated network.

    The network has layers of small modules. A gating network computes from the pair's two vectors
    how strongly each module feeds each module of the next layer.

    Attributes:
        first: The first layer of modules. Its only input is the image, so it has no gates.
        weights: The other layers' weights, (gated layers, modules, module dim, module dim).
        biases: Their biases, (gated layers, modules, module dim, 1).
        score: The map from the last layer's outputs to the score.
        join: The gating network's first layer.
        gate: The gating network's second layer.
    """

    settings: TmnOptions

    @override
    def build(self) -> None:
        super().build()
        module_count = self.settings.tmn_modules
        dim = self.settings.tmn_module_dim
        gated_layers = self.settings.tmn_layers - 1
        self.first = nn.Linear(self.settings.backbone_dim, module_count * dim)
        self.weights = nn.Parameter(
            torch.randn(gated_layers, module_count, dim, dim) * math.sqrt(2 / dim)
        )
        self.biases = nn.Parameter(torch.zeros(gated_layers, module_count, dim, 1))
        self.score = nn.Linear(module_count * dim, 1, bias=False)
        self.join = PairLinear(self.vectors.shape[1], _GATING_DIM)
        self.gate = nn.Linear(_GATING_DIM, gated_layers * module_count * module_count)
        # With even gates, every module would get the same input and every pair the same score.
        nn.init.normal_(self.gate.weight)

    def tasks(self, world: World = "closed") -> Tensor:
        """Compute the gating network's hidden layer for each pair, which the paper calls a task.

        Args:
            world: The pairs to describe.

        Returns:
            A tensor of shape (pairs, gating dim), as `gates` takes it.
        """
        return self.join(self.vectors, self.pairs(world)).relu()

    def gates(self, tasks: Tensor) -> Tensor:
        """Compute each pair's weights on the connections between modules.

        Args:
            tasks: The gating network's hidden layer, of shape (pairs, gating dim).

        Returns:
            A tensor of shape (pairs, gated layers, target module, source module). A module's
            incoming gates are positive and add up to 1.
        """
        module_count = self.settings.tmn_modules
        return self.gate(tasks).unflatten(1, (-1, module_count, module_count)).softmax(dim=3)

    @override
    def embed(self, features: Features) -> Tensor:
        """Return the outputs of the first layer of modules, (batch, modules × module dim)."""
        return self.first(self.project(features.pooled)).relu()

    @override
    def classifier(self, world: World = "closed") -> Classifier:
        tasks = self.tasks(world)

        def classify(embeddings: Tensor) -> Tensor:
            if torch.compiler.is_exporting():  # During an export the batch has no size yet.
                blocks: tuple[Tensor, ...] = (tasks,)
            else:
                blocks = tasks.split(max(1, _ACTIVATIONS_PER_BLOCK // max(1, embeddings.numel())))
            return torch.cat([self._run_modules(embeddings.T[None], block) for block in blocks]).T

        return classify

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the cross-entropy of each true pair against seen pairs sampled for the batch."""
        embeddings = self.embed(features)
        tasks = self.tasks()
        seen_pairs = self.seen.nonzero()[:, 0]
        negative_count = min(
            self.settings.tmn_negatives, math.ceil((1 - _CONCEPT_DROP) * len(seen_pairs))
        )
        order = torch.randperm(len(seen_pairs), device=seen_pairs.device)
        negatives = seen_pairs[order[:negative_count]]

        true_scores = self._run_modules(
            embeddings[:, :, None], tasks.index_select(0, targets.pairs)
        )
        negative_scores = self._run_modules(embeddings.T[None], tasks[negatives]).T
        is_true_pair = negatives == targets.pairs[:, None]
        negative_scores = negative_scores.masked_fill(is_true_pair, -math.inf)
        log_probabilities = torch.cat([true_scores, negative_scores], dim=1).log_softmax(dim=1)
        return {"composition": -log_probabilities[:, 0].mean()}

    def _run_modules(self, outputs: Tensor, tasks: Tensor) -> Tensor:
        """Return scores of shape (pairs, images), by running the gated layers for each pair.

        `outputs` is the first layer's, of shape (pairs or 1, modules × module dim, images).
        """
        module_count, dim = self.weights.shape[1:3]
        outputs = outputs.unflatten(1, (module_count, dim))
        layers = zip(self.gates(tasks).unbind(1), self.weights, self.biases, strict=True)
        for gates, weights, biases in layers:
            inputs = (gates @ outputs.flatten(2)).unflatten(2, (dim, -1))
            outputs = (weights @ inputs).add_(biases).relu_()
        return (self.score.weight.expand(len(tasks), 1, -1) @ outputs.flatten(1, 2))[:, 0]
