"""Turns the pairs' logits into whole answers: an object, with an attribute from each column.

An answer's logit is the sum of its pairs' logits. Given the object, the attribute columns are
independent. So the best answers and the marginals are exact, and take only objects × attributes
steps.
"""

from collections.abc import Mapping
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from protoprop.data.vocabulary import AttributeColumn, Vocabulary

# This is the logit of a pair that does not exist. It is finite, so that it can be subtracted.
_NO_PAIR = -1e30


class JointDistribution:
    """The probability distribution over whole answers that the pairs' logits define.

    With one attribute column, an answer is a pair and the distribution is a plain softmax. The
    object holds no logits itself: each method takes them, in the shape (images, pairs).

    Args:
        vocabulary: The pairs of the world to answer in.
        device: Where the logits will be.

    Attributes:
        ends: Each pair's attribute and object, of shape (pairs, 2).
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device | None = None) -> None:
        self.vocabulary = vocabulary
        self.ends = torch.tensor(vocabulary.pairs, device=device)
        self._column_slices = [column.pairs for column in vocabulary.columns]
        padding = len(vocabulary.pairs)
        tables = [_pairs_by_object(column, padding) for column in vocabulary.columns]
        self._pairs_by_object = [torch.tensor(table, device=device) for table in tables]

        # For each object, the columns that saw it in training share the vote on it equally. If
        # none did, all of them do. The weights have the shape (columns, objects).
        is_seen = np.append(vocabulary.seen, False)
        has_vote = np.stack([is_seen[table].any(axis=1) for table in tables])
        has_vote |= ~has_vote.any(axis=0)
        self._vote_weights = torch.tensor(
            has_vote / has_vote.sum(axis=0), dtype=torch.float32, device=device
        )

        pair_counts = [(table < padding).sum(axis=1).tolist() for table in tables]
        self._answer_count = sum(prod(counts) for counts in zip(*pair_counts, strict=True))

    def count_objects_once(self, logits: Tensor) -> Tensor:
        """Correct the logits, so that their sum over the columns counts the object only once.

        Each column's logits hold the same evidence for the object, which a plain sum would repeat.
        After the correction, an object's probability is the normalised geometric mean of those that
        the columns give it. A column that was blank for all the object's training images is left
        out of that mean. Apply this before the other methods.

        Args:
            logits: Shape (images, pairs).

        Returns:
            Logits of the same shape. With one attribute column they are unchanged.
        """
        if len(self._column_slices) == 1:
            return logits
        logits = self._subtract_maxima(logits)
        corrections = []
        for object_logits, weights in zip(
            self._object_logits(logits), self._vote_weights, strict=True
        ):
            log_probabilities = object_logits.where(weights > 0, _NO_PAIR).log_softmax(dim=1)
            corrections.append(weights * log_probabilities - object_logits)
        return logits + self._spread_to_pairs(corrections)

    def best(self, logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """Find each image's likeliest answers, the best first.

        Args:
            logits: Shape (images, pairs).
            top: How many answers to give. There are fewer if the world has fewer.

        Returns:
            Each answer's pair in each column, of shape (images, top, columns), and the answers'
            probabilities, of shape (images, top).
        """
        grids = self._grids(self._subtract_maxima(logits))
        top = min(top, self._answer_count)
        object_logits = _sum([grid.logsumexp(dim=2) for grid in grids])
        log_normaliser = object_logits.logsumexp(dim=1, keepdim=True)
        # Only an object whose best answer is among the best can have any answer there.
        best_by_object = _sum([grid.amax(dim=2) for grid in grids])
        objects = best_by_object.topk(min(top, best_by_object.shape[1])).indices

        # For each of those objects, a beam holds the best ways to fill the columns so far. Its
        # tensors have the shape (images, objects, beam width).
        beam_scores = torch.zeros_like(objects, dtype=logits.dtype)[..., None]
        beam_pairs: list[Tensor] = []
        for grid, table in zip(grids, self._pairs_by_object, strict=True):
            width = min(top, grid.shape[2])
            options = grid.gather(1, objects[..., None].expand(-1, -1, grid.shape[2])).topk(width)
            extended_scores = (beam_scores[..., None] + options.values[:, :, None]).flatten(2)
            beam_scores, survivors = extended_scores.topk(min(top, extended_scores.shape[2]))
            beam_pairs = [pairs.gather(2, survivors // width) for pairs in beam_pairs]
            chosen_options = options.indices.gather(2, survivors % width)
            beam_pairs.append(table[objects].gather(2, chosen_options))

        scores, winners = beam_scores.flatten(1).topk(top)
        answers = torch.stack([pairs.flatten(1).gather(1, winners) for pairs in beam_pairs], dim=2)
        return answers, (scores - log_normaliser).exp().clamp_max(1)

    def labels(self, pairs: Tensor) -> Tensor:
        """Convert answers from pairs to attributes and an object.

        Args:
            pairs: Each answer's pair in each column, of shape (..., columns).

        Returns:
            Each column's attribute followed by the object, as indices of shape (..., columns + 1).
        """
        ends = self.ends[pairs]
        return torch.cat([ends[..., 0], ends[..., :1, 1]], dim=-1)

    def marginals(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the probability of each attribute and of each object, by itself.

        Args:
            logits: Shape (images, pairs).

        Returns:
            The attributes' probabilities (images, attributes), which add up to 1 in each column,
            and the objects' probabilities (images, objects).
        """
        logits = self._subtract_maxima(logits)
        logits_by_column = self._object_logits(logits)
        object_log_probabilities = _sum(logits_by_column).log_softmax(dim=1)
        corrections = [object_log_probabilities - column for column in logits_by_column]
        pair_probabilities = (logits + self._spread_to_pairs(corrections)).exp()
        attribute_probabilities = pair_probabilities.new_zeros(
            len(pair_probabilities), len(self.vocabulary.attributes)
        )
        attribute_probabilities.index_add_(1, self.ends[:, 0], pair_probabilities)
        return attribute_probabilities.clamp_max(1), object_log_probabilities.exp()

    def log_probability(self, logits: Tensor, wanted: Mapping[int, int], obj: int | None) -> Tensor:
        """Compute the log-probability that each image has all the given labels.

        Args:
            logits: Shape (images, pairs).
            wanted: An attribute's index for some of the columns, by the column's index. The other
                columns may have any value.
            obj: The object's index, or None for any object.

        Returns:
            A tensor of shape (images,).
        """
        logits = self._subtract_maxima(logits)
        matches = torch.ones_like(self.ends[:, 0], dtype=torch.bool)
        for column, attribute in wanted.items():
            pairs = self._column_slices[column]
            matches[pairs] = self.ends[pairs, 0] == attribute
        if obj is not None:
            matches &= self.ends[:, 1] == obj
        matching_logits = logits.where(matches, _NO_PAIR)
        log_matching = _sum(self._object_logits(matching_logits)).logsumexp(dim=1)
        log_normaliser = _sum(self._object_logits(logits)).logsumexp(dim=1)
        return log_matching - log_normaliser

    def _subtract_maxima(self, logits: Tensor) -> Tensor:
        """Shift each column's best logit to 0, so that a large bias costs no precision."""
        columns = [logits[:, pairs] for pairs in self._column_slices]
        return torch.cat([column - column.amax(dim=1, keepdim=True) for column in columns], dim=1)

    def _grids(self, logits: Tensor) -> list[Tensor]:
        """Arrange each column's logits as (images, objects, the most pairs that an object has)."""
        padded = pad(logits, (0, 1), value=_NO_PAIR)
        return [padded[:, table] for table in self._pairs_by_object]

    def _object_logits(self, logits: Tensor) -> list[Tensor]:
        """Sum out each column's attributes, which leaves (images, objects) for each column."""
        return [grid.logsumexp(dim=2) for grid in self._grids(logits)]

    def _spread_to_pairs(self, values_by_column: list[Tensor]) -> Tensor:
        """Give each pair its object's value, from (images, objects) for each column."""
        pair_values = [
            values[:, self.ends[pairs, 1]]
            for values, pairs in zip(values_by_column, self._column_slices, strict=True)
        ]
        return torch.cat(pair_values, dim=1)


def _pairs_by_object(column: AttributeColumn, padding: int) -> np.ndarray:
    """Return a table with a row for each object, which lists its pairs in this column.

    The entries are indices into all the columns' pairs, and short rows are filled with `padding`.
    """
    objects = column.vocabulary.pairs[:, 1]
    order = objects.argsort(kind="stable")
    sorted_objects = objects[order]
    positions = np.arange(len(order)) - sorted_objects.searchsorted(sorted_objects)
    table = np.full((len(column.vocabulary.objects), positions.max() + 1), padding)
    table[sorted_objects, positions] = order + column.pairs.start
    return table


def _sum(tensors: list[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
