"""The costs of eq. 2, and the Hilbert-Schmidt independence criterion (HSIC) of eq. 3 and A.2.

Nothing here branches on a tensor's value, so a GPU never waits for the host.
"""

import math

import torch
from torch import Tensor

from protoprop.methods.targets import ColumnTargets, masked_mean

_MIN_SQUARED_DENOMINATOR = 1e-12
_MIN_MEDIAN = 0.01


def cluster_cost(distances: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
    """Compute Clst of eq. 2, which pulls some patch of each image to its class's prototype.

    Args:
        distances: ‖z - p‖² for each patch and prototype, of shape (batch, patches, classes).
        labels: Each image's class, of shape (batch,).
        known: A (batch,) mask of the images that have a label, or None if all do.

    Returns:
        The distance from the true class's prototype to the nearest patch, averaged over the images.
    """
    index = labels[:, None, None].expand(-1, distances.shape[1], 1)
    to_true_prototype = distances.gather(2, index)
    return masked_mean(to_true_prototype.min(dim=1).values[:, 0], known)


def separation_cost(distances: Tensor, labels: Tensor) -> Tensor:
    """Compute Sep of eq. 2, which pushes each image's patches from other classes' prototypes.

    Args:
        distances: ‖z - p‖² for each patch and prototype, of shape (batch, patches, classes).
        labels: Each image's class, of shape (batch,).

    Returns:
        Minus the smallest distance between any patch and any other class's prototype, averaged
        over the images.
    """
    to_other_prototypes = distances.min(dim=1).values.scatter(1, labels[:, None], math.inf)
    return -to_other_prototypes.min(dim=1).values.mean()


def score_cluster_cost(scores: Tensor, labels: Tensor, known: Tensor | None = None) -> Tensor:
    """Compute Clst as the authors' code does, from class scores and not from distances.

    Args:
        scores: Each class's pooled score, of shape (batch, classes).
        labels: Each image's class, of shape (batch,).
        known: A (batch,) mask of the images that have a label, or None if all do.

    Returns:
        The largest score of any image and class, minus the mean of the true classes' scores, each
        floored at 0. The largest score carries a gradient too. The authors leave that one without
        a floor, which differs only once every score is negative: their cost then falls for ever.
    """
    true_scores = scores.gather(1, labels[:, None])[:, 0]
    return scores.amax().relu() - masked_mean(true_scores.relu(), known)


def score_separation_cost(scores: Tensor, labels: Tensor) -> Tensor:
    """Compute Sep as the authors' code does, from class scores and not from distances.

    Args:
        scores: Each class's pooled score, of shape (batch, classes).
        labels: Each image's class, of shape (batch,).

    Returns:
        Each image's best score among the wrong classes, floored at 0 and averaged over the images.
    """
    wrong_scores = scores.scatter(1, labels[:, None], -math.inf)
    return wrong_scores.amax(dim=1).relu().mean()


def hsic_with_labels(
    pooled: Tensor,
    other_labels_kernel: Tensor,
    kernel: str,
    bandwidth: str,
    known: Tensor | None = None,
) -> Tensor:
    """Compute one term of eq. 3, such as HSIC(z_a, O): how far a head depends on others' labels.

    Args:
        pooled: The head's softmax-pooled patches z, of shape (batch, dim).
        other_labels_kernel: The sum of the other heads' label kernels, of shape (batch, batch).
        kernel: The kernel on the patches, "gaussian" or "linear".
        bandwidth: The Gaussian kernel's size, "median" as in the paper or "median_squared" as in
            the authors' code.
        known: A (batch,) mask of the images that have a label in this head, or None if all do.

    Returns:
        The normalised HSIC, a scalar from 0 for independence to 1.
    """
    if kernel == "linear":
        patch_kernel = pooled @ pooled.T
    else:
        patch_kernel = gaussian_kernel(pooled, squared_median=bandwidth == "median_squared")
    return normalized_hsic(patch_kernel, other_labels_kernel, known)


def gaussian_kernel(points: Tensor, squared_median: bool = False) -> Tensor:
    """Compute the Gaussian kernel of appendix A.2, less 1: exp(-‖u_i - u_j‖² / σ²) - 1.

    HSIC's centring removes any constant anyway, and leaving the 1 out keeps the precision of a
    wide kernel. No gradient flows through σ.

    Args:
        points: Shape (batch, dim).
        squared_median: If false, σ is the median distance between two points, as in the paper. If
            true, σ² is twice the square of the median *squared* distance, as in the authors' code,
            which makes the kernel almost linear.

    Returns:
        The kernel matrix, of shape (batch, batch).
    """
    points = points - points.mean(dim=0)
    gram = points @ points.T
    squared_norms = gram.diagonal()
    squared_distances = (squared_norms[:, None] + squared_norms[None, :] - 2 * gram).clamp_min(0)
    rows, columns = torch.triu_indices(len(points), len(points), 1, device=points.device)
    off_diagonal = squared_distances.detach()[rows, columns]
    if squared_median:
        sigma_squared = 2 * _doubled_batch_median(off_diagonal, len(points)).square()
    else:
        sigma_squared = _nth_smallest(off_diagonal, (len(off_diagonal) - 1) // 2).clamp_min(1e-6)
    return torch.expm1(-squared_distances / sigma_squared)


def _doubled_batch_median(distances: Tensor, batch_size: int) -> Tensor:
    """Return the median squared distance of a batch that holds every image twice.

    The authors' code takes it so. Such a batch has each of `distances` four times, after one zero
    for each image. The mean stands in for a median of 0.
    """
    count = 4 * len(distances) + batch_size
    lower = _nth_smallest(distances, ((count - 1) // 2 - batch_size) // 4)
    upper = _nth_smallest(distances, (count // 2 - batch_size) // 4)
    median = (lower + upper) / 2
    mean = 4 * distances.sum() / count
    return median.where(median > 0, mean).clamp_min(_MIN_MEDIAN)


def _nth_smallest(values: Tensor, index: int) -> Tensor:
    # Sorting is known to work in a CUDA graph, but is ten times slower than kthvalue on a CPU.
    return values.sort().values[index] if values.is_cuda else values.kthvalue(index + 1).values


def label_kernel(labels: Tensor) -> Tensor:
    """Compute the kernel of one-hot labels, which is L in appendix A.2.

    One-hot vectors are 0 or √2 apart, so a Gaussian kernel of any width is this one scaled and
    shifted, which normalised HSIC cannot tell from it. That also spares a median that may be 0.

    Args:
        labels: Class indices, of shape (batch,).

    Returns:
        A matrix of shape (batch, batch), with 1 where two images have the same label and else 0.
    """
    return (labels[:, None] == labels[None, :]).float()


def column_label_kernel(column_targets: ColumnTargets, attribute_count: int) -> Tensor:
    """Compute `label_kernel` for a column whose cells may be blank or hold several values.

    The values of a cell share its weight equally, and a blank cell is similar to no other.

    Args:
        column_targets: The batch's labels in one attribute column.
        attribute_count: The number of attributes in all columns together.

    Returns:
        A matrix of shape (batch, batch). Unless `column_targets.given` is None, it is already
        centred among the images that have a value.
    """
    given = column_targets.given
    if given is None:
        return label_kernel(column_targets.attributes[:, 0])
    shares = given / given.sum(dim=1, keepdim=True).clamp_min(1)
    multi_hot = shares.new_zeros(len(shares), attribute_count)
    multi_hot.scatter_add_(1, column_targets.attributes, shares)
    return _center(multi_hot @ multi_hot.T, column_targets.known)


def normalized_hsic(kernel_u: Tensor, kernel_v: Tensor, known: Tensor | None = None) -> Tensor:
    """Compute HSIC(U, V) / sqrt(HSIC(U, U) · HSIC(V, V)).

    HSIC(U, V) is trace(KHLH) / m², as in appendix A.2. The factors of m cancel here.

    Args:
        kernel_u: The kernel matrix K of U, of shape (batch, batch).
        kernel_v: The kernel matrix L of V, of the same shape.
        known: A (batch,) mask of the images to include, or None for all.

    Returns:
        A scalar from 0 to 1. It is 0 if either kernel is constant.
    """
    centred_u = _center(kernel_u, known)
    centred_v = _center(kernel_v, known)
    numerator = (centred_u * centred_v).sum()
    squared_denominator = centred_u.square().sum() * centred_v.square().sum()
    return numerator / squared_denominator.clamp_min(_MIN_SQUARED_DENOMINATOR).sqrt()


def _center(kernel: Tensor, known: Tensor | None) -> Tensor:
    """Return HKH, with H = I - 11ᵀ/m, among the known images, and 0 for the others."""
    if known is None:
        kernel = kernel - kernel.mean(dim=0, keepdim=True)
        return kernel - kernel.mean(dim=1, keepdim=True)
    weights = known / known.sum().clamp_min(1)
    kernel = kernel - weights @ kernel
    return (kernel - (kernel @ weights)[:, None]) * (known[:, None] & known)
