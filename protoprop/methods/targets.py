"""A batch's labels, and the cross-entropy of cells that may be blank or hold several values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

_NEVER = -1e30  # finite, so that a blank cell's gradient is 0 and not NaN


class ColumnTargets(NamedTuple):
    """One group's labels: (batch, most values in a cell), as indices like those of `Targets`.

    given: which of them are values at all; None if each image has exactly one.
    """

    pairs: Tensor
    attributes: Tensor
    given: Tensor | None = None

    @property
    def known(self) -> Tensor | None:
        return None if self.given is None else self.given[:, 0]

    def loss(self, logits: Tensor, classes: Tensor, smoothing: float) -> Tensor:
        """Minus the log of the right classes' summed probability, over the images that have any.

        classes: in the shape of `pairs`, as columns of `logits`.
        """
        if self.given is None:
            return cross_entropy(logits, classes[:, 0], label_smoothing=smoothing)
        logs = logits.log_softmax(dim=1)
        right = self._right(logs, classes).logsumexp(dim=1)
        return -masked_mean(
            right.lerp(logs.mean(dim=1), smoothing) if smoothing else right, self.known
        )

    def loss_of(self, logits: Tensor, right: Tensor) -> Tensor:
        """The same for the classes that a mask has."""
        return -masked_mean(
            logits.log_softmax(dim=1).where(right, _NEVER).logsumexp(dim=1), self.known
        )

    def likeliest(self, logits: Tensor, classes: Tensor) -> Tensor:
        """Of each image's right classes; 0 if it has none."""
        if self.given is None:
            return classes[:, 0]
        best = self._right(logits.detach(), classes).argmax(dim=1, keepdim=True)
        return (classes * self.given).gather(1, best)[:, 0]

    def _right(self, logits: Tensor, classes: Tensor) -> Tensor:
        assert self.given is not None
        return logits.gather(1, classes * self.given).where(self.given, _NEVER)


class _Firsts(NamedTuple):
    pairs: Tensor
    attributes: Tensor
    objects: Tensor


class Targets(_Firsts):
    """A batch's labels, as indices into the model's pairs, attributes and objects.

    pairs, attributes: the first group's first. `cells` has them all, and is not unpacked.
    """

    several: tuple[ColumnTargets, ...] = ()

    @property
    def cells(self) -> tuple[ColumnTargets, ...]:
        """One for each group."""
        return self.several or (ColumnTargets(self.pairs[:, None], self.attributes[:, None]),)


def masked_mean(values: Tensor, known: Tensor | None) -> Tensor:
    if known is None:
        return values.mean()
    return values.where(known, 0).sum() / known.sum().clamp_min(1)


def mean_over_columns(losses: Sequence[Tensor]) -> Tensor:
    return losses[0] if len(losses) == 1 else torch.stack(list(losses)).mean()
