"""`refit`: the members of a run's `best/`, trained again on every labelled image."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from protoprop.data import Dataset, fingerprint
from protoprop.data.opening import open_whole
from protoprop.evaluation.calibration import with_expected_shares
from protoprop.model.assembly import Trained, build_predictor, published_backbones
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
from search.space.loading import absolute
from search.state.records import Run
from search.workflows.checks import require_same_files

FOLDER = "refit"


def refit(run: Run, data: str | None, workers: Workers, notify: Callable[[str], None]) -> Path:
    """Train the members of `best/` again on every labelled image.

    Args:
        run: The finished search. The caller holds its lock.
        data: Data to use in place of the run's, such as a table that has grown.
        workers: Where the members are trained.
        notify: Is told the progress.

    Returns:
        The new model's folder.
    """
    card = delivered_card(run)
    require_same_files(run.digests, [m.recipe.settings for m in card.members], card.vocabulary)
    root = card.recipe.data.root if data is None else data
    config = replace(card.recipe.data, root=root if root == BUILTIN_ROOT else absolute(root))
    dataset = open_whole(config)
    words, count = dataset.vocabulary, len(card.members)
    notify(f"{counted(len(dataset.train), 'image')} of {counted(int(words.seen.sum()), 'pair')}.")
    members = [replace(m, recipe=replace(m.recipe, data=config)) for m in card.members]
    work = TaskNeeds(
        "the refit", dataset, [member.recipe.settings for member in members], trains=True
    )
    trained = workers.map(work, [partial(_train_member, member) for member in members])
    models = []
    for number, member in enumerate(members, 1):
        notify(f"Training member {number} of {count}, to epoch {member.epoch:g}.")
        models.append(next(trained))
    result = {"dataset": dataset.name, "fingerprint": fingerprint(dataset), "refit": True}
    names = [group.name for group in words.columns]  # a new table may spell them otherwise
    calibration = {
        world: dict(zip(names, by_column.values(), strict=True))
        for world, by_column in card.calibration.items()
    }
    card = replace(
        card,
        members=tuple(members),
        vocabulary=words,
        calibration=with_expected_shares(calibration, dataset),
        view=replace(card.view, white=dataset.white),
        result=result | {"images": len(dataset.train)},
    )
    folder = run.folder / FOLDER
    backbones = published_backbones(models, run.folder / "best" / WEIGHTS_FILE)
    (model,) = workers.map(
        replace(work, title="the assembly of refit/", trains=False),
        [partial(_finish, card, models, backbones)],
    )
    model.with_image_list(dataset).save(folder)
    return folder


def _train_member(member: Member, workplace: TaskContext) -> Trained:
    return Trained(member, train_blind(member, workplace.dataset(), workplace).weights())


def _finish(
    card: Card, models: Sequence[Trained], backbones: Backbones, workplace: TaskContext
) -> StoredModel:
    return build_predictor(card, models, workplace.dataset(), backbones).stored


def delivered_card(run: Run) -> Card:
    decided_winner(run)
    if not (path := model_file(run.folder / "best", CONFIG_FILE)).is_file():
        raise InputError(f"{path}: is missing. Run the search's command again, which writes it.")
    return read_card(path)


def train_blind(member: Member, dataset: Dataset, workplace: TaskContext) -> Trainer:
    """Train a member to the epoch at which it was best, with no look at validation."""
    recipe = member.recipe
    trainer = Trainer(workplace.localise(recipe.settings), dataset, recipe.data, recipe.seed)
    try:
        trainer.train_to(member.epoch)
    except DivergedError as error:
        raise SearchError(f"the winner's settings diverged on these images: {error}.") from None
    return trainer
