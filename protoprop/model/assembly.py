"""From what trainings have left to a model: which to average, and how to calibrate them."""

import hashlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from protoprop.backbones.weights import State
from protoprop.data import Dataset, Split, View
from protoprop.data.images.views import evaluation_view
from protoprop.evaluation.calibration import Calibration, calibrate, sharpness
from protoprop.evaluation.held_out import HeldOut, averaged, hold_out
from protoprop.model import familiarity
from protoprop.model.card import Card, Member, Recipe
from protoprop.model.ensemble import Ensemble, backbone_owners
from protoprop.model.file import combined, deserialise, to_bytes
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.devices import default_device

_WORLDS: tuple[World, ...] = get_args(World)
# Unless a number of members is asked for: so many, and so large together where none is shared.
_MOST_MEMBERS, _MOST_BYTES = 12, 256 << 20


@dataclass(frozen=True, eq=False)
class Trained:
    """weights: as `Trainer.weights` gave them."""

    member: Member
    weights: bytes


@dataclass(frozen=True, eq=False)
class Candidate:
    """A configuration: its models on all training images, and its held-out scores by fold."""

    models: Sequence[Trained]
    folds: Mapping[int, Mapping[World, HeldOut]] = field(default_factory=dict)


def for_protocol(model: Trained, dataset: Dataset, kin: Path | None = None) -> Predictor:
    """One model as the field measures it: with the bias that is best on validation, and no more."""
    recipe, blank = model.member.recipe, dict.fromkeys(_WORLDS, Calibration(0))
    card = Card((model.member,), dataset.vocabulary, _view(model, dataset), blank)
    predictor = Predictor(card, to_bytes(_state([model], kin)))
    topk = recipe.settings.topk
    biases = {w: Calibration(predictor.evaluate(dataset.val, w, topk).bias) for w in _WORLDS}
    predictor.card = replace(card, calibration=biases)
    return predictor


def alone(
    recipe: Recipe,
    dataset: Dataset,
    weights: bytes,
    result: dict[str, Any],
    kin: Path | None = None,
) -> Predictor:
    """One whole training as a model, calibrated on validation."""
    model = Trained(Member(recipe, recipe.settings.epochs), weights)
    return assemble([Candidate([model])], dataset, result, kin=kin)


def assemble(
    candidates: Sequence[Candidate],
    dataset: Dataset,
    result: dict[str, Any],
    most: int | None = None,
    kin: Path | None = None,
) -> Predictor:
    """The first candidate's models, and those of others that add to them on held-out pairs.

    most: members; as many as are cheap by default. kin: a model file that may hold the backbone.
    """
    eligible = _eligible(candidates, most)
    view, first = _view(eligible[0], dataset), eligible[0].member.recipe.settings
    ensemble = _ensemble(eligible, _state(eligible, kin), dataset)
    batches = map(ensemble.embed, ensemble.features_of(dataset.val, view))
    with torch.no_grad():
        embeddings = [torch.cat(own) for own in zip(*batches, strict=True)]
    on_val = {
        trained: hold_out(model, own, dataset.vocabulary, dataset.val)
        for trained, model, own in zip(eligible, ensemble.models, embeddings, strict=True)
    }
    listed = any(each.member.recipe.settings.known_pairs == "listed" for each in eligible)
    world: World = first.world if dataset.benchmark or listed else "open"
    kept = [replace(c, models=[m for m in c.models if m in on_val]) for c in candidates]
    pool = _Pool([candidate for candidate in kept if candidate.models], on_val, world)

    chosen = pool.choose()
    models = _in_turn(chosen)[:most]
    chosen = [replace(c, models=[m for m in c.models if m in models]) for c in chosen]
    pool = _Pool([candidate for candidate in chosen if candidate.models], on_val, world)
    calibration = {
        w: calibrate(
            pool.validations(pool.candidates, w),
            dataset.vocabulary.opened() if w == "open" else None,
        )
        for w in _WORLDS
    }
    scale = {model: pool.scales[c] for c in pool.candidates for model in c.models}
    members = tuple(replace(m.member, weight=scale[m] / len(models)) for m in models)
    folds = sorted(pool.candidates[0].folds)
    card = Card(members, dataset.vocabulary, view, calibration, world, result | {"folds": folds})
    return finish(card, models, dataset, kin)


def finish(
    card: Card, models: Sequence[Trained], dataset: Dataset, kin: Path | None = None
) -> Predictor:
    """Gives the card's members their weights, and notes what their training images are like."""
    state = _state(models, kin)
    first = _ensemble(models[:1], state, dataset)
    trained, held_out = _samples(dataset)
    state |= familiarity.Familiarity.fitted(
        _pooled(first, trained, card.view), _pooled(first, held_out, card.view)
    ).state()
    weights = to_bytes(state)
    result = card.result | {"weights": hashlib.sha256(weights).hexdigest()}
    predictor = Predictor(replace(card, result=result), weights)
    if len(dataset.val):
        topk = card.recipe.settings.topk
        result["val"] = predictor.evaluate(dataset.val, card.world, topk).as_dict()
    return predictor


class _Pool:
    """Candidates' held-out scores, each brought to the first one's scale."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        on_val: Mapping[Trained, Mapping[World, HeldOut]],
        world: World,
    ) -> None:
        self.candidates, self._on_val, self._world = list(candidates), on_val, world
        self.scales = dict.fromkeys(candidates, 1.0)
        lead = candidates[0]
        for other in candidates[1:]:
            own, first = (
                sharpness(self.validations([c], world, among=other)) for c in (other, lead)
            )
            self.scales[other] = own / first

    def validations(
        self, candidates: Sequence[Candidate], world: World, among: Candidate | None = None
    ) -> list[HeldOut]:
        """The ensemble's scores on validation, then on each fold of those members that have it.

        among: only the folds that this one has.
        """
        groups = [[(c, 1, self._on_val[model]) for c in candidates for model in c.models]]
        for fold in sorted(self.candidates[0].folds.keys() & (among or candidates[0]).folds.keys()):
            groups.append(
                [(c, len(c.models), c.folds[fold]) for c in candidates if fold in c.folds]
            )
        return [
            averaged([(self.scales[c] * count / total, held[world]) for c, count, held in group])
            for group in groups
            for total in [sum(count for _, count, _ in group)]
        ]

    def choose(self) -> list[Candidate]:
        """Each in turn joins if it raises the mean AUC on the validations that it has."""
        chosen = self.candidates[:1]
        for other in self.candidates[1:]:
            before, after = (
                statistics.fmean(
                    held.margins().exact_curve().area()
                    for held in self.validations(each, self._world, among=other)
                )
                for each in (chosen, [*chosen, other])
            )
            chosen += [other] * (after > before)
        return chosen


def _in_turn(candidates: Sequence[Candidate]) -> list[Trained]:
    """Each one's first model, then each one's second: settings add more than seeds do."""
    return list(filter(None, chain.from_iterable(zip_longest(*(c.models for c in candidates)))))


def _eligible(candidates: Sequence[Candidate], most: int | None) -> list[Trained]:
    """Those that take the first one's images, and need no code that it does not."""
    first, *rest = _in_turn(candidates)
    lead, models, size = first.member.recipe, [first], len(first.weights)
    for model in rest if most != 1 else ():
        own = model.member.recipe.settings
        if lead.data.sized_for(own) != lead.data.sized_for(lead.settings):
            continue
        if own.plugin not in (None, lead.settings.plugin):
            continue
        owners = backbone_owners([each.member.recipe.settings for each in (*models, model)])
        grown = size + len(model.weights) * (owners[-1] == len(models))
        if most or (len(models) < _MOST_MEMBERS and (grown == size or grown <= _MOST_BYTES)):
            models.append(model)
            size = grown
    return models


def _view(model: Trained, dataset: Dataset) -> View:
    recipe = model.member.recipe
    return evaluation_view(recipe.data.sized_for(recipe.settings), dataset)


def _image_size(model: Trained) -> int:
    return model.member.recipe.data.sized_for(model.member.recipe.settings).image_size


def _state(models: Sequence[Trained], kin: Path | None) -> State:
    parts = [(model.member.recipe.settings, model.weights) for model in models]
    return combined(parts, _image_size(models[0]), kin)


def _ensemble(models: Sequence[Trained], state: State, dataset: Dataset) -> Ensemble:
    settings, size = [model.member.recipe.settings for model in models], _image_size(models[0])
    with torch.random.fork_rng(devices=[]):
        built = deserialise(state, settings, dataset.vocabulary, size)
    return Ensemble(built, [1] * len(built), size).to(default_device()).eval()


def _samples(dataset: Dataset) -> tuple[Split, Split]:
    """Of training and of held-out images. With no validation, other training images stand in."""
    train, val, rng = dataset.train, dataset.val, np.random.default_rng(0)
    turns, count = rng.permutation(len(train)), min(familiarity.SAMPLE, (len(train) + 1) // 2)
    trained = train.select("train", turns < (familiarity.SAMPLE if len(val) else count))
    if len(val):
        held_out = val.select("val", rng.permutation(len(val)) < familiarity.SAMPLE)
    else:
        held_out = train.select("train", (count <= turns) & (turns < 2 * count))
    # A few images are sooner decoded anew than all that they were chosen from.
    return replace(trained, within=None), replace(held_out, within=None)


def _pooled(ensemble: Ensemble, split: Split, view: View) -> Tensor:
    return torch.cat([features[0].pooled.cpu() for features in ensemble.features_of(split, view)])
