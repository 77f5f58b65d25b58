"""A model's scores on images that it did not train on, cut down to a shortlist of pairs per image.

Calibration and ensemble selection work from these, so they need neither the model nor the images.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import safetensors.torch
import torch
from torch import Tensor

from protoprop.data.dataset import Split
from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.loop import column_labels_in, model_score_blocks, scores_by_column
from protoprop.evaluation.metrics import Margins
from protoprop.methods.base import Model
from protoprop.settings import World
from protoprop.support.errors import InputError

FORMAT = 1
# A shortlist has up to this many wrong seen pairs, and as many wrong unseen pairs.
_WRONG_PAIRS_PER_KIND = 48
# The floor of the scores is finite, so that they can be scaled.
_LOWEST_SCORE = -1e4


@dataclass(frozen=True)
class HeldOutScores:
    """A model's scores on held-out images, in one attribute column and one world.

    Each image has a shortlist of pairs. The first is its true pair, or the best of several. Then
    come the wrong seen pairs that score highest, and then the wrong unseen pairs that do. The
    names of the fields are stored as keys.

    Args:
        pairs: The shortlists as indices into the column's pairs, of shape (images, shortlist).
        scores: The scores of those pairs, in the same shape.
        seen: A mask of the pairs that the model trained on, of shape (the column's pairs,).
    """

    pairs: Tensor
    scores: Tensor
    seen: Tensor

    @property
    def unseen(self) -> Tensor:
        """A mask of the shortlists' unseen pairs, of shape (images, shortlist)."""
        return ~self.seen[self.pairs]

    @property
    def has_seen_and_unseen(self) -> bool:
        """Whether there are images of both seen and unseen pairs, as a harmonic mean needs."""
        return len(self.seen[self.pairs[:, 0]].unique()) == 2

    def margins(self) -> Margins:
        """Return the margins from which top-1 accuracy follows at any bias."""
        unseen = self.unseen
        true_scores = self.scores[:, 0]
        wrong_scores = self.scores[:, 1:]
        # The two kinds of pair are seen and unseen. The bias cannot reorder the pairs of one kind.
        is_same_kind = unseen[:, 1:] == unseen[:, :1]
        best_same_kind = wrong_scores.where(is_same_kind, -torch.inf).amax(dim=1)
        best_other_kind = wrong_scores.where(~is_same_kind, -torch.inf).amax(dim=1)
        best_seen = torch.where(unseen[:, 0], best_other_kind, best_same_kind.maximum(true_scores))
        score_to_beat = best_other_kind.where(true_scores > best_same_kind, torch.inf)
        return Margins(
            seen=(~unseen[:, 0]).numpy(),
            true_score=true_scores.numpy(),
            score_to_beat=score_to_beat.numpy(),
            kth_seen_score=best_seen.numpy(),
            pair=self.pairs[:, 0].numpy(),
        )

    def scores_of(self, pairs: Tensor) -> Tensor:
        """Look up this model's scores for another model's shortlists of the same images.

        Args:
            pairs: The other model's `pairs`, of shape (images, shortlist).

        Returns:
            Scores of the same shape. A seen pair that is not on this model's shortlist gets the
            lowest seen score that is, and likewise for an unseen pair.
        """
        wanted = pairs[:, 1:].contiguous()
        wrong_scores = self.scores[:, 1:]
        sorted_pairs, order = self.pairs[:, 1:].sort(dim=1)
        positions = torch.searchsorted(sorted_pairs, wanted).clamp_max(sorted_pairs.shape[1] - 1)
        is_shortlisted = sorted_pairs.gather(1, positions) == wanted
        shortlisted_scores = wrong_scores.gather(1, order.gather(1, positions))

        unseen = self.unseen[:, 1:]
        lowest_seen = wrong_scores.where(~unseen, torch.inf).amin(dim=1, keepdim=True)
        lowest_unseen = wrong_scores.where(unseen, torch.inf).amin(dim=1, keepdim=True)
        fallback_scores = torch.where(self.seen[wanted], lowest_seen, lowest_unseen)
        wanted_scores = shortlisted_scores.where(is_shortlisted, fallback_scores)
        return torch.cat([self.scores[:, :1], wanted_scores], dim=1)


# This holds a model's held-out scores by world, and then for each attribute column.
ScoresByWorld = Mapping[World, Sequence[HeldOutScores]]


def weighted_sum_of_scores(parts: Sequence[tuple[float, HeldOutScores]]) -> HeldOutScores:
    """Compute the weighted sum of several models' scores on the same images.

    Args:
        parts: Each model's weight and scores. The weights are not normalised.

    Returns:
        The summed scores, on the first model's shortlists.
    """
    _, first = parts[0]
    weighted = [weight * scores.scores_of(first.pairs) for weight, scores in parts]
    return replace(first, scores=torch.stack(weighted).sum(dim=0))


def held_out_scores(
    model: Model, embeddings: Tensor, vocabulary: Vocabulary, split: Split
) -> ScoresByWorld:
    """Score a split in both worlds, and keep each image's shortlist.

    All the pairs that a prediction would rank compete, and not only the split's `candidate` pairs.
    A column leaves out an image whose cell is blank, or mixes seen and unseen pairs.

    Args:
        model: The model, which is put into evaluation mode and left so.
        embeddings: Its embeddings of the split's images, of shape (images, ...).
        vocabulary: The pairs that the data lists.
        split: The images' labels.

    Returns:
        The scores by world and then for each attribute column, on the CPU.
    """
    return {
        world: _held_out_scores_in(world, model, embeddings, vocabulary, split)
        for world in get_args(World)
    }


def _held_out_scores_in(
    world: World, model: Model, embeddings: Tensor, vocabulary: Vocabulary, split: Split
) -> list[HeldOutScores]:
    columns = column_labels_in(vocabulary, split.labels, world)
    device = embeddings.device
    seen_masks = [torch.tensor(labels.column.vocabulary.seen, device=device) for labels in columns]
    remaining_labels = [
        torch.tensor(labels.pairs[labels.seen_or_unseen], device=device) for labels in columns
    ]
    shortlists: list[list[tuple[Tensor, Tensor]]] = [[] for _ in columns]
    for column_blocks in scores_by_column(model_score_blocks(model, embeddings, world), columns):
        for index, block in enumerate(column_blocks):
            true_pairs = remaining_labels[index][: len(block)]
            remaining_labels[index] = remaining_labels[index][len(block) :]
            shortlists[index].append(shortlist(block.float(), true_pairs, seen_masks[index]))

    by_column = []
    for blocks, seen in zip(shortlists, seen_masks, strict=True):
        pair_parts, score_parts = zip(*blocks, strict=True)
        pairs = torch.cat(pair_parts).cpu()
        scores = torch.cat(score_parts).cpu()
        by_column.append(HeldOutScores(pairs, scores, seen.cpu()))
    return by_column


def shortlist(block: Tensor, true_pairs: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Keep each image's true pair, and its highest-scoring wrong seen and wrong unseen pairs.

    Args:
        block: Scores of shape (images, pairs).
        true_pairs: Each image's correct pairs, of shape (images, values). The best of them is kept.
        seen: A mask of the training pairs, of shape (pairs,).

    Returns:
        The fields `pairs` and `scores` of `HeldOutScores`. Each image's scores are shifted so
        that the highest is 0.
    """
    block = (block - block.amax(dim=1, keepdim=True)).clamp_min(_LOWEST_SCORE)
    wrong_scores = block.scatter(1, true_pairs, _LOWEST_SCORE)
    best_true_pair = true_pairs.gather(1, block.gather(1, true_pairs).argmax(dim=1, keepdim=True))
    pairs = [best_true_pair]
    scores = [block.gather(1, best_true_pair)]
    for mask in seen, ~seen:
        count = min(_WRONG_PAIRS_PER_KIND, int(mask.sum()))
        best_wrong = wrong_scores.where(mask, -torch.inf).topk(count)
        pairs.append(best_wrong.indices)
        scores.append(best_wrong.values)
    return torch.cat(pairs, dim=1), torch.cat(scores, dim=1)


def scores_to_bytes(worlds: ScoresByWorld) -> bytes:
    """Serialise a model's held-out scores.

    Args:
        worlds: The scores by world, and then for each attribute column.

    Returns:
        The content of a safetensors file.
    """
    tensors = {}
    for world, columns in worlds.items():
        for index, column in enumerate(columns):
            for field, tensor in vars(column).items():
                tensors[_tensor_key(world, index, field)] = tensor
    return safetensors.torch.save(tensors | {"format": torch.tensor(FORMAT)})


def scores_from_bytes(content: bytes) -> ScoresByWorld:
    """Read held-out scores that `scores_to_bytes` serialised.

    Args:
        content: The content of the safetensors file.

    Returns:
        The scores by world, and then for each attribute column.

    Raises:
        InputError: A later release wrote them, in a format that this one does not know.
    """
    tensors = safetensors.torch.load(content)
    if tensors["format"] > FORMAT:
        raise InputError("a fold's scores are from a later release. Upgrade protoprop-search.")
    fields = ("pairs", "scores", "seen")
    column_count = sum(key.startswith("open") for key in tensors) // len(fields)

    def read_column(world: World, index: int) -> HeldOutScores:
        return HeldOutScores(*(tensors[_tensor_key(world, index, field)] for field in fields))

    return {
        world: [read_column(world, index) for index in range(column_count)]
        for world in get_args(World)
    }


def _tensor_key(world: World, column_index: int, field: str) -> str:
    """Return a stored key, such as "open.pairs" for the first column and "open1.pairs" next."""
    return f"{world}{column_index or ''}.{field}"
