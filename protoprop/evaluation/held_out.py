"""A model's scores on images that it did not train on, cut down to the pairs that matter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import safetensors.torch
import torch
from torch import Tensor

from protoprop.data.dataset import Split
from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.loop import column_labels_in, score_blocks, scores_by_column
from protoprop.evaluation.metrics import Margins
from protoprop.methods.base import Model
from protoprop.settings import World
from protoprop.support.errors import InputError

FORMAT = 1
_RIVALS = 48  # of each side
_LOWEST = -1e4  # finite, so that it can be scaled


@dataclass(frozen=True)
class HeldOut:
    """In one group. pairs, scores: (images, columns) the true pair, or the best of several, then
        its best seen and unseen rivals.

    seen: (the world's pairs,) those that the model trained on.
    """

    pairs: Tensor
    scores: Tensor
    seen: Tensor

    @property
    def unseen(self) -> Tensor:
        """(images, columns)."""
        return ~self.seen[self.pairs]

    @property
    def has_seen_and_unseen(self) -> bool:
        return len(self.seen[self.pairs[:, 0]].unique()) == 2

    def margins(self) -> Margins:
        unseen, true, rivals = self.unseen, self.scores[:, 0], self.scores[:, 1:]
        beside = unseen[:, 1:] == unseen[:, :1]
        own, other = (rivals.where(side, -torch.inf).amax(dim=1) for side in (beside, ~beside))
        best_seen = torch.where(unseen[:, 0], other, own.maximum(true))
        parts = ~unseen[:, 0], true, other.where(true > own, torch.inf), best_seen, self.pairs[:, 0]
        return Margins(*(part.numpy() for part in parts))

    def scores_of(self, pairs: Tensor) -> Tensor:
        """pairs: another model's. One that this model dropped counts as its side's lowest."""
        ordered, order = self.pairs[:, 1:].sort(dim=1)
        wanted, rivals, unseen = pairs[:, 1:].contiguous(), self.scores[:, 1:], self.unseen[:, 1:]
        places = torch.searchsorted(ordered, wanted).clamp_max(ordered.shape[1] - 1)
        lowest = [rivals.where(side, torch.inf).amin(1, keepdim=True) for side in (~unseen, unseen)]
        found = rivals.gather(1, order.gather(1, places))
        floor = torch.where(self.seen[wanted], lowest[0], lowest[1])
        rest = found.where(ordered.gather(1, places) == wanted, floor)
        return torch.cat([self.scores[:, :1], rest], dim=1)


# In each world, for each group.
Scores = Mapping[World, Sequence[HeldOut]]


def averaged(parts: Sequence[tuple[float, HeldOut]]) -> HeldOut:
    """The weighted sum of several models' scores on the same images, on the first one's pairs."""
    first = parts[0][1]
    weighted = [weight * part.scores_of(first.pairs) for weight, part in parts]
    return replace(first, scores=torch.stack(weighted).sum(dim=0))


def held_out_scores(
    model: Model, embeddings: Tensor, vocabulary: Vocabulary, split: Split
) -> Scores:
    """Among all the pairs that a prediction would rank, for the images that are on a side."""
    found: dict[World, list[HeldOut]] = {}
    for world in get_args(World):
        groups, device = column_labels_in(vocabulary, split.labels, world), embeddings.device
        seen = [torch.tensor(cells.column.vocabulary.seen, device=device) for cells in groups]
        truths = [
            torch.tensor(cells.pairs[cells.seen_or_unseen], device=device) for cells in groups
        ]
        lists: list[list[tuple[Tensor, Tensor]]] = [[] for _ in groups]
        for parts in scores_by_column(score_blocks(model, embeddings, world), groups):
            for g, own in enumerate(parts):
                lists[g].append(shortlist(own.float(), truths[g][: len(own)], seen[g]))
                truths[g] = truths[g][len(own) :]
        found[world] = []
        for rows, mask in zip(lists, seen, strict=True):
            pairs, scores = (torch.cat(part).cpu() for part in zip(*rows, strict=True))
            found[world].append(HeldOut(pairs, scores, mask.cpu()))
    return found


def shortlist(block: Tensor, truths: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    block = (block - block.amax(dim=1, keepdim=True)).clamp_min(_LOWEST)
    rivals = block.scatter(1, truths, _LOWEST)
    truth = truths.gather(1, block.gather(1, truths).argmax(dim=1, keepdim=True))
    best = [
        rivals.where(side, -torch.inf).topk(min(_RIVALS, int(side.sum()))) for side in (seen, ~seen)
    ]
    pairs = torch.cat([truth, *(top.indices for top in best)], dim=1)
    return pairs, torch.cat([block.gather(1, truth), *(top.values for top in best)], dim=1)


def to_bytes(worlds: Scores) -> bytes:
    tensors = {
        f"{world}{group or ''}.{name}": tensor
        for world, groups in worlds.items()
        for group, held in enumerate(groups)
        for name, tensor in vars(held).items()
    }
    return safetensors.torch.save(tensors | {"format": torch.tensor(FORMAT)})


def from_bytes(content: bytes) -> Scores:
    tensors, names = safetensors.torch.load(content), ("pairs", "scores", "seen")
    if tensors["format"] > FORMAT:
        raise InputError("a fold's scores are from a later release. Upgrade protoprop-search.")
    groups = range(sum(key.startswith("open") for key in tensors) // len(names))
    return {
        world: [HeldOut(*(tensors[f"{world}{g or ''}.{name}"] for name in names)) for g in groups]
        for world in get_args(World)
    }
