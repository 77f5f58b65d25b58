"""The `train` command's workflow: one configuration, or a stored model anew, with no Ray."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from protoprop.compat import RELEASED_DEFAULTS
from protoprop.methods.plugins.loading import find_plugin, names_code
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
from search.workflows.checks import check_texts, check_world, require_same_files
from search.workflows.resume import checked_data

if TYPE_CHECKING:
    from protoprop.data import Dataset
    from protoprop.model.assembly import Trained

# What a trained model's config.yaml holds besides. Training derives them anew.
_DERIVED = (
    *("checksum", "result", "members", "world", "bias", "calibration"),
    *("preprocessing", "vocabulary"),
)
_MAX_BYTES = 8 << 20  # a vocabulary of some 100,000 pairs


@dataclass(frozen=True)
class _File(ValidatedConfig):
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
    if not path.is_file():
        raise InputError(f"--config {path}: no such file. Give a run's best/config.yaml.")
    document = read_document(path, _MAX_BYTES)
    for keys, value, place in overrides:
        document.set(keys if keys[0] in _File.field_names() else ("settings", *keys), value, place)
    if data is not None:
        document.set(("data", "root"), data, "--data")
    with document.locating():
        file = _File.from_dict({k: v for k, v in document.values.items() if k not in _DERIVED})
        if file.format > FORMAT:
            raise FieldError("format", f"format cannot be {file.format}. Upgrade protoprop-search.")
        if "root" not in file.data:
            raise FieldError("data", "it names no data. Give data: {root: PATH}.")
        if not all(type(rung) in (int, float) and rung > 0 for rung in file.rungs):
            raise FieldError("rungs", f"rungs cannot be {file.rungs}. Give a list of epochs.")
    values, source = file.settings, file.data
    if "result" in document.values:  # a trained model's, which names all that it knew of
        values, source = RELEASED_DEFAULTS["settings"] | values, RELEASED_DEFAULTS["data"] | source
    try:
        plugins = settings_class(document.values).plugins
    except (KeyError, TypeError):
        raise InputError(
            f"{document.place(['plugins'])}: is damaged. Copy the file again."
        ) from None
    name = values.get("model", Settings.model)
    with document.locating("settings"):
        if isinstance(name, str) and name not in (*METHODS, *(p.name for p in plugins)):
            # A config.yaml may have come with someone's model, so what it names needs trust too.
            require_trust([name] if names_code(name) else [], trust_code, path)
            plugins += (find_plugin(name, [path.parent, Path()]),)
        settings = Settings.extended(plugins).from_dict(values).alone()
    require_trust([plugin.name for plugin in settings.plugins], trust_code, path)
    with document.locating("data"):
        config = DataConfig.from_dict(source)
    return Recipe(settings, config, file.seed, file.threads, tuple(file.rungs), file.metric)


def stored_card(path: Path, recipe: Recipe) -> Card | None:
    """The file as a model's description, if it is one and `recipe` changes only where data lies."""
    with suppress(InputError):
        own = (card := read_card(path)).recipe
        if replace(own, data=replace(own.data, root=recipe.data.root)) == recipe:
            return card
    return None


def train(
    recipe: Recipe,
    report: Callable[[Evaluation], None],
    warn: Callable[[str], None],
    card: Card | None = None,
) -> StoredModel:
    """Returns the model at its best validation.

    card: a search's model. On the same data, all its members are trained and its calibration kept.
    """
    if card:
        configurations = [member.recipe.settings for member in card.members]
        require_same_files(card.result.get("files", {}), configurations, card.vocabulary)
    else:
        check_world(recipe.settings)
    data = checked_data(recipe.data)
    if not card:
        check_texts([recipe.settings], data.dataset.vocabulary)
    for warning in data.warnings:
        warn(warning)

    from protoprop.methods.plugins.check import check_method
    from protoprop.model.assembly import Candidate, assemble, build_predictor
    from protoprop.training.named_files import file_digests

    if recipe.settings.plugin:
        check_method(recipe.settings, recipe.image_size, data.dataset.vocabulary)
    same = card and "made_from" in card.result and card.result["fingerprint"] == data.fingerprint
    members = card.members if card and same else (Member(recipe, 0),)
    if card and not same and len(card.members) > 1:
        warn("Only the model's first member is trained, as this is not the split that it had.")
    models, ended = zip(
        *(_best(member, recipe.data, data.dataset, report, warn) for member in members), strict=True
    )
    record: dict[str, Any] = {"dataset": data.dataset.name, "fingerprint": data.fingerprint}
    record |= {"epoch": models[0].member.epoch, "diverged": not all(ended)}
    record["warnings"] = list(data.warnings)
    if card and same:
        again = replace(card, members=tuple(m.member for m in models), result=card.result | record)
        return build_predictor(again, models, data.dataset).stored.with_image_list(data.dataset)
    record["files"] = file_digests([recipe.settings], data.dataset.vocabulary)
    return assemble([Candidate(models)], data.dataset, record).stored.with_image_list(data.dataset)


def _best(
    member: Member,
    data: DataConfig,
    dataset: "Dataset",
    report: Callable[[Evaluation], None],
    warn: Callable[[str], None],
) -> tuple["Trained", bool]:
    """And whether it ran to its end."""
    import torch

    from protoprop.model.assembly import Trained
    from protoprop.training.loop import DivergedError, Trainer

    if member.recipe.threads:
        torch.set_num_threads(member.recipe.threads)
    recipe = replace(member.recipe, data=data, threads=torch.get_num_threads())
    trainer = Trainer(recipe.settings, dataset, data, recipe.seed, recipe.rungs)
    if advice := trainer.train_inputs.advice:
        warn(advice)
    metric = recipe.metric.removeprefix("val_")
    best: tuple[Evaluation, bytes] | None = None
    while not trainer.done:
        try:
            result = trainer.advance()
        except DivergedError as error:
            if best is None:
                raise SearchError(f"training diverged: {error}. Lower lr.") from None
            break
        latest = Evaluation(result.epoch, result.metrics.as_dict(), result.losses, result.seconds)
        report(latest)
        if latest.beats(best[0] if best else None, metric):
            best = latest, trainer.weights()
    assert best is not None
    return Trained(replace(member, recipe=recipe, epoch=best[0].epoch), best[1]), trainer.done


@contextmanager
def claimed_folder(out: Path | None) -> Iterator[Path]:
    """A folder for a new model, made first so that no training ends with nowhere to go."""
    try:
        folder = _claim(out)
    except OSError as error:
        raise InputError(f"{out or 'runs'}: {error.strerror}. Pass another --out.") from None
    try:
        yield folder
    finally:
        with suppress(OSError):  # it is empty only if the training failed
            folder.rmdir()


def _claim(out: Path | None) -> Path:
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"--out {out}: it is in use. Give a new or an empty folder.")
        return out
    Path("runs").mkdir(exist_ok=True)
    number = 0
    while True:
        number += 1
        with suppress(FileExistsError):
            (folder := Path("runs") / f"train-{number}").mkdir()
            return folder
