"""The `predict` command."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import protoprop
from protoprop.support.errors import InputError
from protoprop.support.files import encodable
from protoprop.support.progress import with_progress
from protoprop.support.tables import check_format, write_table
from protoprop.support.wording import counted, raise_all
from search.cli.options import (
    AddAttribute,
    AddObject,
    Json,
    ModelFolder,
    NewShare,
    TrialNumber,
    TrustCode,
    World,
    chosen_model,
)
from search.report.tables import percent

if TYPE_CHECKING:
    from protoprop.model.results import Answer

_LEGEND = (
    "Each line has a pair's probability and, in brackets, that of each label alone. "
    "No training image showed an (unseen) pair."
)


def predict(
    model: ModelFolder,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE_OR_FOLDER...")],
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many to list.")] = 3,
    world: World = None,
    pair: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="ATTRIBUTE OBJECT", help="Rank the images for this pair instead."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GROUP=VALUE", help="Rank the images for these labels: colour=red, object=cube."
        ),
    ] = None,
    new_share: NewShare = None,
    min_confidence: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Abstain below it, and on images unlike any in training."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a row an image: .csv, .parquet or .jsonl."),
    ] = None,
    add_attribute: AddAttribute = None,
    add_object: AddObject = None,
    as_json: Json = False,
    trial: TrialNumber = None,
    trust_code: TrustCode = False,
) -> None:
    """Rank attribute-object pairs for each image. It names those that it cannot read."""
    from protoprop.data import find_images
    from protoprop.model.results import columns

    if out and (pair or where or as_json):
        raise InputError(
            "--out writes each image's best pair. Leave out --pair, --where and --json."
        )
    if out:
        check_format(out)
    gone = [path for path in images if not path.exists()]
    files = find_images([path for path in images if path.exists()] or gone) + gone
    predictor = protoprop.load(chosen_model(model, trial, trust_code), trust_code=trust_code)
    predictor = predictor.with_labels(add_attribute or (), add_object or ())
    errors: dict[int, InputError] = {}

    def answers() -> Iterator[tuple[str, "Answer"]]:
        shown = with_progress(files, "Predicting") if out or as_json else files
        stream = predictor.answers(shown, 1 if out else top, world, new_share, min_confidence)
        for index, answer in enumerate(stream):
            errors.update({index: answer.error} if answer.error else {})
            yield str(files[index]), answer

    if pair or where:
        options: dict[str, Any] = {"new_share": new_share, "min_confidence": min_confidence}
        found = predictor.retrieve(
            files, *_wanted(pair, where), top, world, errors.__setitem__, **options
        )
        rows = [{"image": str(files[index]), "probability": chance} for index, chance in found]
        lines = (f"{percent(chance):>5}%  {files[index]}" for index, chance in found)
        typer.echo(json.dumps(rows, indent=2) if as_json else "\n".join(lines))
    elif out:
        kinds = {"image": str, **columns(predictor.vocabulary)}
        kinds |= {"seen": kinds.pop("seen"), "error": str, "abstained": bool}
        write_table(out, kinds, (_row(*each) for each in answers()))
        typer.echo(f"Wrote {out}: {counted(len(files), 'image')}.")
    elif as_json:
        typer.echo(json.dumps([_record(*each) for each in answers()], indent=2))
    else:
        typer.echo(_LEGEND, err=True)
        for each in answers():
            for line in _lines(*each):
                typer.echo(line)
    raise_all(map(str, errors.values()))


def _wanted(pair: tuple[str, str] | None, where: list[str] | None) -> tuple[Any, str | None]:
    if pair and where:
        raise InputError("--pair and --where both name labels. Give one of them.")
    labels: dict[str, str] = {}
    for text in where or ():
        name, equals, value = map(str.strip, text.partition("="))
        if not equals or name in labels:
            raise InputError(f"--where {text}: give GROUP=VALUE or object=VALUE, each name once.")
        labels[name] = value
    return pair or (labels, labels.pop("object", None))


def _record(image: str, answer: "Answer") -> dict[str, Any]:
    record = {"image": image, "predictions": [each._asdict() for each in answer.predictions]}
    if answer.error:
        return record | {"error": str(answer.error)}
    return record | {"abstained": True} if answer.abstained else record


def _row(image: str, answer: "Answer") -> dict[str, Any]:
    error = answer.error and encodable(str(answer.error))
    row = {"image": encodable(image), "error": error, "abstained": answer.abstained}
    return row | (answer.predictions[0].row() if answer.predictions else {})


def _lines(image: str, answer: "Answer") -> Iterable[str]:
    if not answer.error:
        yield image + "\n  no answer: unsure, or unlike the training images" * answer.abstained
    for p in answer.predictions:
        row = p.row()
        names = list(row)[: list(row).index("object") + 1]
        each = " | ".join(f"{name} {percent(row[f'{name}_probability'])}%" for name in names)
        line = f"  {percent(p.probability):>5}%  {' | '.join(row[name] for name in names)}"
        yield f"{line}  {'' if p.seen else '(unseen)  '}[{each}]"
