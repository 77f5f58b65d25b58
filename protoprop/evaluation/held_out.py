"""A model's scores on images that it did not train on, cut down to the pairs that matter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import safetensors.torch
import torch
from torch import Tensor

from protoprop.data.dataset import Split, Vocabulary
from protoprop.evaluation.loop import in_world, score_blocks
from protoprop.evaluation.metrics import Margins
from protoprop.methods.base import Model
from protoprop.settings import World

FORMAT = 1
_RIVALS = 48  # of each side
_LOWEST = -1e4  # finite, so that it can be scaled


@dataclass(frozen=True)
class HeldOut:
    """pairs, scores: (images, columns) the true pair, then its best seen and unseen rivals.

    seen: (the world's pairs,) those that the model trained on.
    """

    pairs: Tensor
    scores: Tensor
    seen: Tensor

    @property
    def unseen(self) -> Tensor:
        """(images, columns)."""
        return ~self.seen[self.pairs]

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


def averaged(parts: Sequence[tuple[float, HeldOut]]) -> HeldOut:
    """The weighted sum of several models' scores on the same images, on the first one's pairs."""
    first = parts[0][1]
    weighted = [weight * part.scores_of(first.pairs) for weight, part in parts]
    return replace(first, scores=torch.stack(weighted).sum(dim=0))


def hold_out(
    model: Model, embeddings: Tensor, vocabulary: Vocabulary, split: Split
) -> dict[World, HeldOut]:
    """In each world, among all the pairs that a prediction would rank."""
    found: dict[World, HeldOut] = {}
    for world in get_args(World):
        seen = torch.tensor(in_world(vocabulary, world).seen)
        places = vocabulary.open_indices()[split.labels] if world == "open" else split.labels
        labels, rows, start = torch.tensor(places)[:, None], [], 0
        for block in score_blocks(model, embeddings, world):
            truth = labels[start : (start := start + len(block))]
            rows.append(shortlist(block.float(), truth.to(block.device), seen.to(block.device)))
        pairs, scores = (torch.cat(part).cpu() for part in zip(*rows, strict=True))
        found[world] = HeldOut(pairs, scores, seen)
    return found


def shortlist(block: Tensor, truth: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    block = (block - block.amax(dim=1, keepdim=True)).clamp_min(_LOWEST)
    rivals = block.scatter(1, truth, _LOWEST)
    best = [
        rivals.where(side, -torch.inf).topk(min(_RIVALS, int(side.sum()))) for side in (seen, ~seen)
    ]
    pairs = torch.cat([truth, *(top.indices for top in best)], dim=1)
    return pairs, torch.cat([block.gather(1, truth), *(top.values for top in best)], dim=1)


def to_bytes(worlds: Mapping[World, HeldOut]) -> bytes:
    tensors = {f"{w}.{name}": t for w, held in worlds.items() for name, t in vars(held).items()}
    return safetensors.torch.save(tensors | {"format": torch.tensor(FORMAT)})


def from_bytes(content: bytes) -> dict[World, HeldOut]:
    tensors, names = safetensors.torch.load(content), ("pairs", "scores", "seen")
    return {w: HeldOut(*(tensors[f"{w}.{name}"] for name in names)) for w in get_args(World)}
