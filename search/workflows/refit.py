"""`refit`: the members of a run's `best/`, trained again on every labelled image."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from protoprop.data import Dataset, fingerprint
from protoprop.data.opening import open_whole
from protoprop.data.splits.leaks import write_marks
from protoprop.model.assembly import Trained, finish
from protoprop.model.card import MARKS_FILE, Card, Member, read_card
from protoprop.model.predictor import CONFIG_FILE
from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from protoprop.support.wording import counted
from protoprop.training.loop import DivergedError, Trainer
from search.errors import SearchError
from search.results.final_test import decided_winner
from search.space.loading import absolute
from search.state.records import Run

FOLDER = "refit"


def refit(run: Run, data: str | None, notify: Callable[[str], None]) -> Path:
    """Hold the run's lock. data: in place of the run's, such as a table that has grown."""
    card = delivered_card(run)
    root = card.recipe.data.root if data is None else data
    config = replace(card.recipe.data, root=root if root == BUILTIN_ROOT else absolute(root))
    dataset = open_whole(config)
    words, count = dataset.vocabulary, len(card.members)
    notify(f"{counted(len(dataset.train), 'image')} of {counted(int(words.seen.sum()), 'pair')}.")
    models = []
    for place, member in enumerate(card.members, 1):
        notify(f"Training member {place} of {count}, to epoch {member.epoch:g}.")
        member = replace(member, recipe=replace(member.recipe, data=config))
        models.append(Trained(member, train_blind(member, dataset).weights()))
    result = {"dataset": dataset.name, "fingerprint": fingerprint(dataset), "refit": True}
    card = replace(
        card,
        members=tuple(model.member for model in models),
        vocabulary=words,
        calibration={  # a new table may spell a column's name otherwise
            world: dict(zip((group.name for group in words.groups), own.values(), strict=True))
            for world, own in card.calibration.items()
        },
        view=replace(card.view, white=dataset.white),
        result=result | {"images": len(dataset.train)},
    )
    folder = run.folder / FOLDER
    model = finish(card, models, dataset)
    (folder / CONFIG_FILE).unlink(missing_ok=True)  # no model may stand beside another's list
    write_marks(dataset.train, folder / MARKS_FILE)
    model.save(folder)
    return folder


def delivered_card(run: Run) -> Card:
    decided_winner(run)
    if not (path := run.folder / "best" / CONFIG_FILE).is_file():
        raise InputError(f"{path}: is missing. Run the search's command again, which writes it.")
    return read_card(path)


def train_blind(member: Member, dataset: Dataset) -> Trainer:
    """To the epoch at which it was best, with no look at validation."""
    recipe = member.recipe
    trainer = Trainer(recipe.settings, dataset, recipe.data, recipe.seed)
    try:
        trainer.train_to(member.epoch)
    except DivergedError as error:
        raise SearchError(f"the winner's settings diverged on these images: {error}.") from None
    return trainer
