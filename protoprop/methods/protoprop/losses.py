"""The costs of eq. 2, and the Hilbert-Schmidt independence criterion of eq. 3 and appendix A.2.

Nothing here branches on a tensor's value, so a GPU never waits for the host.
"""

import math

import torch
from torch import Tensor

from protoprop.methods.targets import ColumnTargets, masked_mean

_TINY = 1e-12
_LEAST_MEDIAN = 0.01


def cluster_cost(distances: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
    """Clst, eq. 2: the distance from each image's own prototype to the patch nearest to it.

    distances: (batch, patches, classes). known: the images that have a label, if not all do.
    """
    own = distances.gather(2, labels[:, None, None].expand(-1, distances.shape[1], 1))
    return masked_mean(own.min(dim=1).values[:, 0], known)


def separation_cost(distances: Tensor, labels: Tensor) -> Tensor:
    """Sep, eq. 2: minus the distance from each image to the nearest prototype of another class."""
    nearest = distances.min(dim=1).values.scatter(1, labels[:, None], math.inf)
    return -nearest.min(dim=1).values.mean()


def score_cluster_cost(scores: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
    """Clst as the authors' code has it: how far the images' own scores lie below the batch's best.

    Args:
        scores: Each class's pooled score, of shape (batch, classes).
        labels: Each image's class.
        known: A mask of the images that have a label, if not all do.

    Returns:
        The largest score of any image and class, minus the mean of the images' own scores, each
        floored at 0. The largest score carries a gradient too. The authors leave that one without
        a floor, which differs only once every score is negative: their cost then falls for ever.
    """
    own = scores.gather(1, labels[:, None])[:, 0]
    return scores.amax().relu() - masked_mean(own.relu(), known)


def score_separation_cost(scores: Tensor, labels: Tensor) -> Tensor:
    """Sep as the authors' code has it: how high each image scores for a class that is not its own.

    Args:
        scores: Each class's pooled score, of shape (batch, classes).
        labels: Each image's class.

    Returns:
        The mean of each image's best score among the other classes, floored at 0.
    """
    others = scores.scatter(1, labels[:, None], -math.inf)
    return others.amax(dim=1).relu().mean()


def dependence(
    pooled: Tensor, others: Tensor, kind: str, bandwidth: str, known: Tensor | None = None
) -> Tensor:
    """One term of eq. 3: HSIC between one head's pooled patches and the other heads' labels.

    others: the sum of those labels' kernels.
    """
    squared = bandwidth == "median_squared"
    kernel = pooled @ pooled.T if kind == "linear" else gaussian_kernel(pooled, squared)
    return normalized_hsic(kernel, others, known)


def gaussian_kernel(points: Tensor, squared_median: bool = False) -> Tensor:
    """exp(-‖u - v‖² / σ²) - 1, with σ the median distance between two points of the batch.

    Centring removes the 1 anyway, and leaving it out keeps the digits of a wide kernel.
    squared_median: σ² is twice the square of the median *squared* distance, as in the authors'
    code. That makes the kernel almost linear.
    """
    points = points - points.mean(dim=0)
    gram = points @ points.T
    norms = gram.diagonal()
    distances = (norms[:, None] + norms[None, :] - 2 * gram).clamp_min(0)
    rows, columns = torch.triu_indices(len(points), len(points), 1, device=points.device)
    apart = distances.detach()[rows, columns]
    if squared_median:
        width = 2 * _doubled_batch_median(apart, len(points)).square()
    else:
        width = _nth_smallest(apart, (len(apart) - 1) // 2).clamp_min(1e-6)
    return torch.expm1(-distances / width)


def _doubled_batch_median(distances: Tensor, images: int) -> Tensor:
    """Return the median squared distance of a batch that holds every image twice.

    The authors' code takes it so. Such a batch has each of `distances` four times, after one zero
    for each image. The mean stands in for a median of 0.
    """
    count = 4 * len(distances) + images
    lower = _nth_smallest(distances, ((count - 1) // 2 - images) // 4)
    upper = _nth_smallest(distances, (count // 2 - images) // 4)
    median = (lower + upper) / 2
    mean = 4 * distances.sum() / count
    return median.where(median > 0, mean).clamp_min(_LEAST_MEDIAN)


def _nth_smallest(values: Tensor, index: int) -> Tensor:
    # Sorting is known to suit a CUDA graph, and is ten times slower on a CPU.
    return values.sort().values[index] if values.is_cuda else values.kthvalue(index + 1).values


def label_kernel(labels: Tensor) -> Tensor:
    """The kernel of one-hot labels: 1 where two agree.

    One-hot vectors are 0 or √2 apart, so a Gaussian kernel of any width is this one scaled and
    shifted, which normalised HSIC cannot tell from it. That also spares a median that may be 0.
    """
    return (labels[:, None] == labels[None, :]).float()


def cell_kernel(cell: ColumnTargets, attributes: int) -> Tensor:
    """The same where several values share an image's weight. A blank is like no other image."""
    if cell.given is None:
        return label_kernel(cell.attributes[:, 0])
    shares = cell.given / cell.given.sum(dim=1, keepdim=True).clamp_min(1)
    hot = shares.new_zeros(len(shares), attributes).scatter_add_(1, cell.attributes, shares)
    return _center(hot @ hot.T, cell.known)


def normalized_hsic(k: Tensor, l: Tensor, known: Tensor | None = None) -> Tensor:  # noqa: E741
    """HSIC(U, V) / sqrt(HSIC(U, U) · HSIC(V, V)) from two kernel matrices; 0 if one is constant."""
    k, l = _center(k, known), _center(l, known)  # noqa: E741
    return (k * l).sum() / (k.square().sum() * l.square().sum()).clamp_min(_TINY).sqrt()


def _center(kernel: Tensor, known: Tensor | None) -> Tensor:
    """HKH, with H = I - 11ᵀ/m, among the known images; 0 for the others."""
    if known is None:
        kernel = kernel - kernel.mean(dim=0, keepdim=True)
        return kernel - kernel.mean(dim=1, keepdim=True)
    weights = known / known.sum().clamp_min(1)
    kernel = kernel - weights @ kernel
    return (kernel - (kernel @ weights)[:, None]) * (known[:, None] & known)
