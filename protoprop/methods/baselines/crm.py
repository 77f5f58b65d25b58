"""Compositional risk minimisation (Mahajan et al., ICML 2025), with linear energies."""

import math

import torch
from torch import Tensor, nn

from protoprop.methods.base import Features, Losses, Targets, TrainingSet
from protoprop.methods.baselines.linear import LinearHead
from protoprop.methods.embedding import Dropout
from protoprop.methods.pairs import register_constants
from protoprop.settings.methods import CrmOptions

# The projection's weights are scaled as if the features had this width, so that one rate suits all.
_REFERENCE_WIDTH = 1000


class Crm(LinearHead):
    """Learns additive energies by a softmax over the seen pairs, and then every pair's constant."""

    settings: CrmOptions
    capturable = handles_groups = True
    _softmax_pairs = "seen"
    prior: Tensor
    _seen_in_grid: Tensor

    def build(self) -> None:
        """Make the projection, which starts at zero, and the seen pairs' learned offsets."""
        super().build()
        vocabulary = self.vocabulary
        labels = len(vocabulary.attributes) + len(vocabulary.objects)
        self.dropout = Dropout(self.settings.feature_dropout)
        self.weight = nn.Parameter(torch.zeros(labels, self.width))
        self.offsets = nn.Parameter(torch.zeros(int(vocabulary.seen.sum())))
        self.register_buffer("prior", torch.zeros_like(self.constants.values))
        register_constants(self, _seen_in_grid=vocabulary.open_indices()[vocabulary.seen])
        self._gain = _REFERENCE_WIDTH / self.width / math.sqrt(10)

    def before_training(self, images: TrainingSet) -> None:
        """Find the standardisation, and how common each pair is."""
        super().before_training(images)
        self.prior.copy_(self.constants.log_prior(images.targets))

    def embed(self, features: Features) -> Tensor:
        """Return each attribute's energy, and then each object's."""
        return self.dropout(self.standardised(features)) @ self.weight.T * self._gain

    def losses(self, features: Features, targets: Targets) -> Losses:
        """Return the cross-entropy of energy + log prior + offset, over the seen pairs."""
        energies = self._worlds["seen"].add(self.embed(features))
        logits = energies + self.prior[self._seen_in_grid] + self.offsets
        return {"composition": self.pair_loss(logits, targets)}

    def before_scoring(self, images: TrainingSet) -> None:
        """Replace the learned offsets by constants that unseen pairs have too."""
        offsets = self.prior.index_add(0, self._seen_in_grid, self.offsets)
        energies = map(self.energies("open"), map(self.embed, images.features()))
        constants = self.constants.extrapolated(energies, offsets)
        self.constants.values.copy_(constants + self.settings.prior_weight * self.prior)
