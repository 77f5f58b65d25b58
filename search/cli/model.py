"""The `train`, `evaluate` and `export` commands."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import protoprop
from protoprop.support.wording import counted, short_list
from search.cli.options import (
    AddAttribute,
    AddObject,
    Column,
    Data,
    Encoding,
    Json,
    Missing,
    ModelFolder,
    NewShare,
    Separator,
    TrialNumber,
    TrustCode,
    World,
    column_roles,
    read_overrides,
    resolve_model_folder,
)
from search.report.tables import percent

if TYPE_CHECKING:
    from search.state.records import Evaluation


def train(
    config: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="A YAML file with settings and data, such as a run's best/config.yaml.",
        ),
    ],
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A new or empty folder for the model. The default is a new runs/train-N.",
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a setting (epochs=2) or a dotted key of the file (data.image_size=64). "
            "Can be repeated.",
        ),
    ] = None,
    as_json: Json = False,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Train one configuration in this process, with no Ray or MLflow.

    A run's best/config.yaml reproduces its final model, with every member.
    With --set or other data, the first member's settings are trained alone.
    """
    from protoprop.evaluation.answers import nest_column_metrics
    from search.workflows import train as workflow

    def print_validation(latest: "Evaluation") -> None:
        loss = f"loss {latest.losses['loss']:.3f}, " if latest.losses else ""
        typer.echo(f"Epoch {latest.epoch:g}: {loss}{_describe_scores(latest.val)}", err=as_json)

    def print_warning(warning: str) -> None:
        typer.echo(f"Warning: {warning}", err=True)

    changes = read_overrides(
        overrides, column, separator=separator, encoding=encoding, missing=missing
    )
    recipe = workflow.read_recipe(config, changes, data, trust_code)
    with workflow.claimed_folder(out) as folder:
        card = workflow.stored_card(config, recipe)
        model = workflow.train(recipe, print_validation, print_warning, card)
        model.save(folder)
    result = model.card.result
    if as_json:
        record = result | {"val": nest_column_metrics(result["val"]), "model": str(folder)}
        typer.echo(json.dumps(record, indent=2))
        return
    if result["diverged"]:
        typer.echo("Then it diverged.")
    members = len(model.card.members)
    label = f"Best at epoch {result['epoch']:g}" if members == 1 else f"{members} members together"
    typer.echo(f"{label}: {_describe_scores(result['val'])}, {model.card.world} world")
    typer.echo(f"Model: {folder}")


def evaluate(
    model: ModelFolder,
    data: Annotated[
        str,
        typer.Option(
            metavar="PATH", help="A table, folder or archive of labelled images. It needs no split."
        ),
    ],
    split: Annotated[
        Literal["train", "val", "test"] | None,
        typer.Option(
            help="Score only this split of the data. The model's own data is split as it was in "
            "training."
        ),
    ] = None,
    world: World = None,
    new_share: NewShare = None,
    add_attribute: AddAttribute = None,
    add_object: AddObject = None,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
    as_json: Json = False,
    trial: TrialNumber = None,
    trust_code: TrustCode = False,
) -> None:
    """Score a model on labelled images.

    Images that it was trained on are left out, unless you pass --split train.
    If any are its own test images, its run records a use of the test set.
    """
    from search.workflows import evaluate as workflow

    folder = resolve_model_folder(model, trial, trust_code)
    predictor = protoprop.load(folder, trust_code=trust_code)
    predictor = predictor.with_labels(add_attribute or (), add_object or ())
    data_keys = {"separator": separator, "encoding": encoding, "missing": missing}
    config = workflow.data_config(predictor.card, data, column_roles(column), **data_keys)
    result = workflow.evaluate(predictor, folder, config, split, world, new_share)
    typer.echo(json.dumps(result, indent=2) if as_json else "\n".join(_evaluation_lines(result)))


def export(
    model: ModelFolder,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    world: World = None,
    new_share: NewShare = None,
    trial: TrialNumber = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a model as one ONNX file, which maps images to the pairs' scores.

    The file holds the normalisation, the backbones, every member and the
    calibration. Its metadata names the pairs. This needs the package's onnx
    extra.
    """
    from protoprop.evaluation.loop import vocabulary_in_world
    from protoprop.model.onnx_export import export_onnx

    folder = resolve_model_folder(model, trial, trust_code)
    predictor = protoprop.load(folder, "cpu", trust_code=trust_code)
    world = world or predictor.world
    export_onnx(predictor, onnx, world, new_share)
    image_size = predictor.view.size
    pair_count = len(vocabulary_in_world(predictor.vocabulary, world).seen)
    typer.echo(
        f"Wrote {onnx}: images (batch, 3, {image_size}, {image_size}), RGB from 0 to 1, to scores "
        f"(batch, {pair_count}). Its metadata names the pairs."
    )


def _describe_scores(val: dict[str, float]) -> str:
    hm, seen, unseen, auc = (percent(val[key]) for key in ("hm", "hm_seen", "hm_unseen", "auc"))
    return f"val HM {hm} (seen {seen}, unseen {unseen}), AUC {auc}"


def _evaluation_lines(result: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that `evaluate` prints, from the data that `--json` would print."""
    yield f"{counted(result['images'], 'image')}, {result['world']} world, in percent"
    yield from _metric_lines(result)
    for column_name, column_metrics in result.get("groups", {}).items():
        yield f"{column_name}, with the object:"
        for line in _metric_lines(column_metrics):
            yield f"  {line}"

    if result["confusions"]:
        yield "Commonest confusions (images, true pair, and the pair given):"
    for true, predicted, images in map(dict.values, result["confusions"]):
        yield f"  {images:>5,}  {' | '.join(true[:2])}  as  {' | '.join(predicted[:2])}"

    if result["left_out"]:
        yield f"Left out {counted(result['left_out'], 'image')} with labels unknown to the model:"
    for kind in "attribute", "object":
        for name, images in result[f"unknown_{kind}s"].items():
            yield f"  {images:>5,}  the {kind} {name!r}"

    new_pairs = short_list(" | ".join(pair[:2]) for pair in result["new_pairs"])
    if new_pairs:
        line = f"The model's data does not list {new_pairs}."
        if result["world"] == "closed":
            line += " Only --world open can name them, so they count as wrong in the accuracy."
        yield line
    yield from result["notes"]


def _metric_lines(metrics: dict[str, Any]) -> Iterator[str]:
    """Yield a line with the accuracies, and one with the metrics of the field's protocol."""
    texts = {name: percent(value) for name, value in metrics.items() if isinstance(value, float)}
    accuracies = [
        f"{part} {texts[f'{part}_accuracy']}"
        for part in ("attribute", "object", "seen", "unseen")
        if f"{part}_accuracy" in texts
    ]
    yield f"Accuracy {texts['accuracy']} ({', '.join(accuracies)}), ECE {texts['ece']}"
    if "auc" in texts:
        yield (
            "By the field's protocol: AUC {auc}, best seen {best_seen}, best unseen {best_unseen}, "
            "HM {hm} ({hm_at_val_bias} at the bias fitted for it)".format(**texts)
        )
    else:
        yield "No AUC or HM: they need images of both seen and unseen pairs."
