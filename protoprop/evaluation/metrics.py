"""The generalised compositional zero-shot metrics. docs/evaluation.md defines both protocols.

A bias is added to the score of every unseen pair. Whether an image is right at some bias depends
on two of its scores only, so each is reduced to those (`Margins`) in one pass over the scores.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import pad

from protoprop.data.vocabulary import ATTRIBUTE
from protoprop.evaluation.answers import flattened
from protoprop.evaluation.variance import PairTotal, hm_totals, pair_totals, totals_of_column_mean
from protoprop.support.errors import InputError

_LARGE_BIAS = 1000.0
_CURVE_POINTS = 20
_GAP_MARGIN = 1e-4
_BLOCK_SCORES = 1 << 20  # a block that stays in the processor's cache


class NaNScoreError(InputError):
    """Scores that cannot be ranked."""


class BiasCurve(NamedTuple):
    """Seen and unseen accuracy as the bias rises."""

    seen: NDArray[np.float64]
    unseen: NDArray[np.float64]

    def harmonic_means(self) -> NDArray[np.float64]:
        total = self.seen + self.unseen
        return 2 * self.seen * self.unseen / np.where(total > 0, total, 1)

    def area(self) -> float:
        return float(np.trapezoid(self.seen, self.unseen))


class Margins(NamedTuple):
    """What decides each image. Its side is seen or unseen, as its true pair is.

    true: the true pair's score.
    rival: the score on the other side that it must beat to be in the top k; infinite if k pairs
        of its own side are ahead of it.
    kth_seen: the k-th highest seen score, from which the published protocol takes its biases.
    pair: the true pair, or the first of several; `true` is then the best one's score.
    """

    seen: NDArray[np.bool_]
    true: NDArray[np.float32]
    rival: NDArray[np.float32]
    kth_seen: NDArray[np.float32]
    pair: NDArray[np.int64]

    def right(self, bias: ArrayLike) -> NDArray[np.bool_]:
        """(biases, images), in float32 as the field's evaluator adds them."""
        shift = np.asarray(bias, dtype=np.float32).reshape(-1, 1)
        return np.where(self.seen, self.true > self.rival + shift, self.true + shift > self.rival)

    def curve_at(self, biases: ArrayLike) -> BiasCurve:
        right = self.right(biases)
        return BiasCurve(right[:, self.seen].mean(axis=1), right[:, ~self.seen].mean(axis=1))

    def exact_curve(self) -> BiasCurve:
        """The accuracies below every threshold, then just above each distinct one."""
        seen_until, unseen_from = map(np.sort, self._thresholds())
        thresholds = np.unique(np.concatenate([[-np.inf], seen_until, unseen_from]))
        thresholds = thresholds[thresholds < np.inf]
        return BiasCurve(
            1 - seen_until.searchsorted(thresholds, side="right") / len(seen_until),
            unseen_from.searchsorted(thresholds, side="right") / len(unseen_from),
        )

    def area_totals(self) -> list[PairTotal]:
        """The AUC is the chance that one bias gets both a seen and an unseen image right."""
        seen_until, unseen_from = self._thresholds()
        shares = np.empty(len(self.seen))
        shares[self.seen] = np.sort(unseen_from).searchsorted(seen_until) / len(unseen_from)
        shares[~self.seen] = np.sort(-seen_until).searchsorted(-unseen_from) / len(seen_until)
        return pair_totals(shares, self.pair, self.seen)

    def _thresholds(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The biases until which each seen image is right, and from which each unseen one is."""
        with np.errstate(invalid="ignore"):
            lead = self.true.astype(np.float64) - self.rival
        lead[np.isnan(lead)] = -np.inf  # an infinite score does not beat another
        return lead[self.seen], -lead[~self.seen]


@dataclass(frozen=True)
class Metrics:
    """Fractions. `hm` to `bias` follow the published protocol; `curve` is the exact one.

    by_column: those that the figures are means of. The curve is then the first one's.
    """

    hm: float
    auc: float
    hm_seen: float
    hm_unseen: float
    best_seen: float
    best_unseen: float
    bias: float
    hm_exact: float
    auc_exact: float
    curve: BiasCurve = field(repr=False, compare=False)
    _margins: Margins = field(repr=False, compare=False)
    by_column: Mapping[str, "Metrics"] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def mean(columns: Mapping[str, "Metrics"]) -> "Metrics":
        first, figures = next(iter(columns.values())), [own.as_dict() for own in columns.values()]
        means: Any = {key: statistics.fmean(own[key] for own in figures) for key in figures[0]}
        return replace(first, by_column=columns, **means)

    def as_dict(self, biases: Mapping[str, float] | None = None) -> dict[str, float]:
        """With several groups, each one's figures follow as "group/hm".

        biases: each group's, for `hm_at_val_bias`.
        """
        figures = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.compare}
        each = {name: own.as_dict() for name, own in self.by_column.items()}
        if biases:
            for name, own in self.by_column.items():
                each[name]["hm_at_val_bias"] = own.hm_at(biases[name])
            figures["hm_at_val_bias"] = statistics.fmean(e["hm_at_val_bias"] for e in each.values())
        return figures | ({} if list(each) == [ATTRIBUTE] else flattened(each))

    def hm_at(self, bias: float) -> float:
        """One group's harmonic mean at a bias that was chosen elsewhere, such as on validation."""
        assert len(self.by_column) < 2
        return float(self._margins.curve_at(bias).harmonic_means()[0])

    def by_pair(self, metric: str) -> list[PairTotal]:
        """What `pair_noise` needs for an HM or an AUC."""
        if self.by_column:
            return totals_of_column_mean([own.by_pair(metric) for own in self.by_column.values()])
        margins = self._margins
        if metric.startswith("auc"):
            return margins.area_totals()
        return hm_totals(margins.right(self.bias)[0], margins.pair, margins.seen)


def evaluate(
    scores: ArrayLike | Tensor,
    labels: ArrayLike | Tensor,
    seen: ArrayLike | Tensor,
    candidate: ArrayLike | Tensor | None = None,
    topk: int = 1,
) -> Metrics:
    """All metrics of a score matrix.

    scores: (images, pairs). labels: (images,) each image's true pair.
    seen: (pairs,) true for training pairs. candidate: (pairs,) true for the pairs that may be
    predicted; all of them by default.
    """
    matrix = _as_tensor(scores)
    if matrix.ndim != 2:
        raise InputError(f"scores have shape {tuple(matrix.shape)}. Give (images, pairs).")
    if tuple(_as_tensor(labels).shape) != matrix.shape[:1]:
        raise InputError(f"scores have {len(matrix)} rows. Give one label for each.")
    if tuple(_as_tensor(seen).shape) != matrix.shape[1:]:
        raise InputError(f"scores have {matrix.shape[1]} columns. Give seen one entry for each.")
    tally = MetricsAccumulator(labels, seen, candidate, topk)
    for block in matrix.split(block_rows(matrix.shape[1], matrix.device)):
        tally.add(block)
    return tally.metrics()


def block_rows(pairs: int, device: torch.device) -> int:
    """How many images to score at a time."""
    return max(1, _BLOCK_SCORES * (32 if device.type == "cuda" else 1) // max(pairs, 1))


class MetricsAccumulator:
    """`evaluate` on consecutive blocks of rows, so that the whole matrix never has to exist.

    labels: may have a row for each image, of pairs on one side, any of which is right.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        seen: ArrayLike | Tensor,
        candidate: ArrayLike | Tensor | None = None,
        topk: int = 1,
    ) -> None:
        self._seen = mask = _as_mask(seen, "seen")
        allowed = torch.ones_like(mask) if candidate is None else _as_mask(candidate, "candidate")
        truth = _checked_labels(labels, mask, allowed)
        if topk < 1:
            raise InputError(f"topk cannot be {topk}. Give 1 or more.")
        self._labels, self._k, self._done = truth.reshape(len(truth), -1), topk, 0
        self._sides = [(side & allowed).nonzero()[:, 0] for side in (mask, ~mask)]
        # Filled in place: small results kept between large blocks would fragment the heap.
        self._true, self._scores = torch.empty(len(truth)), torch.empty(2, len(truth), topk)
        self._pairs = torch.empty_like(self._scores, dtype=torch.long)

    def add(self, block: Tensor) -> None:
        rows, block = slice(self._done, self._done + len(block)), block.float()
        self._done, self._sides = rows.stop, [side.to(block.device) for side in self._sides]
        self._true[rows] = block.gather(1, self._labels[rows].to(block.device)).amax(dim=1)
        for index, side in enumerate(self._sides):
            self._scores[index, rows], self._pairs[index, rows] = _top(block, side, self._k)

    def metrics(self) -> Metrics:
        scores, labels = self._scores, self._labels
        if scores.isnan().any():
            raise NaNScoreError(
                "scores hold NaN, which has no rank. Check the model that gave them."
            )
        seen = self._seen[labels[:, 0]]
        beside = torch.where(seen[:, None], self._pairs[0], self._pairs[1])
        hit = (beside[..., None] == labels[:, None]).any(dim=2)
        others = torch.where(seen[:, None], scores[1], scores[0])
        # With r pairs of its own side ahead, an image must beat the other side's (k - r)-th.
        rival = others.gather(1, self._k - 1 - hit.int().argmax(dim=1, keepdim=True))[:, 0]
        rival = rival.where(hit.any(dim=1), math.inf)
        parts = seen, self._true, rival, scores[0, :, -1], labels[:, 0]
        return _metrics(Margins(*(part.numpy() for part in parts)))


def _metrics(margins: Margins) -> Metrics:
    biases = _published_biases(margins)
    published, exact = margins.curve_at(biases), margins.exact_curve()
    means = published.harmonic_means()
    best = int(means.argmax())
    return Metrics(
        hm=float(means[best]),
        auc=published.area(),
        hm_seen=float(published.seen[best]),
        hm_unseen=float(published.unseen[best]),
        best_seen=float(published.seen.max()),
        best_unseen=float(published.unseen.max()),
        bias=float(biases[best]),
        hm_exact=float(exact.harmonic_means().max()),
        auc_exact=exact.area(),
        curve=exact,
        _margins=margins,
    )


def _top(block: Tensor, columns: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best scores among `columns`, and their pairs; padded where there are fewer."""
    part = block.gather(1, columns.expand(len(block), -1))
    count = min(k, len(columns))
    scores, places = part.max(dim=1, keepdim=True) if k == 1 else part.topk(count, dim=1)
    lacking = 0, k - count
    return pad(scores, lacking, value=-math.inf), pad(columns[places], lacking, value=-1)


def _published_biases(margins: Margins) -> NDArray[np.float32]:
    reachable = margins.right(_LARGE_BIAS)[0] & ~margins.seen
    gaps = np.sort((margins.kth_seen - margins.true)[reachable] - np.float32(_GAP_MARGIN))
    kept = gaps[:: max(len(gaps) // _CURVE_POINTS, 1)].clip(min=-np.finfo(np.float32).max)
    return np.append(kept, np.float32(_LARGE_BIAS))


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _as_mask(values: Any, name: str) -> Tensor:
    mask = _as_tensor(values).cpu()
    if mask.ndim != 1 or not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"{name} is not a mask. Give true or false for each pair, not indices.")
    return mask.bool()


def _checked_labels(values: Any, seen: Tensor, candidate: Tensor) -> Tensor:
    labels = _as_tensor(values).cpu()
    if candidate.shape != seen.shape:
        raise InputError(f"candidate has {len(candidate)} entries. Give {len(seen)}, as for seen.")
    if labels.is_floating_point() or ((labels < 0) | (labels >= len(seen))).any():
        raise InputError(f"labels must be whole numbers from 0 to {len(seen) - 1}, one an image.")
    labels = labels.long()
    if len(outside := labels[~candidate[labels]]):
        raise InputError(f"pair {int(outside[0])} is a label but not a candidate. Make it one.")
    if seen[labels].all() or not seen[labels].any():
        raise InputError("the metrics need images of both seen and unseen pairs. Give both.")
    return labels
