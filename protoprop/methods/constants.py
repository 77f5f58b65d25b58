"""A constant term in the score of every pair, seen or unseen.

A softmax over the seen pairs cannot learn such a term for the unseen ones, so it is computed.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.pairs import PairIndex
from protoprop.methods.targets import Targets


class PairConstants(nn.Module):
    """A number for each attribute × object, which a method adds to that pair's score.

    Args:
        vocabulary: The pairs that the model knows.

    Attributes:
        values: A stored buffer of shape (open-world pairs,). It is 0 until the method fills it.
    """

    values: Tensor

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._closed_world = vocabulary
        self._open_world = vocabulary.open_world()
        self.register_buffer("values", torch.zeros(len(self._open_world.seen)))

    def for_pairs(self, pairs: PairIndex) -> Tensor:
        """Look up the constants of a set of pairs.

        Args:
            pairs: The pairs of one world.

        Returns:
            Their constants, of shape (pairs,).
        """
        return self.values[pairs.attributes * len(self._closed_world.objects) + pairs.objects]

    def log_prior(self, targets: Targets) -> Tensor:
        """Compute the log of each pair's number of training images, centred in its column.

        Args:
            targets: The labels of all the training images.

        Returns:
            A tensor of shape (open-world pairs,). The seen pairs of each attribute column average
            0. An unseen pair has 0, as if its count were the geometric mean of theirs.
        """
        open_indices = torch.tensor(self._closed_world.open_indices(), device=self.values.device)
        counts = torch.zeros_like(self.values)
        for column_targets in targets.cells:
            if column_targets.given is None:
                pairs = column_targets.pairs.flatten()
            else:
                pairs = column_targets.pairs[column_targets.given]
            counts += torch.bincount(open_indices[pairs], minlength=len(counts))
        log_counts = counts.clamp_min(1).log()
        for column in self._open_world.columns:
            trained = counts[column.pairs] > 0
            total = log_counts[column.pairs].sum()
            log_counts[column.pairs] -= trained * total / trained.sum().clamp_min(1)
        return log_counts

    def extrapolate(self, energies: Iterable[Tensor], offsets: Tensor | float = 0.0) -> Tensor:
        """Compute the constants of compositional risk minimisation (Mahajan et al. 2025).

        A pair's constant is minus the log of the mean, over the training images, of exp(energy)
        divided by the softmax's sum over the seen pairs. So no pair wins by having a high energy
        for every image. This does not change `values`.

        Args:
            energies: The training images' scores without constants, in batches of shape
                (batch, open-world pairs).
            offsets: What training's softmax added to each pair's energy.

        Returns:
            The constants, of shape (open-world pairs,).
        """
        unseen = torch.tensor(~self._open_world.seen, device=self.values.device)
        log_total = torch.full_like(self.values, -math.inf)
        image_count = 0
        for batch in energies:
            logits = (batch + offsets).masked_fill(unseen, -math.inf)
            log_ratios = [
                batch[:, column.pairs] - logits[:, column.pairs].logsumexp(dim=1, keepdim=True)
                for column in self._open_world.columns
            ]
            log_total = log_total.logaddexp(torch.cat(log_ratios, dim=1).logsumexp(dim=0))
            image_count += len(batch)
        return math.log(image_count) - log_total
