"""Compositional risk minimisation (Mahajan et al., ICML 2025), with linear energies."""

import math

import torch
from torch import Tensor, nn
from typing_extensions import override

from protoprop.methods.base import Features, Losses, Targets, TrainingSet
from protoprop.methods.baselines.linear import LinearHead
from protoprop.methods.embedding import Dropout
from protoprop.methods.pairs import register_constants
from protoprop.settings.methods import CrmOptions

# The projection's weights are scaled as if the features had this width, so that one learning rate
# suits every backbone.
_REFERENCE_WIDTH = 1000


class Crm(LinearHead):
    """The method `crm`, which learns additive energies by a softmax over the seen pairs.

    Before the model is scored, each pair, seen or unseen, gets a constant that is computed from
    the training images' energies.

    Attributes:
        weight: The projection from features to energies, (primitives, width). It starts at zero.
        offsets: A learned term in each seen pair's logit, (seen pairs,). Only training uses it.
        prior: The log of how common each pair is in training, (open-world pairs,).
    """

    settings: CrmOptions
    capturable = True
    handles_groups = True
    _softmax_pairs = "seen"
    prior: Tensor
    _seen_in_grid: Tensor  # (seen pairs,): each seen pair's index in the open world

    @override
    def build(self) -> None:
        super().build()
        vocabulary = self.vocabulary
        primitive_count = len(vocabulary.attributes) + len(vocabulary.objects)
        self.dropout = Dropout(self.settings.feature_dropout)
        self.weight = nn.Parameter(torch.zeros(primitive_count, self.width))
        self.offsets = nn.Parameter(torch.zeros(int(vocabulary.seen.sum())))
        self.register_buffer("prior", torch.zeros_like(self.constants.values))
        register_constants(self, _seen_in_grid=vocabulary.open_indices()[vocabulary.seen])
        self._gain = _REFERENCE_WIDTH / self.width / math.sqrt(10)

    @override
    def before_training(self, images: TrainingSet) -> None:
        """Fit the standardisation, and count how common each pair is."""
        super().before_training(images)
        self.prior.copy_(self.constants.log_prior(images.targets))

    @override
    def embed(self, features: Features) -> Tensor:
        """Return the energy of each attribute and then of each object, (batch, primitives)."""
        return self.dropout(self.standardised(features)) @ self.weight.T * self._gain

    @override
    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the cross-entropy of energy + log prior + offset, over the seen pairs."""
        energies = self._worlds["seen"].add(self.embed(features))
        logits = energies + self.prior[self._seen_in_grid] + self.offsets
        return {"composition": self.pair_loss(logits, targets)}

    @override
    def before_scoring(self, images: TrainingSet) -> None:
        """Compute the constants that replace the learned offsets, for unseen pairs too."""
        offsets = self.prior.index_add(0, self._seen_in_grid, self.offsets)
        pair_energies = self.energy_function("open")
        energies = (pair_energies(self.embed(features)) for features in images.features())
        constants = self.constants.extrapolate(energies, offsets)
        self.constants.values.copy_(constants + self.settings.prior_weight * self.prior)
