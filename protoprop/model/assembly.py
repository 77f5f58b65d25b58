"""Turn the weights of finished trainings into a model that is ready to predict.

`plan_ensemble` chooses which trainings to average and calibrates their mean, from stored validation
scores alone. `build_predictor` then builds that model. `assemble` does both.
"""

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
    column_label_vectors,
    with_expected_shares,
)
from protoprop.evaluation.ensemble_selection import select_ensemble
from protoprop.evaluation.held_out import (
    HeldOutScores,
    ScoresByWorld,
    held_out_scores,
    weighted_sum_of_scores,
)
from protoprop.evaluation.loop import vocabulary_in_world
from protoprop.model import ood
from protoprop.model.card import Card, Member, Recipe
from protoprop.model.ensemble import Ensemble
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import (
    Backbones,
    combine_members,
    deserialise,
    fetch_frozen_backbone,
    left_out_digest,
    to_bytes,
)
from protoprop.settings import World
from protoprop.support.devices import default_device
from protoprop.support.hashing import sha256_hex

_WORLDS: tuple[World, ...] = get_args(World)
# Unless a number of members is asked for, there are no more than `_DEFAULT_MAX_MEMBERS`, and
# further seeds of a configuration join only while the members' own weights fit in `_MAX_BYTES`.
_DEFAULT_MAX_MEMBERS = 12
_MAX_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """This is the outcome of one training, which may become a member of an ensemble.

    Instances are compared and hashed by identity.

    Args:
        member: How it was trained, and to which epoch.
        weights: Its weights, as `Trainer.weights` returned them. A frozen backbone may be left out.
        scores: Its scores on the validation images, or None if they have not been computed.
    """

    member: Member
    weights: bytes
    scores: ScoresByWorld | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    """A candidate is one configuration that ensemble selection may choose.

    Args:
        models: Its trainings on all the training images, one for each seed, best first.
        folds: Its held-out scores from cross-validation on pair folds, by the fold's number.
    """

    models: Sequence[TrainedModel]
    folds: Mapping[int, ScoresByWorld] = field(default_factory=dict)

    def validation(self, world: World) -> list[HeldOutScores]:
        """Average the validation scores of its models, which must have them.

        Args:
            world: The world that the scores are of.

        Returns:
            The mean scores for each attribute column.
        """
        equal_weights = dict.fromkeys(self.models, 1 / len(self.models))
        return _mean_scores(equal_weights, world)


class EnsemblePlan(NamedTuple):
    """This is an ensemble that is chosen and calibrated, but not yet built.

    Args:
        card: Its description.
        models: Its members' trainings, in the order of the card's members.
        shares: Each member's share of the vote, as fractions that sum to 1.
    """

    card: Card
    models: list[TrainedModel]
    shares: list[float]


def fetch_frozen_backbones(
    models: Sequence[TrainedModel], model_file: Path | None = None
) -> Backbones:
    """Fetch the frozen, pretrained backbones that these trainings' weights leave out.

    The other functions of this module do that themselves unless they are given `backbones`, with
    which they need no file and no download.

    Args:
        models: The trainings.
        model_file: A stored model's weights, from which a backbone is taken if they hold it.

    Returns:
        Each distinct backbone's tensors, by its digest.

    Raises:
        InputError: A backbone is not available, or has changed since the training.
    """
    backbones: dict[str, State] = {}
    for model in models:
        recipe = model.member.recipe
        digest = left_out_digest(model.weights) if recipe.settings.frozen_backbone else None
        if digest and digest not in backbones:
            backbones[digest] = fetch_frozen_backbone(
                recipe.settings, recipe.image_size, digest, model_file
            )
    return backbones


def benchmark_model(
    model: TrainedModel, dataset: Dataset, backbones: Backbones | None = None
) -> Predictor:
    """Build one training as papers measure it, with the bias that is best on validation.

    In the open world, pairs are also weighted by their plausibility if that raises the validation
    AUC. The model has no fitted temperature and no out-of-distribution detector, so use
    `single_model` for one whose probabilities matter.

    Args:
        model: The training.
        dataset: The data that it was trained on.
        backbones: The result of `fetch_frozen_backbones`. None fetches them.

    Returns:
        The model.
    """
    column_names = [column.name for column in dataset.vocabulary.columns]
    # The card holds this very dict, so each change below takes effect in the predictor at once.
    calibration = {world: dict.fromkeys(column_names, Calibration(0)) for world in _WORLDS}
    card = Card((model.member,), dataset.vocabulary, _view(model, dataset), calibration)
    predictor = Predictor(card, to_bytes(_ensemble_state([model], backbones)))
    topk = card.recipe.settings.topk
    plain_metrics = {
        world: predictor.evaluate(dataset.val, world, topk).by_column for world in _WORLDS
    }
    for world, by_column in plain_metrics.items():
        for name, metrics in by_column.items():
            calibration[world][name] = Calibration(metrics.bias)

    if card.recipe.settings.feasibility != "none" and not card.depends_on_pair_list:
        chosen = calibration["open"]
        validation = predictor.held_out(dataset.val)["open"]
        with_plausibility = _calibrate_columns(validation, None, dataset.vocabulary, "open", model)
        calibration["open"] = with_plausibility
        for name, metrics in predictor.evaluate(dataset.val, "open", topk).by_column.items():
            if metrics.auc_exact > plain_metrics["open"][name].auc_exact:
                chosen[name] = replace(with_plausibility[name], bias=metrics.bias, temperature=1.0)
        calibration["open"] = chosen
    return predictor


def single_model(
    recipe: Recipe,
    dataset: Dataset,
    weights: bytes,
    result: dict[str, Any],
    backbones: Backbones | None = None,
) -> Predictor:
    """Build a model from one training that ran to its last epoch, and calibrate it on validation.

    Args:
        recipe: How it was trained.
        dataset: The data that it was trained on.
        weights: Its weights, as `Trainer.weights` returned them.
        result: What the card is to record about the training.
        backbones: The result of `fetch_frozen_backbones`. None fetches them.

    Returns:
        The model, which has one member and is not yet saved.
    """
    model = TrainedModel(Member(recipe, recipe.settings.epochs), weights)
    return assemble([Candidate([model])], dataset, result, backbones=backbones)


def assemble(
    candidates: Sequence[Candidate],
    dataset: Dataset,
    result: dict[str, Any],
    max_members: int | None = None,
    backbones: Backbones | None = None,
) -> Predictor:
    """Choose an ensemble from some trainings, calibrate it on validation, and build it.

    Args:
        candidates: The configurations, the winner first. Missing validation scores are computed.
        dataset: The data that they were trained on.
        result: What the card is to record about the training.
        max_members: The largest number of members, as in `plan_ensemble`.
        backbones: The result of `fetch_frozen_backbones`. None fetches them.

    Returns:
        The model, which is not yet saved.
    """
    all_models = [model for candidate in candidates for model in candidate.models]
    backbones = backbones or fetch_frozen_backbones(all_models)
    scored_candidates = []
    for candidate in candidates:
        models = [with_scores(model, dataset, backbones) for model in candidate.models]
        scored_candidates.append(replace(candidate, models=models))
    plan = plan_ensemble(scored_candidates, dataset, result, max_members)
    assert plan is not None
    return build_predictor(plan.card, plan.models, dataset, backbones)


def with_scores(
    model: TrainedModel, dataset: Dataset, backbones: Backbones | None = None
) -> TrainedModel:
    """Return a training with its validation scores, which are computed if it lacks them.

    Args:
        model: The training.
        dataset: The data that it was trained on.
        backbones: The result of `fetch_frozen_backbones`. None fetches them if they are needed.

    Returns:
        `model` itself if it has scores, or else a copy that has them.
    """
    if model.scores:
        return model
    state = _ensemble_state([model], backbones)
    ensemble = deserialise(state, [model.member], dataset.vocabulary).to(default_device())
    with torch.no_grad():
        batches = ensemble.features_of(dataset.val, _view(model, dataset))
        embeddings = torch.cat([ensemble.embed(features)[0] for features in batches])
    scores = held_out_scores(ensemble.models[0], embeddings, dataset.vocabulary, dataset.val)
    return replace(model, scores=scores)


def selection_world(winner: TrainedModel) -> World:
    """Return the world in which an ensemble's members are chosen.

    Args:
        winner: A training of the leading configuration.

    Returns:
        "open", where the test's list of pairs has no influence, unless the winner was trained with
        that list.
    """
    return "closed" if winner.member.recipe.settings.known_pairs == "listed" else "open"


def plan_ensemble(
    candidates: Sequence[Candidate],
    dataset: Dataset,
    result: dict[str, Any],
    max_members: int | None = None,
    fits: Callable[[Sequence[TrainedModel]], bool] = lambda _: True,
) -> EnsemblePlan | None:
    """Choose the members by ensemble selection on validation, and calibrate their mean.

    Each chosen configuration brings its best seed, and then further seeds as far as the limits
    allow. No model is run.

    Args:
        candidates: The configurations, the winner first. Their models have validation scores.
        dataset: The data that they were trained on.
        result: What the card is to record about the training.
        max_members: The largest number of members. With 1, the model is the first candidate that
            fits. None allows 12, and further seeds only while the weights stay within 256 MB.
        fits: A function that says whether some models are small and quick enough together.

    Returns:
        The ensemble to build, or None if not even one training fits.
    """
    pool = [candidate for candidate in candidates if fits(candidate.models[:1])]
    if not pool:
        return None
    winner = candidates[0]
    leader = pool[0].models[0]  # This is not the winner's if the winner exceeds the limits.
    if max_members == 1:
        pool = pool[:1]
    else:
        pool = [candidate for candidate in pool if _can_join(candidate.models[0], leader)]
    member_limit = max_members or _DEFAULT_MAX_MEMBERS

    def selection_fits(indices: list[int]) -> bool:
        return len(indices) <= member_limit and fits([pool[index].models[0] for index in indices])

    validation_scores = [candidate.validation(selection_world(leader)) for candidate in pool]
    choices = select_ensemble(validation_scores, selection_fits)
    # The winner comes first, and the others follow by their shares.
    order = sorted(choices, key=lambda index: (pool[index] is not winner, -choices[index].share))
    models = [pool[index].models[0] for index in order]

    # The chosen configurations take turns to add a further seed.
    further_seeds = [pool[index].models[1:] for index in order]
    for seed_model in filter(None, chain.from_iterable(zip_longest(*further_seeds))):
        total_bytes = sum(len(model.weights) for model in (*models, seed_model))
        is_small_enough = bool(max_members) or total_bytes <= _MAX_BYTES
        if len(models) < member_limit and is_small_enough and fits([*models, seed_model]):
            models.append(seed_model)

    shares: dict[TrainedModel, float] = {}
    weights: dict[TrainedModel, float] = {}
    for index in order:
        seed_models = [model for model in pool[index].models if model in models]
        # The ensemble's scores keep the first member's scale.
        relative_scale = choices[index].scale / choices[order[0]].scale
        for model in seed_models:
            shares[model] = choices[index].share / len(seed_models)
            weights[model] = shares[model] * relative_scale

    calibration = {
        world: _calibrate_columns(
            _mean_scores(weights, world), winner, dataset.vocabulary, world, models[0]
        )
        for world in _WORLDS
    }
    settings = leader.member.recipe.settings
    keeps_search_world = dataset.benchmark or settings.known_pairs == "listed"
    card = Card(
        members=tuple(replace(model.member, weight=weights[model]) for model in models),
        vocabulary=dataset.vocabulary,
        view=_view(leader, dataset),
        calibration=with_expected_shares(calibration, dataset),
        world=settings.world if keeps_search_world else "open",
        result=result | {"folds": sorted(winner.folds)},
    )
    return EnsemblePlan(card, models, [shares[model] for model in models])


def _can_join(model: TrainedModel, leader: TrainedModel) -> bool:
    """Return whether it takes the leader's images, and needs no further code or list of pairs."""
    recipe = model.member.recipe
    leading = leader.member.recipe
    decode_size = recipe.data.decode_size or recipe.image_size
    return (
        decode_size == (leading.data.decode_size or leading.image_size)
        and recipe.settings.plugin in (None, leading.settings.plugin)
        and (recipe.settings.known_pairs != "listed" or leading.settings.known_pairs == "listed")
    )


def _mean_scores(weights: Mapping[TrainedModel, float], world: World) -> list[HeldOutScores]:
    """Return the weighted sum of the models' validation scores, for each attribute column."""
    by_model = [model.scores[world] for model in weights if model.scores]
    return [
        weighted_sum_of_scores(list(zip(weights.values(), column_scores, strict=True)))
        for column_scores in zip(*by_model, strict=True)
    ]


def _calibrate_columns(
    validation: Sequence[HeldOutScores],
    winner: Candidate | None,
    vocabulary: Vocabulary,
    world: World,
    first_member: TrainedModel,
) -> dict[str, Calibration]:
    """Return each attribute column's calibration, with the help of any pair folds of the winner."""
    uses_plausibility = (
        world == "open" and first_member.member.recipe.settings.feasibility != "none"
    )
    label_vectors = None
    if uses_plausibility:
        label_vectors = safetensors.torch.load(first_member.weights).get("words")
    folds = [winner.folds[fold][world] for fold in sorted(winner.folds)] if winner else []
    reference = winner.validation(world) if winner and folds else validation
    return {
        column.name: calibrate(
            validation[index],
            [fold[index] for fold in folds],
            reference[index],
            column.vocabulary if uses_plausibility else None,
            column_label_vectors(label_vectors, column),
        )
        for index, column in enumerate(vocabulary_in_world(vocabulary, world).columns)
    }


def build_predictor(
    card: Card, models: Sequence[TrainedModel], dataset: Dataset, backbones: Backbones | None = None
) -> Predictor:
    """Build the ensemble that a card describes, and fit its out-of-distribution detector.

    Args:
        card: The ensemble's description, whose calibration is kept.
        models: The trainings of the card's members, in their order.
        dataset: The data that they were trained on.
        backbones: The result of `fetch_frozen_backbones`. None fetches them.

    Returns:
        The model, which is not yet saved. Its card also records the weights' checksum and, if the
        data has validation images, the validation metrics.
    """
    state = _ensemble_state(models, backbones)
    ensemble = deserialise(state, card.members, dataset.vocabulary).to(default_device())
    first_member = Ensemble(ensemble.models[:1], [1.0])
    training_sample, held_out_sample = _ood_samples(dataset)
    detector = ood.OodDetector.fit(
        _pooled_features(first_member, training_sample, card.view),
        _pooled_features(first_member, held_out_sample, card.view),
    )
    weights = to_bytes(state | detector.state())
    result = card.result | {"weights": sha256_hex(weights)}
    predictor = Predictor(replace(card, result=result), weights, built=(ensemble, detector))
    if len(dataset.val):
        topk = card.recipe.settings.topk
        # The predictor's card holds this very dict.
        result["val"] = predictor.evaluate(dataset.val, card.world, topk).as_dict()
    return predictor


def _view(model: TrainedModel, dataset: Dataset) -> View:
    recipe = model.member.recipe
    return evaluation_view(recipe.data.with_image_size_of(recipe.settings), dataset)


def _ensemble_state(models: Sequence[TrainedModel], backbones: Backbones | None) -> State:
    members = [(model.member.recipe.settings, model.weights) for model in models]
    return combine_members(members, backbones or fetch_frozen_backbones(models))


def _ood_samples(dataset: Dataset) -> tuple[Split, Split]:
    """Draw the training images and the held-out images that the detector is fitted on.

    With no validation images, as in a refit, other training images stand in for the held-out ones.

    Returns:
        The training sample and the held-out sample, which share no image.
    """
    train, val = dataset.train, dataset.val
    rng = np.random.default_rng(0)
    ranks = rng.permutation(len(train))
    if len(val):
        training_sample = train.select("train", ranks < ood.SAMPLE_SIZE)
        held_out_sample = val.select("val", rng.permutation(len(val)) < ood.SAMPLE_SIZE)
        if len(train) <= 2 * ood.SAMPLE_SIZE:
            return training_sample, held_out_sample
    else:
        count = min(ood.SAMPLE_SIZE, (len(train) + 1) // 2)
        training_sample = train.select("train", ranks < count)
        held_out_sample = train.select("train", (count <= ranks) & (ranks < 2 * count))
    # Decoding a few images again is quicker than caching all that they were chosen from.
    return replace(training_sample, selected_from=None), replace(
        held_out_sample, selected_from=None
    )


def _pooled_features(ensemble: Ensemble, split: Split, view: View) -> Tensor:
    return torch.cat([features[0].pooled.cpu() for features in ensemble.features_of(split, view)])
