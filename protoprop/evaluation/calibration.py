"""Calibration, which turns scores into probabilities and is fitted on held-out images.

Everything here is for one attribute column in one world. docs/delivered.md describes the method.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor
from torch.nn.functional import normalize

from protoprop.data.dataset import Dataset
from protoprop.data.splits.unseen_pairs import share_per_column
from protoprop.data.vocabulary import AttributeColumn, Vocabulary
from protoprop.evaluation.held_out import HeldOutScores
from protoprop.evaluation.metrics import BiasCurve
from protoprop.evaluation.variance import hm_totals, pair_variance
from protoprop.settings import World
from protoprop.support.errors import InputError

# These shifts of the maximum-likelihood bias are tried, in logits.
_BIAS_SHIFTS = np.linspace(-12, 12, 193)
# On the smoothed curve, an image that is within about this many logits counts as partly correct.
_SMOOTHING = 0.3
_TEMPERATURES = np.geomspace(1 / 4, 4, 41)
# These fields of `Calibration` weight the columns of `_plausibility_terms`, in this order.
_WEIGHT_FIELDS = "attribute_weight", "object_weight", "feasibility_weight"
# The folds' biases may all be off by this many logits, as their models saw fewer pairs.
_FOLD_ERROR = 1.0
# The folds may cost validation as much HM as its standard error over pairs, and always this much.
_MIN_HM_TOLERANCE = 0.02
# That every image has an unseen pair does not mean that it has one in every attribute column. So
# with several columns, the share of such images is capped here.
_MAX_SHARE_IN_ANY_COLUMN = 0.95
# This stands in for the infinite logit of a share of 0 or 1.
_MAX_LOGIT = 1e4


def column_label_vectors(label_vectors: Tensor | None, column: AttributeColumn) -> Tensor | None:
    """Select the label vectors that one attribute column needs.

    Args:
        label_vectors: A model's word vectors or text features, of shape
            (attributes + objects, dim), or None if it has none.
        column: The attribute column.

    Returns:
        The rows of the column's attributes and then of all objects, on the CPU, or None.
    """
    if label_vectors is None:
        return None
    attribute_vectors = label_vectors[column.attributes]
    object_vectors = label_vectors[-len(column.vocabulary.objects) :]
    return torch.cat([attribute_vectors, object_vectors]).cpu()


def popularity(vocabulary: Vocabulary) -> Tensor:
    """Measure in how many seen pairs each unseen pair's attribute and object occur.

    An attribute that goes with many objects is likelier to go with one more, and the reverse.

    Args:
        vocabulary: The pairs of one attribute column.

    Returns:
        A tensor of shape (pairs, 2), with the log of the attribute's count and of the object's.
        The logs are centred over all attributes, and over all objects. A seen pair has zeros.
    """
    terms = []
    for labels, names in zip(
        vocabulary.pairs.T, (vocabulary.attributes, vocabulary.objects), strict=True
    ):
        counts = np.bincount(labels[vocabulary.seen], minlength=len(names))
        log_counts = np.log(counts.clip(min=1))
        terms.append((log_counts - log_counts.mean())[labels] * ~vocabulary.seen)
    return torch.tensor(np.stack(terms, axis=1), dtype=torch.float32)


def feasibility(vocabulary: Vocabulary, label_vectors: Tensor | None) -> Tensor:
    """Compute the feasibility score of Mancini et al. (2021) for each unseen pair.

    It is the mean of two cosines: of the pair's object to the nearest object that was seen with
    its attribute, and of its attribute to the nearest attribute that was seen with its object.

    Args:
        vocabulary: The pairs of one attribute column.
        label_vectors: A vector for each attribute and then each object. With None, two labels are
            similar if they were seen with the same other labels.

    Returns:
        Scores of shape (pairs,), standardised over the unseen pairs. They are 0 for the seen pairs,
        and for all pairs if fewer than two are unseen.
    """
    attribute_count = len(vocabulary.attributes)
    attributes, objects = torch.tensor(vocabulary.pairs.T)
    unseen = torch.tensor(~vocabulary.seen)
    seen_grid = torch.zeros(attribute_count, len(vocabulary.objects))
    seen_grid[attributes, objects] = (~unseen).float()
    if label_vectors is None:
        attribute_vectors = seen_grid
        object_vectors = seen_grid.T
    else:
        attribute_vectors = label_vectors[:attribute_count]
        object_vectors = label_vectors[attribute_count:]
    object_cosines = _nearest_cosines(object_vectors, seen_grid)
    attribute_cosines = _nearest_cosines(attribute_vectors, seen_grid.T).T
    scores = (object_cosines + attribute_cosines)[attributes, objects]
    unseen_scores = scores[unseen]
    if len(unseen_scores) < 2:
        return torch.zeros(len(unseen))
    return (scores - unseen_scores.mean()) / unseen_scores.std().clamp_min(1e-6) * unseen


def _nearest_cosines(vectors: Tensor, masks: Tensor) -> Tensor:
    """Return for each row of `masks` each vector's cosine to the nearest one that the row marks.

    Both `masks` and the result have the shape (rows, vectors). A row that marks nothing gives each
    vector its lowest cosine.
    """
    cosines = normalize(vectors) @ normalize(vectors).T
    lowest = cosines.amin(dim=0)
    return torch.stack([cosines[row > 0].amax(dim=0) if row.any() else lowest for row in masks])


@dataclass(frozen=True)
class Calibration:
    """The numbers that turn a model's scores into logits, for one attribute column and one world.

    An unseen pair's logit is (score + plausibility + bias) / temperature, and a seen pair's is
    score / temperature. A model's card stores these fields.

    Args:
        bias: What is added to the unseen pairs' scores.
        temperature: What all the scores are then divided by.
        new_share: The fraction of images with an unseen pair for which `bias` gives calibrated
            probabilities.
        attribute_weight: The weight of the attribute's `popularity` in the plausibility.
        object_weight: The weight of the object's `popularity` in it.
        feasibility_weight: The weight of the pair's `feasibility` in it.
        expected_share: The fraction of images with an unseen pair that predictions assume by
            default. None means `new_share`.
    """

    bias: float
    temperature: float = 1.0
    new_share: float = 0.5
    attribute_weight: float = 0.0
    object_weight: float = 0.0
    feasibility_weight: float = 0.0
    expected_share: float | None = None

    def bias_at(self, new_share: float | None, column_count: int = 1) -> float:
        """Shift the bias to suit another share of images with an unseen pair (a prior shift).

        Args:
            new_share: The fraction of images that have an unseen pair in any attribute column.
                None means this column's `expected_share`.
            column_count: The model's number of attribute columns.

        Returns:
            The bias to add to this column's unseen pairs, in the units of the scores.

        Raises:
            InputError: `new_share` is not between 0 and 1.
        """
        if new_share is None:
            return self.bias if self.expected_share is None else self.bias_at(self.expected_share)
        if not 0 <= new_share <= 1:
            raise InputError(f"new_share cannot be {new_share}. Give a share from 0 to 1.")
        column_share = new_share
        if column_count > 1:
            column_share = share_per_column(min(new_share, _MAX_SHARE_IN_ANY_COLUMN), column_count)
        shift = np.clip(logit(column_share) - logit(self.new_share), -_MAX_LOGIT, _MAX_LOGIT)
        return self.bias + self.temperature * float(shift)

    def plausibility(self, vocabulary: Vocabulary, label_vectors: Tensor | None) -> Tensor:
        """Compute the term that favours the unseen pairs which are likely to exist.

        Args:
            vocabulary: The pairs of this attribute column.
            label_vectors: The column's label vectors, as `feasibility` takes them.

        Returns:
            The weighted sum of `popularity` and `feasibility`, of shape (pairs,) and in the units
            of the scores. It is 0 for a seen pair.
        """
        weights = torch.tensor([getattr(self, name) for name in _WEIGHT_FIELDS])
        if not weights.any():
            return torch.zeros(len(vocabulary.seen))
        return _plausibility_terms(vocabulary, label_vectors) @ weights


def expected_shares(dataset: Dataset) -> list[float]:
    """Estimate how often a new image, drawn like those of the data, has an unseen pair.

    The test's labels are not looked at: its images are taken to be like validation's. Pairs that
    the data lacks are together as likely as those with one training image (the Good-Turing
    estimate), and never impossible.

    Args:
        dataset: The data that the model was trained on.

    Returns:
        A fraction for each attribute column, strictly between 0 and 1.
    """
    vocabulary = dataset.vocabulary
    # Each validation image stands for itself and for its share of the test images.
    val_weight = 1 + len(dataset.test) / len(dataset.val) if len(dataset.val) else 0
    train_columns = vocabulary.labels_by_column(dataset.train.labels)
    val_columns = vocabulary.labels_by_column(dataset.val.labels)
    shares = []
    for train, val in zip(train_columns, val_columns, strict=True):
        singletons = (np.bincount(train.pairs[train.known, 0]) == 1).sum()
        unseen_images = val_weight * val.unseen.sum() + singletons
        all_images = val_weight * val.known.sum() + train.known.sum()
        shares.append(float((unseen_images + 1) / (all_images + 2)))
    return shares


def with_expected_shares(
    calibration: dict[World, dict[str, Calibration]], dataset: Dataset
) -> dict[World, dict[str, Calibration]]:
    """Set each `expected_share`, so that predictions suit images like those of the data.

    Args:
        calibration: The fitted calibrations, by world and then by attribute column.
        dataset: The data that the model was trained on.

    Returns:
        New calibrations. For a benchmark's data set they stay as they were fitted.
    """
    if dataset.benchmark:
        return calibration
    columns = list(zip(dataset.vocabulary.columns, expected_shares(dataset), strict=True))
    return {
        world: {
            column.name: replace(fitted, expected_share=share)
            for (column, share), fitted in zip(columns, by_column.values(), strict=True)
        }
        for world, by_column in calibration.items()
    }


def _plausibility_terms(vocabulary: Vocabulary, label_vectors: Tensor | None) -> Tensor:
    """Return each pair's two popularities and its feasibility, (pairs, 3)."""
    return torch.cat(
        [popularity(vocabulary), feasibility(vocabulary, label_vectors)[:, None]], dim=1
    )


class LogitFit(NamedTuple):
    """The map from one model's scores to logits: scale × score, plus a bias for an unseen pair.

    Args:
        scale: The inverse temperature.
        bias: The bias, in logits.
    """

    scale: float
    bias: float


def fit_logits(validations: Sequence[HeldOutScores]) -> list[LogitFit]:
    """Fit a scale and a bias to each set of scores separately, by maximum likelihood.

    Args:
        validations: Sets of held-out scores. In each, seen and unseen images count half each.

    Returns:
        A fit for each set.
    """
    fits = []
    for validation in validations:
        (fit,), _ = _fit_by_likelihood([validation], [_no_terms(validation)])
        fits.append(fit)
    return fits


def _no_terms(validation: HeldOutScores) -> Tensor:
    """Return plausibility terms of width 0, for a fit without plausibility."""
    return validation.scores.new_zeros(*validation.scores.shape, 0)


def inverse_temperature(validation: HeldOutScores) -> float:
    """Fit the factor that turns a model's scores into logits, by maximum likelihood.

    Args:
        validation: The model's scores on held-out images.

    Returns:
        The factor, which is 1 if there are no images.
    """
    return fit_logits([validation])[0].scale if len(validation.pairs) else 1.0


def calibrate(
    validation: HeldOutScores,
    folds: Sequence[HeldOutScores] = (),
    reference: HeldOutScores | None = None,
    world: Vocabulary | None = None,
    label_vectors: Tensor | None = None,
) -> Calibration:
    """Fit a model's calibration, for one attribute column in one world.

    1. Each set of scores is turned into logits by a scale and a bias of its own, as models that
       saw other images score on other scales. The plausibility's weights are fitted with them.
    2. The bias is moved to validation's best harmonic mean, and from there towards the folds'.
    3. The temperature is chosen for the lowest Brier score of the best pair's probability.

    If validation lacks seen or unseen images, the temperature is that of step 1, and the bias is
    the folds' mean, or 0 without folds.

    Args:
        validation: The model's scores on validation.
        folds: The scores of one configuration's cross-validation on pair folds. They show how
            unusual the bias is that validation's few unseen pairs ask for.
        reference: That configuration's scores on validation, if it is not the model's own.
        world: The column's pairs in this world. Only if they are given are the unseen pairs
            weighted by their plausibility.
        label_vectors: The column's label vectors, as `feasibility` takes them.

    Returns:
        The calibration, without an `expected_share`.
    """
    folds = [fold for fold in folds if fold.has_seen_and_unseen]
    if not validation.has_seen_and_unseen:
        scale = inverse_temperature(validation)
        biases = [fit.bias for fit in fit_logits(folds)] if folds else [0.0]
        return Calibration(bias=statistics.fmean(biases) / scale, temperature=1 / scale)

    score_sets = [validation]
    if folds:
        score_sets += [reference or validation, *folds]
    terms = []
    for scores in score_sets:
        if world is None:
            terms.append(_no_terms(scores))
        else:  # A fold's model saw fewer pairs, so its pairs' plausibility differs too.
            as_trained = replace(world, seen=scores.seen.numpy())
            terms.append(_plausibility_terms(as_trained, label_vectors)[scores.pairs])
    ((scale, bias), *other_fits), weights = _fit_by_likelihood(score_sets, terms)
    logits = replace(
        validation, scores=scale * validation.scores + bias * validation.unseen + terms[0] @ weights
    )

    towards_folds = _shift_towards_folds([fit.bias for fit in other_fits]) if folds else 0
    shift = _choose_bias_shift(logits, towards_folds)
    logits = replace(logits, scores=logits.scores + shift * validation.unseen)

    temperature = _lowest_brier_temperature(logits)
    new_share = _implied_unseen_share(replace(logits, scores=logits.scores / temperature))
    # Without plausibility there are no weights, and the fields keep their default of 0.
    named_weights = dict(zip(_WEIGHT_FIELDS, (weights / scale).tolist(), strict=False))
    return Calibration(
        bias=(bias + shift) / scale,
        temperature=temperature / scale,
        new_share=new_share,
        **named_weights,
    )


def balanced_weights(validation: HeldOutScores) -> Tensor:
    """Weight the images so that the seen ones together count 1/2, and so do the unseen ones.

    Args:
        validation: Scores on held-out images.

    Returns:
        A weight for each image, of shape (images,).
    """
    is_unseen = validation.unseen[:, 0]
    return 0.5 / torch.where(is_unseen, is_unseen.sum(), (~is_unseen).sum())


@torch.enable_grad()
def _fit_by_likelihood(
    validations: Sequence[HeldOutScores], terms: Sequence[Tensor]
) -> tuple[list[LogitFit], Tensor]:
    """Return each set's own scale and bias, and the plausibility weights that all sets share.

    Each entry of `terms` has the shape (images, shortlist, terms) for its set of scores.
    """
    # Each scale starts where the true pair and the best wrong pair typically lie 3 apart, whatever
    # the unit of the method's scores.
    initial_values = []
    for validation in validations:
        gaps = validation.scores[:, 0] - validation.scores[:, 1:].amax(dim=1)
        initial_values.append(math.log(3 / max(gaps.abs().median().item(), 1e-6)))
    initial_log_scales = torch.tensor(initial_values)
    log_scales = initial_log_scales.clone()
    biases = torch.zeros(len(validations))
    weights = torch.zeros(terms[0].shape[2])

    unseen_masks = [validation.unseen.float() for validation in validations]
    image_weights = [balanced_weights(validation) for validation in validations]
    unseen_labels = [validation.pairs[validation.unseen[:, 0], 0] for validation in validations]
    unseen_pair_count = len(torch.cat(unseen_labels).unique())
    parameters = [tensor.requires_grad_() for tensor in (log_scales, biases, weights)]
    optimizer = torch.optim.LBFGS(parameters, max_iter=60, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        # Each plausibility weight is penalised as if one pair spoke against it. The two small
        # penalties only keep the scales and the biases finite.
        loss = len(validations) * weights.square().sum() / (2 * max(unseen_pair_count, 1))
        loss = loss + 1e-3 * (log_scales - initial_log_scales).square().sum()
        loss = loss + 1e-5 * biases.square().sum()
        for index, validation in enumerate(validations):
            logits = log_scales[index].exp() * validation.scores
            logits = logits + biases[index] * unseen_masks[index]
            logits = logits + terms[index] @ weights
            loss = loss - image_weights[index] @ logits.log_softmax(dim=1)[:, 0]
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return list(map(LogitFit, log_scales.exp().tolist(), biases.tolist())), weights.detach()


def _shift_towards_folds(biases: Sequence[float]) -> float:
    """Return how far to move from validation's bias, which is the first, towards the folds' mean.

    The more the bias varies from one set of unseen pairs to another, the less validation's says.
    """
    validation_bias, *fold_biases = biases
    variance = statistics.variance(fold_biases if len(fold_biases) > 1 else biases)
    shrinkage = variance / (variance * (1 + 1 / len(fold_biases)) + _FOLD_ERROR**2)
    return shrinkage * (statistics.fmean(fold_biases) - validation_bias)


def _choose_bias_shift(logits: HeldOutScores, towards_folds: float) -> float:
    """Return the shift of the bias to validation's best HM, plus as much of the folds' as is safe.

    The folds' shift is cut short where validation's HM would fall by more than its standard error.
    The curve is smoothed, as the exact one's peak is partly luck.
    """
    margins = logits.margins()
    direction = np.where(margins.seen, -1, 1)
    lead = margins.true_score - margins.score_to_beat + direction * _BIAS_SHIFTS[:, None]
    soft_correct = expit(lead / _SMOOTHING)
    curve = BiasCurve(
        seen=soft_correct[:, margins.seen].mean(axis=1),
        unseen=soft_correct[:, ~margins.seen].mean(axis=1),
    )
    harmonic_means = curve.harmonic_means()
    # The small penalty breaks ties in favour of the smallest shift.
    best_shift = _BIAS_SHIFTS[(harmonic_means - 1e-6 * np.abs(_BIAS_SHIFTS)).argmax()]

    correct = margins.correct_at(best_shift)[0]
    estimate = pair_variance(hm_totals(correct, margins.pair, margins.seen))
    standard_error = math.sqrt(estimate.variance) if estimate else 0
    tolerance = max(standard_error, _MIN_HM_TOLERANCE)
    allowed_shifts = _BIAS_SHIFTS[harmonic_means >= harmonic_means.max() - tolerance]
    return float(np.clip(best_shift + towards_folds, allowed_shifts.min(), allowed_shifts.max()))


def _lowest_brier_temperature(logits: HeldOutScores) -> float:
    """Return the temperature with the lowest Brier score of the best pair's probability.

    That is the probability which users act on.
    """
    gaps = logits.scores - logits.scores.amax(dim=1, keepdim=True)
    image_weights = balanced_weights(logits)
    correct = (logits.scores[:, 0] > logits.scores[:, 1:].amax(dim=1)).float()
    brier_scores = []
    for temperature in _TEMPERATURES:
        confidence = 1 / (gaps / temperature).exp().sum(dim=1)
        brier_scores.append((image_weights @ (confidence - correct).square()).item())
    # The small penalty breaks ties in favour of a temperature of 1.
    errors = 1e-5 * np.log(_TEMPERATURES) ** 2 + brier_scores
    return float(_TEMPERATURES[errors.argmin()])


def _implied_unseen_share(logits: HeldOutScores) -> float:
    """Return the share of unseen images for which these probabilities are right on average.

    At that share, the seen images give as much probability to unseen pairs as the unseen images
    give to seen pairs. It is kept between 0.05 and 0.95.
    """
    unseen_probability = (logits.scores.softmax(dim=1) * logits.unseen).sum(dim=1)
    is_unseen = logits.unseen[:, 0]
    seen_to_unseen = 1e-6 + unseen_probability[~is_unseen].mean().item()
    unseen_to_seen = 1e-6 + 1 - unseen_probability[is_unseen].mean().item()
    return min(max(seen_to_unseen / (seen_to_unseen + unseen_to_seen), 0.05), 0.95)
