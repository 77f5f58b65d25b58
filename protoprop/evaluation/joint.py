"""Whole answers from pairs' logits: one object, with an attribute from each group.

An answer's logit is the sum of its pairs'. Given the object, the groups do not depend on each
other, so the best answers and the marginals take objects × attributes steps, and are exact.
"""

from collections.abc import Mapping
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from protoprop.data.vocabulary import AttributeColumn, Vocabulary

_NO_PAIR = -1e30  # finite, so that it can be subtracted


class JointDistribution:
    """ends: (pairs, 2) each pair's attribute and object. All logits are (images, pairs)."""

    def __init__(self, vocabulary: Vocabulary, device: torch.device | None = None) -> None:
        self.vocabulary, self.ends = vocabulary, torch.tensor(vocabulary.pairs, device=device)
        self._spans = [group.pairs for group in vocabulary.columns]
        places = [_by_object(group, len(vocabulary.pairs)) for group in vocabulary.columns]
        self._places = [torch.tensor(own, device=device) for own in places]
        counts = ((own < len(vocabulary.pairs)).sum(axis=1).tolist() for own in places)
        trained = np.stack([np.append(vocabulary.seen, False)[own].any(axis=1) for own in places])
        trained |= ~trained.any(axis=0)
        self._say = torch.tensor(trained / trained.sum(axis=0), dtype=torch.float32, device=device)
        self._answers = sum(map(prod, zip(*counts, strict=True)))

    def counting_objects_once(self, logits: Tensor) -> Tensor:
        """Each group's logits hold the same evidence for the object, which a sum would repeat.

        After this, the object's probability is the geometric mean of what the groups give it.
        A group in which the object was always blank has no say.
        """
        if len(self._spans) == 1:
            return logits
        logits = self._centred(logits)
        totals = [grid.logsumexp(dim=2) for grid in self._grids(logits)]
        parts = zip(totals, self._say, strict=True)
        shares = [say * own.where(say > 0, _NO_PAIR).log_softmax(dim=1) - own for own, say in parts]
        return logits + self._by_pair(shares)

    def best(self, logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """Each group's pair in the best answers, (images, top, groups), and their probabilities."""
        grids, top = self._grids(self._centred(logits)), min(top, self._answers)
        whole = _sum([grid.logsumexp(dim=2) for grid in grids]).logsumexp(dim=1, keepdim=True)
        peaks = _sum([grid.amax(dim=2) for grid in grids])
        objects = peaks.topk(min(top, peaks.shape[1])).indices
        # For each of those objects, the best ways to fill the groups so far.
        scores, chosen = torch.zeros_like(objects, dtype=logits.dtype)[..., None], list[Tensor]()
        for grid, places in zip(grids, self._places, strict=True):
            width = min(top, grid.shape[2])
            own = grid.gather(1, objects[..., None].expand(-1, -1, grid.shape[2])).topk(width)
            sums = (scores[..., None] + own.values[:, :, None]).flatten(2)
            scores, ways = sums.topk(min(top, sums.shape[2]))
            chosen = [pairs.gather(2, ways // width) for pairs in chosen]
            chosen.append(places[objects].gather(2, own.indices.gather(2, ways % width)))
        scores, ways = scores.flatten(1).topk(top)
        pairs = torch.stack([own.flatten(1).gather(1, ways) for own in chosen], dim=2)
        return pairs, (scores - whole).exp().clamp_max(1)

    def labels(self, pairs: Tensor) -> Tensor:
        """From each group's pair to each group's attribute and then the object."""
        ends = self.ends[pairs]
        return torch.cat([ends[..., 0], ends[..., :1, 1]], dim=-1)

    def marginals(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probability of each attribute, and of each object."""
        logits = self._centred(logits)
        totals = [grid.logsumexp(dim=2) for grid in self._grids(logits)]
        objects = _sum(totals).log_softmax(dim=1)
        pairs = (logits + self._by_pair([objects - own for own in totals])).exp()
        attributes = pairs.new_zeros(len(pairs), len(self.vocabulary.attributes))
        return attributes.index_add_(1, self.ends[:, 0], pairs).clamp_max(1), objects.exp()

    def log_probability(self, logits: Tensor, wanted: Mapping[int, int], obj: int | None) -> Tensor:
        """That an image has all these labels. wanted: an attribute for some of the groups."""
        logits, fits = self._centred(logits), torch.ones_like(self.ends[:, 0], dtype=torch.bool)
        for group, attribute in wanted.items():
            fits[self._spans[group]] = self.ends[self._spans[group], 0] == attribute
        if obj is not None:
            fits &= self.ends[:, 1] == obj
        part, whole = (
            _sum([grid.logsumexp(dim=2) for grid in self._grids(own)]).logsumexp(dim=1)
            for own in (logits.where(fits, _NO_PAIR), logits)
        )
        return part - whole

    def _centred(self, logits: Tensor) -> Tensor:
        """A large bias would else take the digits of every difference."""
        parts = (logits[:, span] for span in self._spans)
        return torch.cat([own - own.amax(dim=1, keepdim=True) for own in parts], dim=1)

    def _grids(self, logits: Tensor) -> list[Tensor]:
        """For each group: (images, objects, the most pairs that an object has)."""
        padded = pad(logits, (0, 1), value=_NO_PAIR)
        return [padded[:, places] for places in self._places]

    def _by_pair(self, of_objects: list[Tensor]) -> Tensor:
        parts = zip(of_objects, self._spans, strict=True)
        return torch.cat([own[:, self.ends[span, 1]] for own, span in parts], dim=1)


def _by_object(column: AttributeColumn, filler: int) -> np.ndarray:
    """A row for each object, with its pairs in the group."""
    objects = column.vocabulary.pairs[:, 1]
    order = objects.argsort(kind="stable")
    ranks = np.arange(len(order)) - objects[order].searchsorted(objects[order])
    places = np.full((len(column.vocabulary.objects), ranks.max() + 1), filler)
    places[objects[order], ranks] = order + column.pairs.start
    return places


def _sum(parts: list[Tensor]) -> Tensor:
    return sum(parts[1:], parts[0])
