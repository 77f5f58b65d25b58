"""From scores to probabilities, fitted on held-out images. docs/delivered.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from protoprop.data.dataset import Dataset
from protoprop.data.splits.hiding import share_of_each
from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.held_out import HeldOut
from protoprop.evaluation.metrics import Curve
from protoprop.evaluation.plausibility import feasibility, popularity
from protoprop.settings import World
from protoprop.support.errors import InputError

# In logits: the biases that are tried around the likeliest, and how far a near miss counts.
_BIASES, _SMOOTHING = np.linspace(-12, 12, 193), 0.3
_TEMPERATURES = np.geomspace(1 / 4, 4, 41)
_WEIGHTS = "attribute_weight", "object_weight", "feasibility_weight"
_MOST_IN_ANY = 0.95
_CERTAIN = 1e4  # in place of the infinite logit of a share of 0 or 1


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

    def bias_at(self, new_share: float | None, groups: int = 1) -> float:
        """new_share: of images with an unseen pair in any of so many groups."""
        if new_share is None:
            return self.bias if self.expected_share is None else self.bias_at(self.expected_share)
        if not 0 <= new_share <= 1:
            raise InputError(f"new_share cannot be {new_share}. Give a share from 0 to 1.")
        # That every image has an unseen pair does not mean that it has one in every group.
        share = share_of_each(min(new_share, _MOST_IN_ANY), groups) if groups > 1 else new_share
        shift = np.clip(logit(share) - logit(self.new_share), -_CERTAIN, _CERTAIN)
        return self.bias + self.temperature * float(shift)

    def plausibility(self, vocabulary: Vocabulary, words: Tensor | None) -> Tensor:
        weights = torch.tensor([getattr(self, name) for name in _WEIGHTS])
        return (
            _terms(vocabulary, words) @ weights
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
    columns = list(zip(dataset.vocabulary.groups, expected_shares(dataset), strict=True))
    return {
        world: {
            column.name: replace(fitted, expected_share=share)
            for (column, share), fitted in zip(columns, by_column.values(), strict=True)
        }
        for world, by_column in calibration.items()
    }


def _terms(vocabulary: Vocabulary, words: Tensor | None) -> Tensor:
    return torch.cat([popularity(vocabulary), feasibility(vocabulary, words)[:, None]], dim=1)


def sharpness(validations: Sequence[HeldOut]) -> float:
    """What the scores must be multiplied by to be logits."""
    filled = [held for held in validations if len(held.pairs)]
    return _likeliest(filled, [h.unseen[..., None].float() for h in filled])[0] if filled else 1.0


def calibrate(
    validations: Sequence[HeldOut], world: Vocabulary | None = None, words: Tensor | None = None
) -> Calibration:
    """validations: the model's own, then folds of models like it. Each counts alike.

    world: if given, unseen pairs are weighted by their plausibility in it.
    words: as `feasibility` takes them.
    """
    if not any(held.two_sided for held in validations):
        return Calibration(0.0, 1 / sharpness(validations))
    validations = [held for held in validations if held.two_sided]
    terms = [held.unseen[..., None].float() for held in validations]
    if world:
        own = (_terms(replace(world, seen=v.seen.numpy()), words)[v.pairs] for v in validations)
        terms = [torch.cat(both, dim=2) for both in zip(terms, own, strict=True)]
    scale, weights = _likeliest(validations, terms)
    logits = [
        replace(held, scores=scale * held.scores + term @ weights)
        for held, term in zip(validations, terms, strict=True)
    ]
    shift = _best_shift(logits)
    logits = [replace(held, scores=held.scores + shift * held.unseen) for held in logits]
    temperature = _truest_temperature(logits)
    share = _implied_share([replace(held, scores=held.scores / temperature) for held in logits])
    bias, *plausibility = (weights / scale).tolist()
    named = dict(zip(_WEIGHTS, plausibility, strict=False))
    return Calibration(bias + shift / scale, temperature / scale, share, **named)


def _balance(held: HeldOut) -> Tensor:
    """A weight for each image, by which seen and unseen pairs count half each."""
    unseen = held.unseen[:, 0]
    return 0.5 / torch.where(unseen, unseen.sum(), (~unseen).sum())


def _likeliest(validations: Sequence[HeldOut], terms: Sequence[Tensor]) -> tuple[float, Tensor]:
    """The scale of the scores and the weights of `terms`, the first of which is the bias."""
    weights, balances = torch.zeros(terms[0].shape[2]), list(map(_balance, validations))
    # The start is the scale at which rivals lie about 3 apart, whatever a method's unit is.
    gaps = validations[0].scores[:, 0] - validations[0].scores[:, 1:].amax(dim=1)
    start = math.log(3 / max(gaps.abs().median().item(), 1e-6))
    log_scale = torch.tensor(start)
    unseen_pairs = len(torch.cat([v.pairs[v.unseen[:, 0], 0] for v in validations]).unique())
    optimizer = torch.optim.LBFGS(
        [log_scale.requires_grad_(), weights.requires_grad_()], 1, 40, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        # Priors: each plausibility weight is as if one pair spoke against it; the rest stay finite.
        total = weights[1:].square().sum() / (2 * max(unseen_pairs, 1))
        total = total + 1e-3 * (log_scale - start).square() + 1e-5 * weights[0].square()
        for held, term, balance in zip(validations, terms, balances, strict=True):
            logs = (log_scale.exp() * held.scores + term @ weights).log_softmax(dim=1)
            total = total - balance @ logs[:, 0] / len(validations)
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return log_scale.exp().item(), weights.detach()


def _best_shift(logits: Sequence[HeldOut]) -> float:
    """Of the bias, to the highest mean HM. Smoothed, as the exact curve's peak is partly luck."""
    means = -1e-6 * np.abs(_BIASES)
    for margins in (held.margins() for held in logits):
        lead = margins.true - margins.rival + np.where(margins.seen, -1, 1) * _BIASES[:, None]
        right = expit(lead / _SMOOTHING)
        curve = Curve(right[:, margins.seen].mean(axis=1), right[:, ~margins.seen].mean(axis=1))
        means += curve.harmonic_means() / len(logits)
    return float(_BIASES[means.argmax()])


def _truest_temperature(logits: Sequence[HeldOut]) -> float:
    """That with the least Brier score of the best pair's probability, which is what users act on.

    The first validation counts as much as the folds together, whose models saw fewer images.
    """
    errors = 1e-5 * np.log(_TEMPERATURES) ** 2
    for place, held in enumerate(logits):
        weights = _balance(held) / (len(logits) - 1 if place else 1)
        gaps = held.scores - held.scores.amax(dim=1, keepdim=True)
        right = (held.scores[:, 0] > held.scores[:, 1:].amax(dim=1)).float()
        errors += [
            (weights @ (1 / (gaps / each).exp().sum(dim=1) - right).square()).item()
            for each in _TEMPERATURES
        ]
    return float(_TEMPERATURES[errors.argmin()])


def _implied_share(logits: Sequence[HeldOut]) -> float:
    """The share of unseen images at which as much probability strays to each side as leaves it."""
    to_unseen = to_seen = 1e-6
    for held in logits:
        unseen = (held.scores.softmax(dim=1) * held.unseen).sum(dim=1)
        to_unseen += unseen[~held.unseen[:, 0]].mean().item()
        to_seen += 1 - unseen[held.unseen[:, 0]].mean().item()
    return min(max(to_unseen / (to_unseen + to_seen), 0.05), 0.95)
