"""The `train` command trains one configuration, or a stored model again, without Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protoprop.compat import RELEASED_DEFAULTS
from protoprop.methods.plugins.loading import find_plugin, refers_to_plugin
from protoprop.model.card import FORMAT, Card, Member, Recipe, read_card, settings_class
from protoprop.model.stored import StoredModel
from protoprop.settings import METHODS, DataConfig, Settings
from protoprop.settings.fields import ValidatedConfig, option
from protoprop.settings.plugins import require_trust
from protoprop.support.errors import FieldError, InputError
from search.errors import SearchError
from search.space.document import read_document
from search.space.overrides import Override
from search.space.sections import MetricName
from search.state.records import Evaluation
from search.workflows.checks import check_distinct_labels, check_world, require_same_files
from search.workflows.resume import checked_data

if TYPE_CHECKING:
    from protoprop.data import Dataset
    from protoprop.model.assembly import TrainedModel

# A trained model's config.yaml holds these keys too. They are ignored, as training derives them.
_DERIVED_KEYS = (
    "checksum",
    "result",
    "members",
    "world",
    "bias",
    "calibration",
    "preprocessing",
    "vocabulary",
)
_MAX_CONFIG_BYTES = 8 << 20  # This holds a vocabulary of some 100,000 pairs.


@dataclass(frozen=True)
class _ConfigFile(ValidatedConfig):
    """These are the top-level keys of the file that `train --config` reads."""

    format: int = FORMAT
    settings: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    plugins: list[Any] = field(default_factory=list)
    seed: int = option(0, low=0)
    threads: int | None = option(None, low=1)
    rungs: list[float] = field(default_factory=list)
    metric: MetricName = "val_hm"


def read_recipe(
    path: Path,
    overrides: Sequence[Override] = (),
    data: str | None = None,
    trust_code: bool = False,
) -> Recipe:
    """Read and check what to train from a YAML file.

    Args:
        path: A model's `config.yaml`, or a file of the user's own, which needs only `data.root`.
        overrides: The changes from `--set`. A key that is not a top-level key of the file is taken
            to be a setting.
        data: A path to use in place of `data.root`.
        trust_code: Whether to allow a file that holds or names the code of a user's own method.

    Returns:
        The recipe. For an ensemble's file, it is that of the first member.

    Raises:
        InputError: The file is missing, has an invalid key or value, or needs `trust_code`.
    """
    if not path.is_file():
        raise InputError(f"--config {path}: no such file. Give a run's best/config.yaml.")
    document = read_document(path, _MAX_CONFIG_BYTES)
    for keys, value, origin in overrides:
        if keys[0] not in _ConfigFile.field_names():
            keys = ("settings", *keys)
        document.set(keys, value, origin)
    if data is not None:
        document.set(("data", "root"), data, "--data")
    with document.locating_errors():
        given = {key: value for key, value in document.values.items() if key not in _DERIVED_KEYS}
        file = _ConfigFile.from_dict(given)
        if file.format > FORMAT:
            raise FieldError("format", f"format cannot be {file.format}. Upgrade protoprop-search.")
        if "root" not in file.data:
            raise FieldError("data", "it names no data. Give data: {root: PATH}.")
        if not all(type(rung) in (int, float) and rung > 0 for rung in file.rungs):
            raise FieldError("rungs", f"rungs cannot be {file.rungs}. Give a list of epochs.")
    setting_values = file.settings
    data_values = file.data
    if "result" in document.values:
        # A trained model's file names every key that its release had. Later keys get the values
        # that mean "as before".
        setting_values = RELEASED_DEFAULTS["settings"] | setting_values
        data_values = RELEASED_DEFAULTS["data"] | data_values
    try:
        plugins = settings_class(document.values).plugins
    except (KeyError, TypeError):
        raise InputError(
            f"{document.location(['plugins'])}: is damaged. Copy the file again."
        ) from None
    method = setting_values.get("model", Settings.model)
    with document.locating_errors("settings"):
        known_methods = (*METHODS, *(plugin.name for plugin in plugins))
        if isinstance(method, str) and method not in known_methods:
            # A config.yaml may have come with someone's model, so what it names needs trust too.
            require_trust([method] if refers_to_plugin(method) else [], trust_code, path)
            plugins += (find_plugin(method, [path.parent, Path()]),)
        settings = Settings.with_plugins(plugins).from_dict(setting_values).without_other_plugins()
    require_trust([plugin.name for plugin in settings.plugins], trust_code, path)
    with document.locating_errors("data"):
        config = DataConfig.from_dict(data_values)
    return Recipe(
        settings=settings,
        data=config,
        seed=file.seed,
        threads=file.threads,
        rungs=tuple(file.rungs),
        metric=file.metric,
    )


def stored_card(path: Path, recipe: Recipe) -> Card | None:
    """Return the card of the stored model that a recipe would reproduce, if there is one.

    Args:
        path: The file that the recipe was read from.
        recipe: The result of `read_recipe`, with any overrides.

    Returns:
        The file as a model's card. It is None if the file is not a card, or the recipe changes more
        than the data's location.
    """
    with suppress(InputError):
        card = read_card(path)
        moved_data = replace(card.recipe.data, root=recipe.data.root)
        if replace(card.recipe, data=moved_data) == recipe:
            return card
    return None


def train(
    recipe: Recipe,
    report: Callable[[Evaluation], None],
    warn: Callable[[str], None],
    card: Card | None = None,
) -> StoredModel:
    """Train a model in this process, and return it as it was at its best validation.

    Args:
        recipe: What to train.
        report: A function that is called with each validation.
        warn: A function that shows a warning.
        card: The result of `stored_card`. If it is a search's model and the data is the same, all
            its members are trained again and its calibration is kept. Otherwise `recipe` alone is
            trained, and calibrated on validation.

    Returns:
        The model with the list of its images. It is not yet saved.

    Raises:
        InputError: The data or the method fails its checks, or the pretrained weights of `card`
            have changed.
        SearchError: A training diverged before its first validation.
    """
    if card:
        configurations = [member.recipe.settings for member in card.members]
        require_same_files(card.result.get("files", {}), configurations, card.vocabulary)
    else:
        check_world(recipe.settings)
    data = checked_data(recipe.data)
    dataset = data.dataset
    if not card:
        check_distinct_labels([recipe.settings], dataset.vocabulary)
    for warning in data.warnings:
        warn(warning)

    from protoprop.methods.plugins.check import check_method
    from protoprop.model.assembly import Candidate, assemble, build_predictor
    from protoprop.training.named_files import file_digests

    if recipe.settings.plugin:
        check_method(recipe.settings, recipe.image_size, dataset.vocabulary)
    reproduced = None
    if card and "made_from" in card.result and card.result["fingerprint"] == data.fingerprint:
        reproduced = card
    elif card and len(card.members) > 1:
        warn("Only the model's first member is trained, as this is not the split that it had.")
    members = reproduced.members if reproduced else (Member(recipe, 0),)

    models = []
    any_diverged = False
    for member in members:
        model, is_complete = _train_member(member, recipe.data, dataset, report, warn)
        models.append(model)
        if not is_complete:
            any_diverged = True
    record: dict[str, Any] = {
        "dataset": dataset.name,
        "fingerprint": data.fingerprint,
        "epoch": models[0].member.epoch,
        "diverged": any_diverged,
        "warnings": list(data.warnings),
    }
    if reproduced:
        new_members = tuple(model.member for model in models)
        new_card = replace(reproduced, members=new_members, result=reproduced.result | record)
        predictor = build_predictor(new_card, models, dataset)
    else:
        record["files"] = file_digests([recipe.settings], dataset.vocabulary)
        predictor = assemble([Candidate(models)], dataset, record)
    return predictor.stored.with_image_list(dataset)


def _train_member(
    member: Member,
    data: DataConfig,
    dataset: "Dataset",
    report: Callable[[Evaluation], None],
    warn: Callable[[str], None],
) -> tuple["TrainedModel", bool]:
    """Train one member. Return its weights at its best validation, and False if it diverged."""
    import torch

    from protoprop.model.assembly import TrainedModel
    from protoprop.training.loop import DivergedError, Trainer

    if member.recipe.threads:
        torch.set_num_threads(member.recipe.threads)
    recipe = replace(member.recipe, data=data, threads=torch.get_num_threads())
    trainer = Trainer(recipe.settings, dataset, data, recipe.seed, recipe.rungs)
    advice = trainer.train_inputs.advice
    if advice:
        warn(advice)
    metric = recipe.metric.removeprefix("val_")
    best: Evaluation | None = None
    best_weights = b""
    while not trainer.done:
        try:
            result = trainer.advance()
        except DivergedError as error:
            if best is None:
                raise SearchError(f"training diverged: {error}. Lower lr.") from None
            break
        latest = Evaluation(result.epoch, result.metrics.as_dict(), result.losses, result.seconds)
        report(latest)
        if latest.beats(best, metric):
            best = latest
            best_weights = trainer.weights()
    assert best is not None
    return TrainedModel(
        replace(member, recipe=recipe, epoch=best.epoch), best_weights
    ), trainer.done


@contextmanager
def claimed_folder(out: Path | None) -> Iterator[Path]:
    """Create the folder for a new model first, so that no training ends with nowhere to go.

    Args:
        out: A new or empty folder. None takes the first free `runs/train-N`.

    Yields:
        The folder. It is removed if it is still empty when the block ends.

    Raises:
        InputError: The folder cannot be created, or is not empty.
    """
    try:
        folder = _create_empty_folder(out)
    except OSError as error:
        raise InputError(f"{out or 'runs'}: {error.strerror}. Pass another --out.") from None
    try:
        yield folder
    finally:
        with suppress(OSError):  # It is empty only if the training failed.
            folder.rmdir()


def _create_empty_folder(out: Path | None) -> Path:
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"--out {out}: it is in use. Give a new or an empty folder.")
        return out
    Path("runs").mkdir(exist_ok=True)
    number = 0
    while True:
        number += 1
        folder = Path("runs") / f"train-{number}"
        with suppress(FileExistsError):
            folder.mkdir()
            return folder
