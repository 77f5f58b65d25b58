"""A constant for every pair, seen or not, which a softmax over the seen pairs cannot learn."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.pairs import PairIndex
from protoprop.methods.targets import Targets


class PairConstants(nn.Module):
    """Holds a number for each attribute × object, which is added to that pair's score.

    Args:
        vocabulary: The pairs that the model knows.
    """

    values: Tensor

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._known, self._opened = vocabulary, vocabulary.opened()
        self.register_buffer("values", torch.zeros(len(self._opened.seen)))

    def of(self, pairs: PairIndex) -> Tensor:
        """Return the constants of these pairs."""
        return self.values[pairs.attributes * len(self._known.objects) + pairs.objects]

    def log_prior(self, targets: Targets) -> Tensor:
        """Return the log of each pair's number of training images, relative to its group's mean.

        An unseen pair has 0, which is the geometric mean of the seen ones.
        """
        places = torch.tensor(self._known.open_indices(), device=self.values.device)
        counts = torch.zeros_like(self.values)
        for cell in targets.cells:
            pairs = cell.pairs.flatten() if cell.given is None else cell.pairs[cell.given]
            counts += torch.bincount(places[pairs], minlength=len(counts))
        logs = counts.clamp_min(1).log()
        for group in self._opened.columns:
            trained = counts[group.pairs] > 0
            logs[group.pairs] -= trained * logs[group.pairs].sum() / trained.sum().clamp_min(1)
        return logs

    def extrapolated(self, energies: Iterable[Tensor], offsets: Tensor | float = 0.0) -> Tensor:
        """Return the constants of compositional risk minimisation (Mahajan et al. 2025).

        A pair's is minus the log of the mean, over the training images, of exp(energy) divided by
        the softmax's sum over the seen pairs. So no pair wins by having high energies everywhere.

        Args:
            energies: Batches of the training images' energies, (batch, every pair).
            offsets: What training's softmax added to each pair's energy.

        Returns:
            A constant for every pair.
        """
        unseen = torch.tensor(~self._opened.seen, device=self.values.device)
        total, count = torch.full_like(self.values, -math.inf), 0
        for batch in energies:
            logits = (batch + offsets).masked_fill(unseen, -math.inf)
            ratios = [
                batch[:, group.pairs] - logits[:, group.pairs].logsumexp(dim=1, keepdim=True)
                for group in self._opened.columns
            ]
            total = total.logaddexp(torch.cat(ratios, dim=1).logsumexp(dim=0))
            count += len(batch)
        return math.log(count) - total
