"""The `refit` command trains the members of a run's `best/` again on every labelled image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from protoprop.data import Dataset, fingerprint
from protoprop.data.opening import open_all_for_training
from protoprop.evaluation.calibration import with_expected_shares
from protoprop.model.assembly import TrainedModel, build_predictor, fetch_frozen_backbones
from protoprop.model.card import Card, Member, read_card
from protoprop.model.serialisation import Backbones
from protoprop.model.stored import CONFIG_FILE, WEIGHTS_FILE, StoredModel, model_file
from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from protoprop.support.wording import counted
from protoprop.training.loop import DivergedError, Trainer
from search.cluster.workers import TaskContext, TaskNeeds, Workers
from search.errors import SearchError
from search.results.final_test import decided_winner
from search.space.loading import absolute_path
from search.state.records import Run
from search.workflows.checks import require_same_files

FOLDER = "refit"


def refit(run: Run, data: str | None, workers: Workers, notify: Callable[[str], None]) -> Path:
    """Train the members of `best/` again on every labelled image, and save them in `refit/`.

    Validation and test images are trained on too. Each member is trained to the epoch at which it
    was best. The members' weighting and the calibration are those of `best/`, which is not changed.

    Args:
        run: The finished search. The caller holds its lock.
        data: Data to use in place of the run's, such as a table that has grown.
        workers: Where the members are trained.
        notify: A function that shows progress messages.

    Returns:
        The new model's folder.

    Raises:
        InputError: The search has no final model, or its pretrained weights have changed.
        SearchError: A member's training diverged.
    """
    card = final_model_card(run)
    settings = [member.recipe.settings for member in card.members]
    require_same_files(run.digests, settings, card.vocabulary)
    root = card.recipe.data.root if data is None else data
    config = replace(card.recipe.data, root=root if root == BUILTIN_ROOT else absolute_path(root))
    dataset = open_all_for_training(config)
    vocabulary = dataset.vocabulary
    pair_count = int(vocabulary.seen.sum())
    notify(f"{counted(len(dataset.train), 'image')} of {counted(pair_count, 'pair')}.")

    members = [
        replace(member, recipe=replace(member.recipe, data=config)) for member in card.members
    ]
    needs = TaskNeeds("the refit", dataset, settings, trains=True)
    trainings = workers.map(needs, [partial(_train_task, member) for member in members])
    models = []
    for number, member in enumerate(members, 1):
        notify(f"Training member {number} of {len(members)}, to epoch {member.epoch:g}.")
        models.append(next(trainings))

    result = {
        "dataset": dataset.name,
        "fingerprint": fingerprint(dataset),
        "refit": True,
        "images": len(dataset.train),
    }
    # A new table may spell the names of the attribute columns differently.
    column_names = [column.name for column in vocabulary.columns]
    calibration = {
        world: dict(zip(column_names, by_column.values(), strict=True))
        for world, by_column in card.calibration.items()
    }
    card = replace(
        card,
        members=tuple(members),
        vocabulary=vocabulary,
        calibration=with_expected_shares(calibration, dataset),
        view=replace(card.view, white=dataset.white),
        result=result,
    )
    folder = run.folder / FOLDER
    backbones = fetch_frozen_backbones(models, run.folder / "best" / WEIGHTS_FILE)
    (model,) = workers.map(
        TaskNeeds("the assembly of refit/", dataset, settings),
        [partial(_build_task, card, models, backbones)],
    )
    model.with_image_list(dataset).save(folder)
    return folder


def _train_task(member: Member, context: TaskContext) -> TrainedModel:
    trainer = train_without_validation(member, context.dataset(), context)
    return TrainedModel(member, trainer.weights())


def _build_task(
    card: Card, models: Sequence[TrainedModel], backbones: Backbones, context: TaskContext
) -> StoredModel:
    return build_predictor(card, models, context.dataset(), backbones).stored


def final_model_card(run: Run) -> Card:
    """Read the card of a finished search's final model, `best/config.yaml`.

    Args:
        run: The search.

    Returns:
        The card.

    Raises:
        InputError: The search has no decided winner, or the file is missing or damaged.
    """
    decided_winner(run)  # This refuses a search that has not ended.
    path = model_file(run.folder / "best", CONFIG_FILE)
    if not path.is_file():
        raise InputError(f"{path}: is missing. Run the search's command again, which writes it.")
    return read_card(path)


def train_without_validation(member: Member, dataset: Dataset, context: TaskContext) -> Trainer:
    """Train a member from the start to the epoch at which it was best, and never validate it.

    Args:
        member: The settings, seed and epoch.
        dataset: The data, whose training split is used.
        context: The task's context, which has this machine's paths for pretrained files.

    Returns:
        The trainer, with the model at that epoch.

    Raises:
        SearchError: The training diverged.
    """
    recipe = member.recipe
    trainer = Trainer(context.localise(recipe.settings), dataset, recipe.data, recipe.seed)
    try:
        trainer.train_to(member.epoch)
    except DivergedError as error:
        raise SearchError(f"the winner's settings diverged on these images: {error}.") from None
    return trainer
