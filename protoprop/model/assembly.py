"""From what trainings have left to a model: which to average, and how to calibrate them."""

import hashlib
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, get_args

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from protoprop.backbones.weights import State
from protoprop.data import Dataset, Split, View, Vocabulary
from protoprop.data.images.views import evaluation_view
from protoprop.evaluation.calibration import Calibration, calibrate, sharpness, with_expected_shares
from protoprop.evaluation.held_out import HeldOut, Scores, averaged, hold_out
from protoprop.evaluation.loop import in_world
from protoprop.evaluation.plausibility import words_of
from protoprop.model import familiarity
from protoprop.model.card import Card, Member, Recipe
from protoprop.model.ensemble import Ensemble, backbone_owners
from protoprop.model.file import (
    Backbones,
    combined,
    deserialise,
    left_out_digest,
    published_backbone,
    to_bytes,
)
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.devices import default_device

_WORLDS: tuple[World, ...] = get_args(World)
# Unless a number of members is asked for: so many, and so large together where none is shared.
_MOST_MEMBERS, _MOST_BYTES = 12, 256 << 20
_TRIED = 3


@dataclass(frozen=True, eq=False)
class Trained:
    """weights: as `Trainer.weights` gave them."""

    member: Member
    weights: bytes


@dataclass(frozen=True, eq=False)
class Candidate:
    """A configuration: its models on all training images, and its held-out scores by fold."""

    models: Sequence[Trained]
    folds: Mapping[int, Scores] = field(default_factory=dict)


_Scores = Mapping[Trained, Scores]


def published_backbones(models: Sequence[Trained], model_file: Path | None = None) -> Backbones:
    """Fetch the frozen backbones that these models' weights leave out.

    The functions below do that themselves unless they are given `backbones`, with which they
    need no file and no download.

    Args:
        models: Trainings' weights.
        model_file: A stored model's weights, from which a backbone is taken if they hold it.

    Returns:
        Each backbone's tensors, once.
    """
    backbones: dict[str, State] = {}
    for model in models:
        recipe = model.member.recipe
        digest = left_out_digest(model.weights) if recipe.settings.frozen_backbone else None
        if digest and digest not in backbones:
            backbones[digest] = published_backbone(
                recipe.settings, recipe.image_size, digest, model_file
            )
    return backbones


def eligible_models(candidates: Sequence[Candidate]) -> list[Trained]:
    """Return the models that `assemble` chooses among, in the order in which it tries them."""
    return _fitting(_in_turn(candidates))


def for_protocol(model: Trained, dataset: Dataset, backbones: Backbones | None = None) -> Predictor:
    """One model as the field measures it: with the bias that is best on validation and, in the
    open world, with pairs' plausibility if that helps there."""
    names = [group.name for group in dataset.vocabulary.groups]
    fitted = {world: dict.fromkeys(names, Calibration(0)) for world in _WORLDS}
    card = Card((model.member,), dataset.vocabulary, _view(model, dataset), fitted)
    predictor, topk = (
        Predictor(card, to_bytes(_state([model], backbones))),
        card.recipe.settings.topk,
    )
    unweighted = {world: predictor.evaluate(dataset.val, world, topk).groups for world in _WORLDS}
    for world, groups in unweighted.items():
        fitted[world] |= {name: Calibration(own.bias) for name, own in groups.items()}
    if card.recipe.settings.feasibility != "none" and not card.rests_on_list:
        plain, held = fitted["open"], [[own] for own in predictor.held_out(dataset.val)["open"]]
        fitted["open"] = weighted = _calibrated(held, dataset.vocabulary, "open", model)
        for name, own in predictor.evaluate(dataset.val, "open", topk).groups.items():
            if own.auc_exact > unweighted["open"][name].auc_exact:
                plain[name] = replace(weighted[name], bias=own.bias, temperature=1.0)
        fitted["open"] = plain
    return predictor


def alone(
    recipe: Recipe,
    dataset: Dataset,
    weights: bytes,
    result: dict[str, Any],
    backbones: Backbones | None = None,
) -> Predictor:
    """One whole training as a model, calibrated on validation."""
    model = Trained(Member(recipe, recipe.settings.epochs), weights)
    return assemble([Candidate([model])], dataset, result, backbones=backbones)


def assemble(
    candidates: Sequence[Candidate],
    dataset: Dataset,
    result: dict[str, Any],
    most: int | None = None,
    backbones: Backbones | None = None,
) -> Predictor:
    """The first candidate's models, and those of others that add to them on held-out pairs.

    most: members; as many as are cheap by default.
    """
    fitting = eligible_models(candidates)
    backbones = backbones or published_backbones(fitting)
    # More are tried than may stay, so that one that is turned down leaves its place to another.
    on_val = _on_validation(
        fitting[:1] if most == 1 else _affordable(fitting, most, _TRIED), dataset, backbones
    )
    lead = fitting[0].member.recipe.settings
    listed = lead.known_pairs == "listed"
    # In the closed world, the pairs that the test lists would have a say.
    pool = _Pool(_with_models(candidates, on_val), on_val, "closed" if listed else "open")
    models = _affordable(_in_turn(pool.choose()), most)
    chosen = _with_models(pool.candidates, models)

    scale = {m: pool.scales[c.models[0]] / len(models) for c in chosen for m in c.models}
    members = tuple(replace(model.member, weight=scale[model]) for model in models)
    calibration = {
        world: _calibrated(pool.validations(chosen, world), dataset.vocabulary, world, models[0])
        for world in _WORLDS
    }
    calibration = with_expected_shares(calibration, dataset)
    world: World = lead.world if dataset.benchmark or listed else "open"
    view, result = _view(models[0], dataset), result | {"folds": sorted(chosen[0].folds)}
    card = Card(members, dataset.vocabulary, view, calibration, world, result)
    return finish(card, models, dataset, backbones)


def _calibrated(
    validations: Sequence[Sequence[HeldOut]], vocabulary: Vocabulary, world: World, first: Trained
) -> dict[str, Calibration]:
    weighs = world == "open" and first.member.recipe.settings.feasibility != "none"
    words = safetensors.torch.load(first.weights).get("words") if weighs else None
    return {
        group.name: calibrate(own, group.vocabulary if weighs else None, words_of(words, group))
        for group, own in zip(in_world(vocabulary, world).groups, validations, strict=True)
    }


def finish(
    card: Card, models: Sequence[Trained], dataset: Dataset, backbones: Backbones | None = None
) -> Predictor:
    """Gives the card's members their weights, and notes what their training images are like."""
    state = _state(models, backbones)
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
    """Candidates' held-out scores. scales: for each model, what brings it to the first's scale."""

    def __init__(self, candidates: Sequence[Candidate], on_val: _Scores, world: World) -> None:
        self.candidates, self._on_val, self._world = candidates, on_val, world
        self.scales = dict.fromkeys(on_val, 1.0)
        for other in candidates[1:]:
            own, first = (
                sharpness([*chain(*self.validations([each], world, other.folds))])
                for each in (other, candidates[0])
            )
            self.scales |= dict.fromkeys(other.models, own / first)

    def validations(
        self, members: Sequence[Candidate], world: World, among: Collection[int] | None = None
    ) -> list[list[HeldOut]]:
        """By group: their mean scores on validation, then on the winner's folds `among` these.

        On a fold, a candidate's one training stands for all of its models.
        """
        models = [(model, candidate) for candidate in members for model in candidate.models]
        places = [{model: self._on_val[model] for model, _ in models}]
        places += [
            {model: candidate.folds[fold] for model, candidate in models if fold in candidate.folds}
            for fold in sorted(self.candidates[0].folds)
            if among is None or fold in among
        ]
        return [
            [
                averaged([(self.scales[m] / len(own), held[world][g]) for m, held in own.items()])
                for own in places
            ]
            for g in range(len(self._on_val[models[0][0]][world]))
        ]

    def choose(self) -> list[Candidate]:
        """Each in turn joins if it raises the mean AUC on the validations that it has."""
        chosen = [self.candidates[0]]
        for other in self.candidates[1:]:
            before, after = (
                statistics.fmean(
                    held.margins().exact_curve().area()
                    for held in chain(*self.validations(each, self._world, other.folds))
                    if held.two_sided
                )
                for each in (chosen, [*chosen, other])
            )
            chosen += [other] * (after > before)
        return chosen


def _in_turn(candidates: Sequence[Candidate]) -> list[Trained]:
    """Each one's first model, then each one's second: settings add more than seeds do."""
    return list(filter(None, chain.from_iterable(zip_longest(*(c.models for c in candidates)))))


def _with_models(candidates: Sequence[Candidate], kept: Collection[Trained]) -> list[Candidate]:
    fewer = (replace(c, models=[model for model in c.models if model in kept]) for c in candidates)
    return [candidate for candidate in fewer if candidate.models]


def _fitting(models: Sequence[Trained]) -> list[Trained]:
    """Those that take the first one's images, and need no further code or list of pairs."""
    lead = models[0].member.recipe.settings
    return [
        model
        for model in models
        if model.member.recipe.image_size == models[0].member.recipe.image_size
        and (own := model.member.recipe.settings).plugin in (None, lead.plugin)
        and (own.known_pairs != "listed" or lead.known_pairs == "listed")
    ]


def _affordable(models: Sequence[Trained], most: int | None, room: int = 1) -> list[Trained]:
    """most: as in `assemble`. room: by how many times the limits are raised."""
    if most:
        return list(models[: room * most])
    kept, size = [models[0]], len(models[0].weights)
    for model in models[1:]:
        shares = backbone_owners([m.member.recipe.settings for m in (*kept, model)])[-1] < len(kept)
        if shares or size + len(model.weights) <= room * _MOST_BYTES:
            kept.append(model)
            size += len(model.weights) * (not shares)
    return kept[: room * _MOST_MEMBERS]


def _on_validation(
    models: Sequence[Trained], dataset: Dataset, backbones: Backbones | None
) -> _Scores:
    ensemble = _ensemble(models, _state(models, backbones), dataset)
    with torch.no_grad():
        batches = map(ensemble.embed, ensemble.features_of(dataset.val, _view(models[0], dataset)))
        embeddings = [torch.cat(own) for own in zip(*batches, strict=True)]
    return {
        trained: hold_out(model, own, dataset.vocabulary, dataset.val)
        for trained, model, own in zip(models, ensemble.models, embeddings, strict=True)
    }


def _view(model: Trained, dataset: Dataset) -> View:
    recipe = model.member.recipe
    return evaluation_view(recipe.data.sized_for(recipe.settings), dataset)


def _state(models: Sequence[Trained], backbones: Backbones | None) -> State:
    parts = [(model.member.recipe.settings, model.weights) for model in models]
    return combined(parts, backbones or published_backbones(models))


def _ensemble(models: Sequence[Trained], state: State, dataset: Dataset) -> Ensemble:
    members = [model.member for model in models]
    return deserialise(state, members, dataset.vocabulary).to(default_device())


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
