"""A batch's labels, and the cross-entropy for labels that may be blank or hold several values.

A cell is one image's entry in one attribute column of the data's table.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

# This stands for log(0). It is finite, so that a blank cell's gradient is 0 and not NaN.
_LOG_ZERO = -1e30


class ColumnTargets(NamedTuple):
    """A batch's labels in one attribute column.

    Each tensor has the shape (batch, values), where `values` is the most that any cell holds.

    Args:
        pairs: Indices into all the model's closed-world pairs.
        attributes: Indices into all the model's attributes, and not only this column's.
        given: A mask of the entries that are values, and not padding. None means that each image
            has exactly one value.
    """

    pairs: Tensor
    attributes: Tensor
    given: Tensor | None = None

    @property
    def known(self) -> Tensor | None:
        """A (batch,) mask of the images whose cell is not blank, or None if `given` is."""
        return None if self.given is None else self.given[:, 0]

    def loss(self, logits: Tensor, classes: Tensor, smoothing: float) -> Tensor:
        """Compute a cross-entropy in which any of a cell's values counts as correct.

        Args:
            logits: Shape (batch, classes).
            classes: The correct classes as indices into the columns of `logits`, of shape
                (batch, values).
            smoothing: The label smoothing, from 0 to 1.

        Returns:
            Minus the log of the correct classes' summed probability, averaged over the images
            whose cell is not blank.
        """
        if self.given is None:
            return cross_entropy(logits, classes[:, 0], label_smoothing=smoothing)
        log_probabilities = logits.log_softmax(dim=1)
        log_likelihoods = self._gather_correct(log_probabilities, classes).logsumexp(dim=1)
        if smoothing:
            log_likelihoods = log_likelihoods.lerp(log_probabilities.mean(dim=1), smoothing)
        return -masked_mean(log_likelihoods, self.known)

    def loss_of_mask(self, logits: Tensor, correct: Tensor) -> Tensor:
        """Compute `loss` without smoothing, for correct classes that are given as a mask.

        Args:
            logits: Shape (batch, classes).
            correct: A mask of the same shape.

        Returns:
            Minus the log of the masked classes' summed probability, averaged over the images whose
            cell is not blank.
        """
        log_likelihoods = logits.log_softmax(dim=1).where(correct, _LOG_ZERO).logsumexp(dim=1)
        return -masked_mean(log_likelihoods, self.known)

    def likeliest_class(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Choose one label for each image: the correct class with the highest logit.

        Args:
            logits: Shape (batch, classes).
            classes: The correct classes as indices into the columns of `logits`, of shape
                (batch, values).

        Returns:
            Class indices of shape (batch,). An image whose cell is blank gets 0.
        """
        if self.given is None:
            return classes[:, 0]
        best = self._gather_correct(logits.detach(), classes).argmax(dim=1, keepdim=True)
        return (classes * self.given).gather(1, best)[:, 0]

    def _gather_correct(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Return the correct classes' logits, (batch, values), with `_LOG_ZERO` for padding."""
        assert self.given is not None
        return logits.gather(1, classes * self.given).where(self.given, _LOG_ZERO)


class _TargetFields(NamedTuple):
    """These fields are a class apart, so that `Targets` can hold more and still unpack to three."""

    pairs: Tensor
    attributes: Tensor
    objects: Tensor


class Targets(_TargetFields):
    """A batch's labels, as indices into the model's pairs, attributes and objects.

    With several attribute columns, or several values in a cell, `pairs` and `attributes` hold only
    the first value of the first column. `cells` has them all.

    Args:
        pairs: Each image's pair in the model's closed world, of shape (batch,).
        attributes: Each image's attribute, of shape (batch,).
        objects: Each image's object, of shape (batch,).

    Example:
        ```python
        pairs, attributes, objects = targets
        object_loss = cross_entropy(object_logits, targets.objects)
        ```
    """

    # `Model.targets` sets this only if the three fields cannot hold all the labels.
    all_columns: tuple[ColumnTargets, ...] = ()

    @property
    def cells(self) -> tuple[ColumnTargets, ...]:
        """The labels of each attribute column."""
        return self.all_columns or (ColumnTargets(self.pairs[:, None], self.attributes[:, None]),)


def masked_mean(values: Tensor, known: Tensor | None) -> Tensor:
    """Average the values that a mask selects.

    Args:
        values: Shape (batch,).
        known: A mask of the same shape, or None to select all.

    Returns:
        The mean as a scalar, which is 0 if the mask selects nothing.
    """
    if known is None:
        return values.mean()
    return values.where(known, 0).sum() / known.sum().clamp_min(1)


def mean_over_columns(losses: Sequence[Tensor]) -> Tensor:
    """Average the losses of the attribute columns.

    Args:
        losses: One scalar for each column.

    Returns:
        Their mean. A single loss is returned as it is.
    """
    return losses[0] if len(losses) == 1 else torch.stack(list(losses)).mean()
