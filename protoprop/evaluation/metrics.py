"""The metrics of generalised compositional zero-shot learning (section 4.2 of the paper).

A bias is added to the score of every unseen pair, and the metrics summarise how seen and unseen
accuracy change as it rises. docs/evaluation.md defines the published protocol and the exact one.

Whether an image is correct at some bias depends on only two of its scores. So one pass over the
scores reduces each image to those, in `Margins`.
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
from protoprop.evaluation.answers import flatten_column_metrics
from protoprop.evaluation.variance import PairTotal, hm_totals, pair_totals, totals_of_column_mean
from protoprop.support.errors import InputError

# The published protocol fixes these three.
_LARGE_BIAS = 1000.0
_CURVE_POINTS = 20
_GAP_MARGIN = 1e-4
# A block of this many scores stays in the processor's cache.
_SCORES_PER_BLOCK = 1 << 20


class NaNScoreError(InputError):
    """The scores hold NaN, so they cannot be ranked."""


class BiasCurve(NamedTuple):
    """Seen and unseen accuracy at a series of rising biases.

    Args:
        seen: The accuracy on images of seen pairs, of shape (biases,).
        unseen: The accuracy on images of unseen pairs, of shape (biases,).
    """

    seen: NDArray[np.float64]
    unseen: NDArray[np.float64]

    def harmonic_means(self) -> NDArray[np.float64]:
        """Return 2 · seen · unseen / (seen + unseen) at each bias, or 0 where both are 0."""
        total = self.seen + self.unseen
        return 2 * self.seen * self.unseen / np.where(total > 0, total, 1)

    def area(self) -> float:
        """Return the AUC, which is the trapezoid area of seen over unseen accuracy."""
        return float(np.trapezoid(self.seen, self.unseen))


class Margins(NamedTuple):
    """The few numbers that decide whether each image is correct, at any bias.

    Each field has the shape (images,), and the scores are without a bias.

    Args:
        seen: Whether the image's true pair is a seen pair.
        true_score: The true pair's score. If several pairs are correct, it is the highest.
        score_to_beat: The score that the true pair must exceed to be in the top k. It is an unseen
            pair's for a seen image, and a seen pair's for an unseen image. It is infinite if k
            pairs that get the same bias as the true pair are ahead of it.
        kth_seen_score: The k-th highest score of a seen pair, from which the published protocol
            takes its biases.
        pair: The true pair's index, or the first of several.
    """

    seen: NDArray[np.bool_]
    true_score: NDArray[np.float32]
    score_to_beat: NDArray[np.float32]
    kth_seen_score: NDArray[np.float32]
    pair: NDArray[np.int64]

    def correct_at(self, biases: ArrayLike) -> NDArray[np.bool_]:
        """Decide which images are correct at each bias.

        Args:
            biases: One bias or several. They are added in float32, as the field's evaluator does.

        Returns:
            A mask of shape (biases, images).
        """
        bias = np.asarray(biases, dtype=np.float32).reshape(-1, 1)
        return np.where(
            self.seen,
            self.true_score > self.score_to_beat + bias,
            self.true_score + bias > self.score_to_beat,
        )

    def curve_at(self, biases: ArrayLike) -> BiasCurve:
        """Compute seen and unseen accuracy at the given biases.

        Args:
            biases: One bias or several.

        Returns:
            A curve with a point for each bias.
        """
        correct = self.correct_at(biases)
        return BiasCurve(correct[:, self.seen].mean(axis=1), correct[:, ~self.seen].mean(axis=1))

    def exact_curve(self) -> BiasCurve:
        """Return the accuracies at a bias of -∞, and just above each bias that changes an image."""
        seen_until, unseen_from = map(np.sort, self._thresholds())
        thresholds = np.unique(np.concatenate([[-np.inf], seen_until, unseen_from]))
        thresholds = thresholds[thresholds < np.inf]
        return BiasCurve(
            seen=1 - seen_until.searchsorted(thresholds, side="right") / len(seen_until),
            unseen=unseen_from.searchsorted(thresholds, side="right") / len(unseen_from),
        )

    def auc_totals(self) -> list[PairTotal]:
        """Return each pair's contribution to the exact AUC, for `pair_variance`.

        The AUC is the chance that some bias gets both a random seen image and a random unseen image
        right. So a seen image contributes the share of the unseen images for which that holds, and
        the other way round.
        """
        seen_until, unseen_from = self._thresholds()
        shares = np.empty(len(self.seen))
        shares[self.seen] = np.sort(unseen_from).searchsorted(seen_until) / len(unseen_from)
        shares[~self.seen] = np.sort(-seen_until).searchsorted(-unseen_from) / len(seen_until)
        return pair_totals(shares, self.pair, self.seen)

    def _thresholds(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the bias up to which each seen image is correct, and from which each unseen is."""
        with np.errstate(invalid="ignore"):
            lead = self.true_score.astype(np.float64) - self.score_to_beat
        lead[np.isnan(lead)] = -np.inf  # One infinite score does not beat another.
        return lead[self.seen], -lead[~self.seen]


@dataclass(frozen=True)
class Metrics:
    """The metrics of one model on one split, as `evaluate` returns them.

    All but `bias` are fractions from 0 to 1. The fields from `hm` to `bias` follow the published
    protocol, which tries about 20 biases and is what papers' tables use.

    Args:
        hm: The highest harmonic mean of seen and unseen accuracy, over the biases.
        auc: The area under the curve of seen over unseen accuracy.
        hm_seen: The seen accuracy at the bias that gives `hm`.
        hm_unseen: The unseen accuracy at that bias.
        best_seen: The highest seen accuracy at any of the biases.
        best_unseen: The highest unseen accuracy at any of the biases.
        bias: The bias that gives `hm`, in the units of the scores.
        hm_exact: The highest harmonic mean over every possible bias.
        auc_exact: The area under the curve of every possible bias.
        curve: That exact curve. With several attribute columns it is the first column's.
        by_column: The metrics of each attribute column by its name, of which the numbers above are
            the means. It is empty in the result of `evaluate`.

    Example:
        ```python
        validation = protoprop.evaluate(val_scores, val_labels, seen)
        test = protoprop.evaluate(test_scores, test_labels, seen)
        print(test.hm, test.auc, test.hm_at(validation.bias))
        ```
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
        """Average the metrics of the attribute columns.

        Args:
            columns: Each column's metrics, by its name. There must be at least one.

        Returns:
            Metrics whose numbers are the unweighted means, and whose `by_column` is `columns`.
        """
        first = next(iter(columns.values()))
        rows = [metrics.as_dict() for metrics in columns.values()]
        means: Any = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
        return replace(first, by_column=columns, **means)

    def as_dict(self, biases: Mapping[str, float] | None = None) -> dict[str, float]:
        """Return the numbers as a flat dict.

        Args:
            biases: For each column in `by_column`, a bias that was chosen on validation. If they
                are given, the result also has `hm_at_val_bias`.

        Returns:
            The fields from `hm` to `auc_exact`. With several attribute columns, each column's own
            numbers follow, under keys such as "colour/hm".

        Example:
            ```python
            print(json.dumps(metrics.as_dict()))
            ```
        """
        overall = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.compare}
        by_column = {name: metrics.as_dict() for name, metrics in self.by_column.items()}
        if biases:
            for name, metrics in self.by_column.items():
                by_column[name]["hm_at_val_bias"] = metrics.hm_at(biases[name])
            overall["hm_at_val_bias"] = statistics.fmean(
                row["hm_at_val_bias"] for row in by_column.values()
            )
        if list(by_column) == [ATTRIBUTE]:  # The only column's numbers would repeat the means.
            return overall
        return overall | flatten_column_metrics(by_column)

    def hm_at(self, bias: float) -> float:
        """Compute the harmonic mean at a bias that was chosen elsewhere, such as on validation.

        Args:
            bias: What is added to the unseen pairs' scores.

        Returns:
            The harmonic mean of seen and unseen accuracy.

        Raises:
            InputError: There are several attribute columns. Call this on an entry of `by_column`.

        Example:
            ```python
            deployed_hm = test_metrics.hm_at(validation_metrics.bias)
            ```
        """
        if len(self.by_column) > 1:
            raise InputError("each attribute column has its own bias. Use by_column[name].hm_at.")
        return float(self._margins.curve_at(bias).harmonic_means()[0])

    def by_pair(self, metric: str) -> list[PairTotal]:
        """Split a metric into each pair's contribution, from which `pair_variance` works.

        Args:
            metric: A name that starts with "auc" gives the exact AUC. Any other gives the harmonic
                mean at `bias`.

        Returns:
            An entry for each pair that has images.
        """
        if self.by_column:
            return totals_of_column_mean(
                [metrics.by_pair(metric) for metrics in self.by_column.values()]
            )
        margins = self._margins
        if metric.startswith("auc"):
            return margins.auc_totals()
        return hm_totals(margins.correct_at(self.bias)[0], margins.pair, margins.seen)


def evaluate(
    scores: ArrayLike | Tensor,
    labels: ArrayLike | Tensor,
    seen: ArrayLike | Tensor,
    candidate: ArrayLike | Tensor | None = None,
    topk: int = 1,
) -> Metrics:
    """Compute the harmonic mean, the AUC and the other metrics from any model's scores.

    Args:
        scores: A score for each image and pair, of shape (images, pairs). Higher is likelier.
        labels: The index of each image's true pair, of shape (images,). There must be images of
            both seen and unseen pairs.
        seen: A mask of the training pairs, of shape (pairs,).
        candidate: A mask of the pairs that may be predicted, of shape (pairs,). None allows all.
        topk: An image counts as correct if its true pair is among this many best.

    Returns:
        The metrics, by the published protocol and by the exact one.

    Raises:
        InputError: The shapes do not agree, a label is out of range or is not a candidate, all the
            images are seen or all unseen, or the scores hold NaN.

    Example:
        ```python
        import protoprop

        scores = [[2.0, 0.0, 1.0], [0.0, 3.0, 1.0], [1.5, 0.0, 1.0]]
        metrics = protoprop.evaluate(scores, labels=[0, 1, 2], seen=[True, True, False])
        print(metrics.hm_exact)  # 1.0, as a bias between 0.5 and 1 gets all three images right
        ```
    """
    matrix = _as_tensor(scores)
    if matrix.ndim != 2:
        raise InputError(f"scores have shape {tuple(matrix.shape)}. Give (images, pairs).")
    if tuple(_as_tensor(labels).shape) != matrix.shape[:1]:
        raise InputError(f"scores have {len(matrix)} rows. Give one label for each.")
    if tuple(_as_tensor(seen).shape) != matrix.shape[1:]:
        raise InputError(f"scores have {matrix.shape[1]} columns. Give seen one entry for each.")
    accumulator = MetricsAccumulator(labels, seen, candidate, topk)
    for block in matrix.split(rows_per_block(matrix.shape[1], matrix.device)):
        accumulator.add(block)
    return accumulator.metrics()


def rows_per_block(pair_count: int, device: torch.device) -> int:
    """Choose how many images to score at a time.

    Args:
        pair_count: The number of scores for each image.
        device: Where the scores are. A GPU gets larger blocks.

    Returns:
        The number of images, which is at least 1.
    """
    block_size = 32 * _SCORES_PER_BLOCK if device.type == "cuda" else _SCORES_PER_BLOCK
    return max(1, block_size // max(pair_count, 1))


class MetricsAccumulator:
    """Computes what `evaluate` does from blocks of rows, so the whole matrix never has to exist.

    Pass all the blocks to `add` in order, and then call `metrics`.

    Args:
        labels: Each image's true pair, of shape (images,). With the shape (images, values), any
            pair of a row is correct, and they must be all seen or all unseen.
        seen: A mask of the training pairs, of shape (pairs,).
        candidate: A mask of the pairs that may be predicted, of shape (pairs,). None allows all.
        topk: An image counts as correct if its true pair is among this many best.

    Raises:
        InputError: An argument is invalid, or the images are all seen or all unseen.
    """

    def __init__(
        self,
        labels: ArrayLike | Tensor,
        seen: ArrayLike | Tensor,
        candidate: ArrayLike | Tensor | None = None,
        topk: int = 1,
    ) -> None:
        self._seen = _as_mask(seen, "seen")
        if candidate is None:
            is_candidate = torch.ones_like(self._seen)
        else:
            is_candidate = _as_mask(candidate, "candidate")
        true_pairs = _checked_labels(labels, self._seen, is_candidate)
        if topk < 1:
            raise InputError(f"topk cannot be {topk}. Give 1 or more.")
        image_count = len(true_pairs)
        self._labels = true_pairs.reshape(image_count, -1)
        self._topk = topk
        self._rows_added = 0
        # In this list and in the two `_top` tensors, index 0 is for seen pairs and 1 for unseen.
        self._candidates = [
            (mask & is_candidate).nonzero()[:, 0] for mask in (self._seen, ~self._seen)
        ]
        # These are filled in place, as small results between large blocks would fragment the heap.
        self._true_scores = torch.empty(image_count)
        self._top_scores = torch.empty(2, image_count, topk)
        self._top_pairs = torch.empty_like(self._top_scores, dtype=torch.long)

    def add(self, block: Tensor) -> None:
        """Take in the scores of the next images.

        Args:
            block: Scores of shape (some images, pairs), on any device.
        """
        rows = slice(self._rows_added, self._rows_added + len(block))
        block = block.float()
        self._rows_added = rows.stop
        self._candidates = [pairs.to(block.device) for pairs in self._candidates]
        self._true_scores[rows] = block.gather(1, self._labels[rows].to(block.device)).amax(dim=1)
        for index, pairs in enumerate(self._candidates):
            top_scores, top_pairs = _top_k(block, pairs, self._topk)
            self._top_scores[index, rows] = top_scores
            self._top_pairs[index, rows] = top_pairs

    def metrics(self) -> Metrics:
        """Compute the metrics, once every image has been added.

        Returns:
            The metrics, by the published protocol and by the exact one.

        Raises:
            NaNScoreError: A candidate's score was NaN.
        """
        if self._top_scores.isnan().any():
            raise NaNScoreError(
                "scores hold NaN, which has no rank. Check the model that gave them."
            )
        seen_scores, unseen_scores = self._top_scores
        seen_pairs, unseen_pairs = self._top_pairs
        is_seen = self._seen[self._labels[:, 0]]
        # The two kinds of pair are seen and unseen. The bias cannot reorder the pairs of one kind.
        same_kind_pairs = torch.where(is_seen[:, None], seen_pairs, unseen_pairs)
        is_true_pair = (same_kind_pairs[..., None] == self._labels[:, None]).any(dim=2)
        other_kind_scores = torch.where(is_seen[:, None], unseen_scores, seen_scores)
        # With r pairs of its own kind ahead, the true pair must beat the other kind's (k - r)-th.
        pairs_ahead = is_true_pair.int().argmax(dim=1, keepdim=True)
        score_to_beat = other_kind_scores.gather(1, self._topk - 1 - pairs_ahead)[:, 0]
        score_to_beat = score_to_beat.where(is_true_pair.any(dim=1), math.inf)
        margins = Margins(
            seen=is_seen.numpy(),
            true_score=self._true_scores.numpy(),
            score_to_beat=score_to_beat.numpy(),
            kth_seen_score=seen_scores[:, -1].numpy(),
            pair=self._labels[:, 0].numpy(),
        )
        return _metrics_from_margins(margins)


def _metrics_from_margins(margins: Margins) -> Metrics:
    biases = _published_biases(margins)
    published = margins.curve_at(biases)
    exact = margins.exact_curve()
    harmonic_means = published.harmonic_means()
    best = int(harmonic_means.argmax())
    return Metrics(
        hm=float(harmonic_means[best]),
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


def _top_k(block: Tensor, pairs: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each image's k best scores among these pairs, and the pairs that have them.

    If there are fewer than k pairs, the scores are padded with -∞ and the pairs with -1.
    """
    pair_scores = block.gather(1, pairs.expand(len(block), -1))
    count = min(k, len(pairs))
    if k == 1:
        scores, positions = pair_scores.max(dim=1, keepdim=True)
    else:
        scores, positions = pair_scores.topk(count, dim=1)
    padding = (0, k - count)
    return pad(scores, padding, value=-math.inf), pad(pairs[positions], padding, value=-1)


def _published_biases(margins: Margins) -> NDArray[np.float32]:
    """Return the biases at which the published protocol samples the curve, in rising order."""
    reachable = margins.correct_at(_LARGE_BIAS)[0] & ~margins.seen
    deficits = (margins.kth_seen_score - margins.true_score)[reachable]
    gaps = np.sort(deficits - np.float32(_GAP_MARGIN))
    stride = max(len(gaps) // _CURVE_POINTS, 1)
    sampled_gaps = gaps[::stride].clip(min=-np.finfo(np.float32).max)
    return np.append(sampled_gaps, np.float32(_LARGE_BIAS))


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
        raise InputError(f"labels must be whole numbers from 0 to {len(seen) - 1}, one per image.")
    labels = labels.long()
    excluded = labels[~candidate[labels]]
    if len(excluded):
        raise InputError(f"pair {int(excluded[0])} is a label but not a candidate. Make it one.")
    if seen[labels].all() or not seen[labels].any():
        raise InputError("the metrics need images of both seen and unseen pairs. Give both.")
    return labels
