"""Linear discriminant analysis in which a pair's mean is its attribute's plus its object's."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from protoprop.data.vocabulary import AttributeColumn
from protoprop.methods.base import Classifier, Features, TrainingSet
from protoprop.methods.baselines.linear import LinearHead
from protoprop.methods.targets import ColumnTargets
from protoprop.settings import World
from protoprop.settings.methods import AdditiveOptions

# The means come from all training images, and the covariance from as many as these limits allow.
_MOST_IMAGES, _MOST_NUMBERS = 8192, 10**8
# Features are not Gaussian, so the discriminant is about this many times too sure of itself.
_OVERCONFIDENCE = 4.0


class Additive(LinearHead):
    """It is solved, not trained. Each attribute column has a discriminant of its own.

    With the covariance Σ of the residuals, a pair of mean μ scores xᵀΣ⁻¹μ − ½μᵀΣ⁻¹μ.
    """

    settings: AdditiveOptions
    handles_groups = True
    weight: Tensor

    def build(self) -> None:
        """Make room for a projection of each attribute and, in each column, of each object."""
        super().build()
        vocabulary = self.vocabulary
        labels = len(vocabulary.attributes) + len(vocabulary.columns) * len(vocabulary.objects)
        self.register_buffer("weight", torch.zeros(labels, self.width))

    def embed(self, features: Features) -> Tensor:
        """Return xᵀΣ⁻¹v for the vector v of each attribute, and then of each column's objects."""
        return self.standardised(features) @ self.weight.T

    def energies(self, world: World) -> Classifier:
        """Return what adds each pair's two projections."""
        pairs, vocabulary = self.pairs(world), self.vocabulary
        objects = pairs.ends[1].clone()
        for group in vocabulary.columns[1:]:
            objects += len(vocabulary.objects) * (pairs.attributes >= group.attributes.start)
        return lambda own: own.index_select(1, pairs.attributes) + own.index_select(1, objects)

    def before_scoring(self, images: TrainingSet) -> None:
        """Solve for the projections and the constants."""
        groups, targets = self.vocabulary.columns, images.targets
        designs = [
            _design(group, cell, targets.objects)
            for group, cell in zip(groups, targets.cells, strict=True)
        ]
        sums, sample, rows = self._gather(images, torch.cat(designs, dim=1))
        of_attributes, of_objects, constants = [], [], []
        each_sums = sums.split([design.shape[1] for design in designs])
        for group, design, own_sums in zip(groups, designs, each_sums, strict=True):
            counts = (design.T @ design).double()
            vectors = torch.linalg.pinv(counts, rtol=1e-9, hermitian=True).float() @ own_sums
            fitted = design[rows]
            sample.addmm_(fitted, vectors, alpha=-1)  # the residuals, without a second copy
            weight = _times_precision(vectors, sample, self.settings.ridge) / _OVERCONFIDENCE
            sample.addmm_(fitted, vectors)
            count = len(group.vocabulary.attributes)
            of_attributes.append(weight[:count])
            of_objects.append(weight[count + 1 :])
            constants.append(_constants(weight @ vectors.T, count))
        self.weight.copy_(torch.cat([*of_attributes, *of_objects]))
        prior = self.settings.prior_weight * self.constants.log_prior(targets)
        self.constants.values.copy_(torch.cat(constants) + prior)

    def _gather(self, images: TrainingSet, design: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each label's sum of features, an even sample of the features, and its rows."""
        count = min(len(design), _MOST_IMAGES, math.ceil(_MOST_NUMBERS / self.width))
        rows = torch.arange(count, device=design.device) * len(design) // count
        sums, sample = (
            design.new_zeros(design.shape[1], self.width),
            design.new_empty(count, self.width),
        )
        start = 0
        for features in images.features():
            batch = self.standardised(features)
            sums.addmm_(design[start : start + len(batch)].T, batch)
            inside = (start <= rows) & (rows < start + len(batch))
            sample[inside] = batch[rows[inside] - start]
            start += len(batch)
        return sums, sample, rows


def _design(column: AttributeColumn, cell: ColumnTargets, objects: Tensor) -> Tensor:
    """Return a row for each image: its attributes, whether that cell is blank, and its object."""
    given = torch.ones_like(cell.attributes) if cell.given is None else cell.given.long()
    count = len(column.vocabulary.attributes)
    places = (cell.attributes - column.attributes.start) * given
    marks = (one_hot(places, count) * given[..., None]).sum(dim=1)
    values = marks.sum(dim=1, keepdim=True)
    parts = (
        marks / values.clamp_min(1),
        values == 0,
        one_hot(objects, len(column.vocabulary.objects)),
    )
    return torch.cat([part.float() for part in parts], dim=1)


def _times_precision(vectors: Tensor, residuals: Tensor, ridge: float) -> Tensor:
    """Return vectors × Σ⁻¹. The ridge adds that many images' scatter, spread over each dimension.

    The matrix that is factorised is as wide as the fewer of images and features.
    """
    count, width = residuals.shape
    few_images = count < width
    gram = residuals @ residuals.T if few_images else residuals.T @ residuals
    # Where each pair has one image there are no residuals, and only the floor is left.
    shift = ridge * max(gram.diagonal().sum().item() / count, 0.01 * width)
    gram.diagonal().add_(shift)
    factor = torch.linalg.cholesky_ex(gram).L
    if not few_images:
        return count * torch.cholesky_solve(vectors.T, factor).T
    explained = torch.cholesky_solve(residuals @ vectors.T, factor).T @ residuals
    return count * (vectors - explained) / shift  # Woodbury's identity


def _constants(products: Tensor, attributes: int) -> Tensor:
    """Return −½μᵀΣ⁻¹μ for each attribute × object, from the products of the labels' vectors."""
    own, objects = products.diagonal(), slice(attributes + 1, None)
    whole = own[:attributes, None] + 2 * products[:attributes, objects] + own[objects]
    return -whole.flatten() / 2
