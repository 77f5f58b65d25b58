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
    Overrides,
    Separator,
    TrialNumber,
    TrustCode,
    World,
    chosen_model,
    column_roles,
    read_overrides,
)
from search.report.tables import percent

if TYPE_CHECKING:
    from search.state.records import Evaluation


def train(
    config: Annotated[
        Path,
        typer.Option(metavar="FILE", help="Settings and data, as in a run's best/config.yaml."),
    ],
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the model; a new one in runs/ by default."),
    ] = None,
    overrides: Overrides = None,
    as_json: Json = False,
    trust_code: TrustCode = False,
    column: Column = None,
    separator: Separator = None,
    encoding: Encoding = None,
    missing: Missing = None,
) -> None:
    """Train one configuration, with no Ray. A run's best/config.yaml reproduces its model."""
    from protoprop.evaluation.answers import nested
    from search.workflows import train as workflow

    def report(latest: "Evaluation") -> None:
        loss = f"loss {latest.losses['loss']:.3f}, " if latest.losses else ""
        typer.echo(f"Epoch {latest.epoch:g}: {loss}{_scores(latest.val)}", err=as_json)

    def warn(warning: str) -> None:
        typer.echo(f"Warning: {warning}", err=True)

    recipe = workflow.read_recipe(
        config,
        read_overrides(overrides, column, separator=separator, encoding=encoding, missing=missing),
        data,
        trust_code,
    )
    with workflow.claimed_folder(out) as folder:
        model = workflow.train(recipe, report, warn, workflow.stored_card(config, recipe))
        model.save(folder)
    result = model.card.result
    if as_json:
        typer.echo(
            json.dumps(result | {"val": nested(result["val"]), "model": str(folder)}, indent=2)
        )
        return
    if result["diverged"]:
        typer.echo("Then it diverged.")
    count = len(model.card.members)
    what = f"Best at epoch {result['epoch']:g}" if count == 1 else f"{count} members together"
    typer.echo(f"{what}: {_scores(result['val'])}, {model.card.world} world\nModel: {folder}")


def _scores(val: dict[str, float]) -> str:
    hm, seen, unseen, auc = (percent(val[key]) for key in ("hm", "hm_seen", "hm_unseen", "auc"))
    return f"val HM {hm} (seen {seen}, unseen {unseen}), AUC {auc}"


def evaluate(
    model: ModelFolder,
    data: Annotated[
        str, typer.Option(metavar="PATH", help="Labelled images: a folder, table or archive.")
    ],
    split: Annotated[
        Literal["train", "val", "test"] | None, typer.Option(help="Only that part of the data.")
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
    """Score a model on labelled images. A use of its own test images is recorded."""
    from search.workflows import evaluate as workflow

    model = chosen_model(model, trial, trust_code)
    predictor = protoprop.load(model, trust_code=trust_code)
    predictor = predictor.with_labels(add_attribute or (), add_object or ())
    keys = {"separator": separator, "encoding": encoding, "missing": missing}
    config = workflow.data_config(predictor.card, data, column_roles(column), **keys)
    found = workflow.evaluate(predictor, model, config, split, world, new_share)
    typer.echo(json.dumps(found, indent=2) if as_json else "\n".join(_described(found)))


def _figures(found: dict[str, Any]) -> Iterator[str]:
    shown = {name: percent(value) for name, value in found.items() if isinstance(value, float)}
    parts = ("attribute", "object", "seen", "unseen")
    each = [f"{part} {shown[key]}" for part in parts if (key := f"{part}_accuracy") in shown]
    yield f"Accuracy {shown['accuracy']} ({', '.join(each)}), ECE {shown['ece']}"
    if "auc" in shown:
        yield (
            "By the field's protocol: AUC {auc}, best seen {best_seen}, best unseen {best_unseen}, "
            "HM {hm} ({hm_at_val_bias} at the bias fitted for it)".format(**shown)
        )
    else:
        yield "No AUC or HM: they need images of both seen and unseen pairs."


def _described(found: dict[str, Any]) -> Iterator[str]:
    yield f"{counted(found['images'], 'image')}, {found['world']} world, in percent"
    yield from _figures(found)
    for name, own in found.get("groups", {}).items():
        yield f"{name}, with the object:"
        yield from (f"  {line}" for line in _figures(own))
    if found["confusions"]:
        yield "Commonest confusions (images, true pair, and the pair given):"
    for true, predicted, images in map(dict.values, found["confusions"]):
        yield f"  {images:>5,}  {' | '.join(true[:2])}  as  {' | '.join(predicted[:2])}"
    if found["left_out"]:
        yield f"Left out {counted(found['left_out'], 'image')} with labels unknown to the model:"
    for kind in "attribute", "object":
        for name, images in found[f"unknown_{kind}s"].items():
            yield f"  {images:>5,}  the {kind} {name!r}"
    if new := short_list(" | ".join(pair[:2]) for pair in found["new_pairs"]):
        closed = " Only --world open can name them, so they count as wrong in the accuracy."
        yield f"The model's data does not list {new}.{closed * (found['world'] == 'closed')}"
    yield from found["notes"]


def export(
    model: ModelFolder,
    onnx: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    world: World = None,
    new_share: NewShare = None,
    trial: TrialNumber = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a model as one ONNX file, from images to pair scores."""
    from protoprop.evaluation.loop import in_world
    from protoprop.model.onnx_export import export_onnx

    predictor = protoprop.load(chosen_model(model, trial, trust_code), "cpu", trust_code=trust_code)
    export_onnx(predictor, onnx, world := world or predictor.world, new_share)
    side, pairs = predictor.view.size, len(in_world(predictor.vocabulary, world).seen)
    typer.echo(
        f"Wrote {onnx}: images (batch, 3, {side}, {side}), RGB from 0 to 1, to scores "
        f"(batch, {pairs}). Its metadata names the pairs."
    )
