"""From scores to probabilities, fitted on held-out images. docs/delivered.md has the method."""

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
from protoprop.evaluation.held_out import HeldOut
from protoprop.evaluation.metrics import BiasCurve
from protoprop.evaluation.variance import hm_totals, pair_variance
from protoprop.settings import World
from protoprop.support.errors import InputError

# In logits: the biases that are tried around the likeliest, and how far a near miss counts.
_BIASES, _SMOOTHING = np.linspace(-12, 12, 193), 0.3
_TEMPERATURES = np.geomspace(1 / 4, 4, 41)
_WEIGHTS = "attribute_weight", "object_weight", "feasibility_weight"
# In logits: how far the folds' biases may all be off, as their models saw fewer pairs.
_FOLD_ERROR = 1.0
# The folds may cost validation as much HM as its standard error over pairs, and always this much.
_LEAST_TOLERANCE = 0.02
_MOST_IN_ANY = 0.95
_CERTAIN = 1e4  # in place of the infinite logit of a share of 0 or 1


def column_vectors(label_vectors: Tensor | None, column: AttributeColumn) -> Tensor | None:
    """Of a model's vectors, the group's attributes' and then the objects'."""
    if label_vectors is None:
        return None
    return torch.cat(
        [label_vectors[column.attributes], label_vectors[-len(column.vocabulary.objects) :]]
    ).cpu()


def popularity(vocabulary: Vocabulary) -> Tensor:
    """(pairs, 2): the log of how many seen pairs share an unseen pair's attribute, and its object.

    An attribute that goes with many objects is likelier to go with one more. Each log is centred.
    """
    columns = []
    for ends, names in zip(
        vocabulary.pairs.T, (vocabulary.attributes, vocabulary.objects), strict=True
    ):
        logs = np.log(np.bincount(ends[vocabulary.seen], minlength=len(names)).clip(min=1))
        columns.append((logs - logs.mean())[ends] * ~vocabulary.seen)
    return torch.tensor(np.stack(columns, axis=1), dtype=torch.float32)


def feasibility(vocabulary: Vocabulary, label_vectors: Tensor | None) -> Tensor:
    """(pairs,) of Mancini et al. (2021), standardised over the unseen pairs, and 0 for the seen.

    It is the mean of two cosines: of the object to the nearest one seen with the attribute, and of
    the attribute to the nearest one seen with the object.
    label_vectors: a vector for each attribute, then each object. Without them, two labels are
    alike if they were seen with the same others.
    """
    count, ends = len(vocabulary.attributes), torch.tensor(vocabulary.pairs.T)
    seen, unseen = torch.zeros(count, len(vocabulary.objects)), torch.tensor(~vocabulary.seen)
    seen[ends[0], ends[1]] = (~unseen).float()
    attributes, objects = (
        (seen, seen.T) if label_vectors is None else (label_vectors[:count], label_vectors[count:])
    )
    grid = _nearest(objects, seen) + _nearest(attributes, seen.T).T
    scores, chosen = grid[ends[0], ends[1]], grid[ends[0], ends[1]][unseen]
    if len(chosen) < 2:
        return torch.zeros(len(unseen))
    return (scores - chosen.mean()) / chosen.std().clamp_min(1e-6) * unseen


def _nearest(vectors: Tensor, seen: Tensor) -> Tensor:
    """For each row of `seen`: each vector's cosine to the nearest that the row marks."""
    cosines = normalize(vectors) @ normalize(vectors).T
    least = cosines.amin(dim=0)
    return torch.stack([cosines[row > 0].amax(dim=0) if row.any() else least for row in seen])


@dataclass(frozen=True)
class Calibration:
    """A pair's logit is (score + plausibility + bias) / temperature; seen pairs get neither term.

    new_share: the share of images of unseen pairs for which that bias gives true probabilities.
    expected_share: the share that predictions assume unless told another; None for `new_share`.
    The weights are those of `popularity` and `feasibility` in the plausibility.
    """

    bias: float
    temperature: float = 1.0
    new_share: float = 0.5
    attribute_weight: float = 0.0
    object_weight: float = 0.0
    feasibility_weight: float = 0.0
    expected_share: float | None = None

    def bias_at(self, new_share: float | None, column_count: int = 1) -> float:
        """new_share: of images with an unseen pair in any of so many groups."""
        if new_share is None:
            return self.bias if self.expected_share is None else self.bias_at(self.expected_share)
        if not 0 <= new_share <= 1:
            raise InputError(f"new_share cannot be {new_share}. Give a share from 0 to 1.")
        # That every image has an unseen pair does not mean that it has one in every group.
        share = (
            share_per_column(min(new_share, _MOST_IN_ANY), column_count)
            if column_count > 1
            else new_share
        )
        shift = np.clip(logit(share) - logit(self.new_share), -_CERTAIN, _CERTAIN)
        return self.bias + self.temperature * float(shift)

    def plausibility(self, vocabulary: Vocabulary, label_vectors: Tensor | None) -> Tensor:
        weights = torch.tensor([getattr(self, name) for name in _WEIGHTS])
        return (
            _terms(vocabulary, label_vectors) @ weights
            if weights.any()
            else torch.zeros(len(vocabulary.seen))
        )


def expected_shares(dataset: Dataset) -> list[float]:
    """Return for each attribute column how often an image like the table's has an untrained pair.

    The test's labels are not looked at: its images are taken to be like validation's. A pair that
    the table lacks is as likely as those that it has once (Good and Turing), and never impossible.
    """
    vocabulary, train, val = dataset.vocabulary, dataset.train, dataset.val
    held_out = 1 + len(dataset.test) / len(val) if len(val) else 0
    shares = []
    columns = zip(vocabulary.cells(train.labels), vocabulary.cells(val.labels), strict=True)
    for trained, validated in columns:
        singletons = (np.bincount(trained.pairs[trained.known, 0]) == 1).sum()
        new = held_out * validated.unseen.sum() + singletons
        images = held_out * validated.known.sum() + trained.known.sum()
        shares.append(float((new + 1) / (images + 2)))
    return shares


def with_expected_shares(
    calibration: dict[World, dict[str, Calibration]], dataset: Dataset
) -> dict[World, dict[str, Calibration]]:
    """Return the calibration for images like the table's. A benchmark's stays as it was fitted."""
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


def _terms(vocabulary: Vocabulary, label_vectors: Tensor | None) -> Tensor:
    return torch.cat(
        [popularity(vocabulary), feasibility(vocabulary, label_vectors)[:, None]], dim=1
    )


class Fit(NamedTuple):
    """What makes one model's scores logits: scale × score, plus the bias for an unseen pair."""

    scale: float
    bias: float


def fit_logits(validations: Sequence[HeldOut]) -> list[Fit]:
    """Return the likeliest scale and bias of each validation, by itself."""
    return [_likeliest([held], [_no_terms(held)])[0][0] for held in validations]


def _no_terms(held: HeldOut) -> Tensor:
    return held.scores.new_zeros(*held.scores.shape, 0)


def inverse_temperature(held: HeldOut) -> float:
    """Return what the scores must be multiplied by to be logits."""
    return fit_logits([held])[0].scale if len(held.pairs) else 1.0


def calibrate(
    own: HeldOut,
    folds: Sequence[HeldOut] = (),
    reference: HeldOut | None = None,
    world: Vocabulary | None = None,
    label_vectors: Tensor | None = None,
) -> Calibration:
    """Fit a model's calibration.

    Each set of scores is first brought to logits by a scale and a bias of its own, as models that
    saw other images score on other scales.

    Args:
        own: The model's scores on validation.
        folds: Those of one configuration's models on pair folds. They show how unusual the bias
            is that validation's few unseen pairs ask for.
        reference: That configuration's scores on validation, if it is not the model's own.
        world: If given, unseen pairs are weighted by their plausibility in it.
        label_vectors: As `feasibility` takes them.

    Returns:
        The calibration.
    """
    folds = [held for held in folds if held.has_seen_and_unseen]
    if not own.has_seen_and_unseen:
        scale = inverse_temperature(own)
        biases = [fit.bias for fit in fit_logits(folds)] if folds else [0.0]
        return Calibration(statistics.fmean(biases) / scale, 1 / scale)
    validations = [own, reference or own, *folds] if folds else [own]
    terms = [
        _terms(replace(world, seen=held.seen.numpy()), label_vectors)[held.pairs]
        if world
        else _no_terms(held)
        for held in validations
    ]
    ((scale, bias), *others), weights = _likeliest(validations, terms)
    logits = replace(own, scores=scale * own.scores + bias * own.unseen + terms[0] @ weights)
    shift = _checked_shift(logits, _folds_shift([fit.bias for fit in others]) if folds else 0)
    logits = replace(logits, scores=logits.scores + shift * own.unseen)
    temperature = _truest_temperature(logits)
    share = _implied_share(replace(logits, scores=logits.scores / temperature))
    named = dict(zip(_WEIGHTS, (weights / scale).tolist(), strict=False))
    return Calibration((bias + shift) / scale, temperature / scale, share, **named)


def balanced_weights(held: HeldOut) -> Tensor:
    """Return a weight for each image, by which seen and unseen pairs count half each."""
    unseen = held.unseen[:, 0]
    return 0.5 / torch.where(unseen, unseen.sum(), (~unseen).sum())


@torch.enable_grad()
def _likeliest(validations: Sequence[HeldOut], terms: Sequence[Tensor]) -> tuple[list[Fit], Tensor]:
    """Return each validation's own fit, and the weights of `terms`, which they share."""
    # The start is the scale at which rivals lie about 3 apart, whatever a method's unit is.
    gaps = (held.scores[:, 0] - held.scores[:, 1:].amax(dim=1) for held in validations)
    start = torch.tensor([math.log(3 / max(own.abs().median().item(), 1e-6)) for own in gaps])
    log_scales, biases = start.clone(), torch.zeros(len(validations))
    weights = torch.zeros(terms[0].shape[2])
    sides = [(held.unseen.float(), balanced_weights(held)) for held in validations]
    unseen_pairs = len(torch.cat([v.pairs[v.unseen[:, 0], 0] for v in validations]).unique())
    fitted = [tensor.requires_grad_() for tensor in (log_scales, biases, weights)]
    optimizer = torch.optim.LBFGS(fitted, max_iter=60, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        # Priors: each plausibility weight is as if one pair spoke against it; the rest stay finite.
        total = len(validations) * weights.square().sum() / (2 * max(unseen_pairs, 1))
        total = total + 1e-3 * (log_scales - start).square().sum() + 1e-5 * biases.square().sum()
        for place, (held, (unseen, counts)) in enumerate(zip(validations, sides, strict=True)):
            logits = log_scales[place].exp() * held.scores + biases[place] * unseen
            total = total - counts @ (logits + terms[place] @ weights).log_softmax(dim=1)[:, 0]
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return list(map(Fit, log_scales.exp().tolist(), biases.tolist())), weights.detach()


def _folds_shift(biases: Sequence[float]) -> float:
    """Return how far to move from validation's bias, which is the first, towards the folds'.

    The more the bias varies from one set of unseen pairs to another, the less validation's says.
    """
    validated, *on_folds = biases
    spread = statistics.variance(on_folds if len(on_folds) > 1 else biases)
    trust = spread / (spread * (1 + 1 / len(on_folds)) + _FOLD_ERROR**2)
    return trust * (statistics.fmean(on_folds) - validated)


def _checked_shift(logits: HeldOut, further: float) -> float:
    """Return the shift of the bias to validation's best HM, and then as far as that allows.

    The curve is smoothed, as the exact one's peak is partly luck.
    """
    margins = logits.margins()
    lead = margins.true - margins.rival + np.where(margins.seen, -1, 1) * _BIASES[:, None]
    right = expit(lead / _SMOOTHING)
    curve = BiasCurve(right[:, margins.seen].mean(axis=1), right[:, ~margins.seen].mean(axis=1))
    means = curve.harmonic_means()
    best = _BIASES[(means - 1e-6 * np.abs(_BIASES)).argmax()]
    noise = pair_variance(hm_totals(margins.right(best)[0], margins.pair, margins.seen))
    tolerance = max(math.sqrt(noise.variance) if noise else 0, _LEAST_TOLERANCE)
    allowed = _BIASES[means >= means.max() - tolerance]
    return float(np.clip(best + further, allowed.min(), allowed.max()))


def _truest_temperature(logits: HeldOut) -> float:
    """Return that with the least Brier score of the best pair's probability, which users act on."""
    gaps, counts = logits.scores - logits.scores.amax(dim=1, keepdim=True), balanced_weights(logits)
    right = (logits.scores[:, 0] > logits.scores[:, 1:].amax(dim=1)).float()
    errors = 1e-5 * np.log(_TEMPERATURES) ** 2
    errors += [
        (counts @ (1 / (gaps / each).exp().sum(dim=1) - right).square()).item()
        for each in _TEMPERATURES
    ]
    return float(_TEMPERATURES[errors.argmin()])


def _implied_share(logits: HeldOut) -> float:
    """The share of unseen images at which as much probability strays to each side as leaves it."""
    unseen = (logits.scores.softmax(dim=1) * logits.unseen).sum(dim=1)
    to_unseen = 1e-6 + unseen[~logits.unseen[:, 0]].mean().item()
    to_seen = 1e-6 + 1 - unseen[logits.unseen[:, 0]].mean().item()
    return min(max(to_unseen / (to_unseen + to_seen), 0.05), 0.95)
