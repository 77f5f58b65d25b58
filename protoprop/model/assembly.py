"""From what trainings have left to a model: which to average, and how to calibrate them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from protoprop.backbones.weights import State
from protoprop.data import Dataset, Split, View, Vocabulary
from protoprop.data.images.transforms import evaluation_view
from protoprop.evaluation.calibration import (
    Calibration,
    calibrate,
    column_vectors,
    with_expected_shares,
)
from protoprop.evaluation.ensemble_selection import select_ensemble
from protoprop.evaluation.held_out import HeldOut, Scores, averaged, held_out_scores
from protoprop.evaluation.loop import in_world
from protoprop.model import ood
from protoprop.model.card import Card, Member, Recipe
from protoprop.model.ensemble import Ensemble
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import (
    Backbones,
    combined,
    deserialise,
    left_out_digest,
    published_backbone,
    to_bytes,
)
from protoprop.settings import World
from protoprop.support.devices import default_device
from protoprop.support.hashing import sha256_hex

_WORLDS: tuple[World, ...] = get_args(World)
# Unless a number of members is asked for, there are no more than this,
_MOST_MEMBERS = 12
# and further seeds of a configuration join only while the members' own weights fit in this.
_MOST_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Trained:
    """One training.

    Args:
        member: Its description.
        weights: As `Trainer.weights` gave them.
        scores: Its scores on the validation images, if they are at hand.
    """

    member: Member
    weights: bytes
    scores: Scores | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """A configuration: its models on all training images, and its held-out scores by fold."""

    models: Sequence[Trained]
    folds: Mapping[int, Scores] = field(default_factory=dict)

    def validation(self, world: World) -> list[HeldOut]:
        """Return the mean of its models' validation scores, for each attribute column."""
        return _mean_scores(dict.fromkeys(self.models, 1 / len(self.models)), world)


class Composition(NamedTuple):
    """A model that is chosen and calibrated, but not yet built.

    Args:
        card: Its description.
        models: Its members' trainings.
        shares: Each one's share of the vote.
    """

    card: Card
    models: list[Trained]
    shares: list[float]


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


def benchmark_model(
    model: Trained, dataset: Dataset, backbones: Backbones | None = None
) -> Predictor:
    """One model as the field measures it: with the bias that is best on validation and, in the
    open world, with pairs' plausibility if that helps there."""
    names = [group.name for group in dataset.vocabulary.columns]
    fitted = {world: dict.fromkeys(names, Calibration(0)) for world in _WORLDS}
    card = Card((model.member,), dataset.vocabulary, _view(model, dataset), fitted)
    predictor, topk = (
        Predictor(card, to_bytes(_state([model], backbones))),
        card.recipe.settings.topk,
    )
    unweighted = {
        world: predictor.evaluate(dataset.val, world, topk).by_column for world in _WORLDS
    }
    for world, groups in unweighted.items():
        fitted[world] |= {name: Calibration(own.bias) for name, own in groups.items()}
    if card.recipe.settings.feasibility != "none" and not card.depends_on_pair_list:
        plain, held = fitted["open"], predictor.held_out(dataset.val)["open"]
        fitted["open"] = weighted = _calibrated(held, None, dataset.vocabulary, "open", model)
        for name, own in predictor.evaluate(dataset.val, "open", topk).by_column.items():
            if own.auc_exact > unweighted["open"][name].auc_exact:
                plain[name] = replace(weighted[name], bias=own.bias, temperature=1.0)
        fitted["open"] = plain
    return predictor


def single_model(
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
    """Choose, calibrate and build a model; see `compose` for the arguments."""
    every = [model for candidate in candidates for model in candidate.models]
    backbones = backbones or published_backbones(every)
    scored = [
        replace(candidate, models=[with_scores(m, dataset, backbones) for m in candidate.models])
        for candidate in candidates
    ]
    composition = compose(scored, dataset, result, most)
    assert composition is not None
    return build_predictor(composition.card, composition.models, dataset, backbones)


def with_scores(model: Trained, dataset: Dataset, backbones: Backbones | None = None) -> Trained:
    """Return the training with its validation scores, which are computed if it lacks them."""
    if model.scores:
        return model
    ensemble = _ensemble([model], _state([model], backbones), dataset)
    with torch.no_grad():
        batches = map(ensemble.embed, ensemble.features_of(dataset.val, _view(model, dataset)))
        embeddings = torch.cat([own for (own,) in batches])
    scores = held_out_scores(ensemble.models[0], embeddings, dataset.vocabulary, dataset.val)
    return replace(model, scores=scores)


def selection_world(winner: Trained) -> World:
    """Return the world to choose members in, where the test's pairs have no say if possible."""
    return "closed" if winner.member.recipe.settings.known_pairs == "listed" else "open"


def compose(
    candidates: Sequence[Candidate],
    dataset: Dataset,
    result: dict[str, Any],
    most: int | None = None,
    fits: Callable[[Sequence[Trained]], bool] = lambda _: True,
) -> Composition | None:
    """Choose the members by ensemble selection on validation, and calibrate their mean.

    Args:
        candidates: The configurations, the winner first. Their models have validation scores.
        dataset: What they were trained on.
        result: What the card is to record.
        most: The largest number of members. With 1 it is the first candidate that fits.
        fits: Says whether these models are small and quick enough together.

    Returns:
        The model, or None if not even one training fits.
    """
    pool = [candidate for candidate in candidates if fits(candidate.models[:1])]
    if not pool:
        return None
    winner, lead = candidates[0], pool[0].models[0]
    pool = pool[:1] if most == 1 else [each for each in pool if _can_join(each.models[0], lead)]
    limit = most or _MOST_MEMBERS

    def places_fit(places: list[int]) -> bool:
        return len(places) <= limit and fits([pool[place].models[0] for place in places])

    chosen = select_ensemble([each.validation(selection_world(lead)) for each in pool], places_fit)
    order = sorted(chosen, key=lambda place: (pool[place] is not winner, -chosen[place].share))
    models = [pool[place].models[0] for place in order]
    for seed in filter(None, chain(*zip_longest(*(pool[place].models[1:] for place in order)))):
        size = sum(len(model.weights) for model in (*models, seed))
        if len(models) < limit and (most or size <= _MOST_BYTES) and fits([*models, seed]):
            models.append(seed)
    shares: dict[Trained, float] = {}
    weights: dict[Trained, float] = {}
    for place in order:
        own = [model for model in pool[place].models if model in models]
        shares |= dict.fromkeys(own, chosen[place].share / len(own))
        # The scores keep the first member's scale.
        relative = chosen[place].scale / chosen[order[0]].scale
        weights |= {model: shares[model] * relative for model in own}
    calibration = {
        world: _calibrated(
            _mean_scores(weights, world), winner, dataset.vocabulary, world, models[0]
        )
        for world in _WORLDS
    }
    settings = lead.member.recipe.settings
    card = Card(
        tuple(replace(model.member, weight=weights[model]) for model in models),
        dataset.vocabulary,
        _view(lead, dataset),
        with_expected_shares(calibration, dataset),
        settings.world if dataset.benchmark or settings.known_pairs == "listed" else "open",
        result | {"folds": sorted(winner.folds)},
    )
    return Composition(card, models, [shares[model] for model in models])


def _can_join(model: Trained, winner: Trained) -> bool:
    """Return whether it takes the winner's images, and needs no further code or list of pairs."""
    own, lead = model.member.recipe, winner.member.recipe
    return (
        (own.data.decode_size or own.image_size) == (lead.data.decode_size or lead.image_size)
        and own.settings.plugin in (None, lead.settings.plugin)
        and (own.settings.known_pairs != "listed" or lead.settings.known_pairs == "listed")
    )


def _mean_scores(weights: Mapping[Trained, float], world: World) -> list[HeldOut]:
    columns = zip(*(model.scores[world] for model in weights if model.scores), strict=True)
    return [averaged(list(zip(weights.values(), column, strict=True))) for column in columns]


def _calibrated(
    validation: Sequence[HeldOut],
    winner: Candidate | None,
    vocabulary: Vocabulary,
    world: World,
    first: Trained,
) -> dict[str, Calibration]:
    """Return each attribute column's calibration, with the help of any folds of the winner."""
    weighs = world == "open" and first.member.recipe.settings.feasibility != "none"
    words = safetensors.torch.load(first.weights).get("words") if weighs else None
    folds = [winner.folds[fold][world] for fold in sorted(winner.folds)] if winner else []
    reference = winner.validation(world) if winner and folds else validation
    return {
        group.name: calibrate(
            validation[column],
            [fold[column] for fold in folds],
            reference[column],
            group.vocabulary if weighs else None,
            column_vectors(words, group),
        )
        for column, group in enumerate(in_world(vocabulary, world).groups)
    }


def build_predictor(
    card: Card, models: Sequence[Trained], dataset: Dataset, backbones: Backbones | None = None
) -> Predictor:
    """Give the card's members their weights, and note what their training images are like."""
    state = _state(models, backbones)
    ensemble = deserialise(state, card.members, dataset.vocabulary).to(default_device())
    first = Ensemble(ensemble.models[:1], [1.0])
    trained, held_out = _samples(dataset)
    known = ood.OodDetector.fitted(
        _pooled(first, trained, card.view), _pooled(first, held_out, card.view)
    )
    weights = to_bytes(state | known.state())
    result = card.result | {"weights": sha256_hex(weights)}
    predictor = Predictor(replace(card, result=result), weights, built=(ensemble, known))
    if len(dataset.val):
        topk = card.recipe.settings.topk
        result["val"] = predictor.evaluate(dataset.val, card.world, topk).as_dict()
    return predictor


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
    turns, count = rng.permutation(len(train)), min(ood.SAMPLE, (len(train) + 1) // 2)
    trained = train.select("train", turns < (ood.SAMPLE if len(val) else count))
    if len(val):
        held_out = val.select("val", rng.permutation(len(val)) < ood.SAMPLE)
    else:
        held_out = train.select("train", (count <= turns) & (turns < 2 * count))
    if len(val) and len(train) <= 2 * ood.SAMPLE:
        return trained, held_out
    # A few images are sooner decoded anew than all that they were chosen from.
    return replace(trained, within=None), replace(held_out, within=None)


def _pooled(ensemble: Ensemble, split: Split, view: View) -> Tensor:
    return torch.cat([features[0].pooled.cpu() for features in ensemble.features_of(split, view)])
