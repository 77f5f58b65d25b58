"""Linear discriminant analysis in which a pair's mean is its attribute's plus its object's."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from typing_extensions import override

from protoprop.data.vocabulary import AttributeColumn
from protoprop.methods.base import Classifier, Features, TrainingSet
from protoprop.methods.baselines.linear import LinearHead
from protoprop.methods.targets import ColumnTargets
from protoprop.settings import World
from protoprop.settings.methods import AdditiveOptions

# The means come from all training images, and the covariance from a sample within these limits.
_MAX_SAMPLE_IMAGES = 8192
_MAX_SAMPLE_NUMBERS = 10**8
# Features are not Gaussian, so the discriminant is about this many times too sure of itself.
_OVERCONFIDENCE = 4.0


class Additive(LinearHead):
    """The method `additive`, which takes no steps: `before_scoring` solves it in closed form.

    Least squares gives a vector for each attribute and each object, and a pair's mean μ is the sum
    of its two. With the covariance Σ of the residuals, the pair scores xᵀΣ⁻¹μ − ½μᵀΣ⁻¹μ. Each
    attribute column has a discriminant of its own, and so its own vectors for the objects.

    Attributes:
        weight: Σ⁻¹v for the vector v of each attribute, and then of each column's objects. The
            shape is (attributes + columns × objects, width).
    """

    settings: AdditiveOptions
    handles_groups = True
    weight: Tensor

    @override
    def build(self) -> None:
        super().build()
        vocabulary = self.vocabulary
        rows = len(vocabulary.attributes) + len(vocabulary.columns) * len(vocabulary.objects)
        self.register_buffer("weight", torch.zeros(rows, self.width))

    @override
    def embed(self, features: Features) -> Tensor:
        """Return xᵀΣ⁻¹v for each row of `weight`, (batch, attributes + columns × objects)."""
        return self.standardised(features) @ self.weight.T

    @override
    def energy_function(self, world: World) -> Classifier:
        pairs = self.pairs(world)
        # A pair takes its object's projection from its own column's set of objects.
        object_rows = pairs.ends[1].clone()
        for column in self.vocabulary.columns[1:]:
            in_this_column_or_later = pairs.attributes >= column.attributes.start
            object_rows += len(self.vocabulary.objects) * in_this_column_or_later

        def add_projections(embeddings: Tensor) -> Tensor:
            attribute_terms = embeddings.index_select(1, pairs.attributes)
            return attribute_terms + embeddings.index_select(1, object_rows)

        return add_projections

    @override
    def before_scoring(self, images: TrainingSet) -> None:
        """Solve for the projections and the constants."""
        columns = self.vocabulary.columns
        targets = images.targets
        designs = [
            _design_matrix(column, column_targets, targets.objects)
            for column, column_targets in zip(columns, targets.cells, strict=True)
        ]
        sums, sample, sample_rows = self._sum_and_sample_features(images, torch.cat(designs, dim=1))
        sums_by_column = sums.split([design.shape[1] for design in designs])

        attribute_weights = []
        object_weights = []
        constants = []
        for column, design, column_sums in zip(columns, designs, sums_by_column, strict=True):
            gram = (design.T @ design).double()
            vectors = torch.linalg.pinv(gram, rtol=1e-9, hermitian=True).float() @ column_sums
            sample_design = design[sample_rows]
            # The sample is turned into its residuals and back in place, to spare a second copy.
            sample.addmm_(sample_design, vectors, alpha=-1)
            weight = _times_precision(vectors, sample, self.settings.ridge) / _OVERCONFIDENCE
            sample.addmm_(sample_design, vectors)
            attribute_count = len(column.vocabulary.attributes)
            attribute_weights.append(weight[:attribute_count])
            object_weights.append(weight[attribute_count + 1 :])  # The row between is for blanks.
            constants.append(_quadratic_terms(weight @ vectors.T, attribute_count))
        self.weight.copy_(torch.cat([*attribute_weights, *object_weights]))
        log_prior = self.settings.prior_weight * self.constants.log_prior(targets)
        self.constants.values.copy_(torch.cat(constants) + log_prior)

    def _sum_and_sample_features(
        self, images: TrainingSet, design: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return designᵀ × features, an evenly spaced sample of the features, and its row numbers.

        This takes one pass over the training images.
        """
        sample_size = min(
            len(design), _MAX_SAMPLE_IMAGES, math.ceil(_MAX_SAMPLE_NUMBERS / self.width)
        )
        sample_rows = torch.arange(sample_size, device=design.device) * len(design) // sample_size
        sums = design.new_zeros(design.shape[1], self.width)
        sample = design.new_empty(sample_size, self.width)
        start = 0
        for features in images.features():
            batch = self.standardised(features)
            stop = start + len(batch)
            sums.addmm_(design[start:stop].T, batch)
            in_batch = (start <= sample_rows) & (sample_rows < stop)
            sample[in_batch] = batch[sample_rows[in_batch] - start]
            start = stop
        return sums, sample, sample_rows


def _design_matrix(
    column: AttributeColumn, column_targets: ColumnTargets, objects: Tensor
) -> Tensor:
    """Return the regression's design matrix, (images, the column's attributes + 1 + objects).

    A row holds an image's attributes, which share a weight of 1, then whether its cell is blank,
    then its one-hot object.
    """
    if column_targets.given is None:
        given = torch.ones_like(column_targets.attributes)
    else:
        given = column_targets.given.long()
    attributes = (column_targets.attributes - column.attributes.start) * given
    attribute_count = len(column.vocabulary.attributes)
    multi_hot = (one_hot(attributes, attribute_count) * given[..., None]).sum(dim=1)
    value_counts = multi_hot.sum(dim=1, keepdim=True)
    parts = (
        multi_hot / value_counts.clamp_min(1),
        value_counts == 0,
        one_hot(objects, len(column.vocabulary.objects)),
    )
    return torch.cat([part.float() for part in parts], dim=1)


def _times_precision(vectors: Tensor, residuals: Tensor, ridge: float) -> Tensor:
    """Return vectors × Σ⁻¹, where Σ is the regularised covariance of the residuals.

    The regulariser adds the total scatter of `ridge` images to each dimension. The matrix that is
    factorised is as wide as the number of images or of features, whichever is smaller.
    """
    image_count, width = residuals.shape
    few_images = image_count < width
    gram = residuals @ residuals.T if few_images else residuals.T @ residuals
    # Where each pair has one image there are no residuals, and only the floor is left.
    shift = ridge * max(gram.diagonal().sum().item() / image_count, 0.01 * width)
    gram.diagonal().add_(shift)
    factor = torch.linalg.cholesky_ex(gram).L
    if not few_images:
        return image_count * torch.cholesky_solve(vectors.T, factor).T
    # This is Woodbury's identity.
    explained = torch.cholesky_solve(residuals @ vectors.T, factor).T @ residuals
    return image_count * (vectors - explained) / shift


def _quadratic_terms(products: Tensor, attribute_count: int) -> Tensor:
    """Return −½μᵀΣ⁻¹μ for each attribute × object, from uᵀΣ⁻¹v for all vectors u and v."""
    squares = products.diagonal()
    attributes = slice(attribute_count)
    objects = slice(attribute_count + 1, None)
    quadratic = squares[attributes, None] + 2 * products[attributes, objects] + squares[objects]
    return -quadratic.flatten() / 2
