"""The `predict` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import protoprop
from protoprop.support.errors import InputError
from protoprop.support.files import escape_surrogates
from protoprop.support.progress import with_progress
from protoprop.support.tables import check_table_suffix, write_table
from protoprop.support.wording import counted, raise_if_any
from search.cli.options import (
    AddAttribute,
    AddObject,
    Json,
    ModelFolder,
    NewShare,
    TrialNumber,
    TrustCode,
    World,
    resolve_model_folder,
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
    images: Annotated[
        list[Path],
        typer.Argument(metavar="IMAGE_OR_FOLDER...", help="Image files, or folders of images."),
    ],
    top: Annotated[
        int,
        typer.Option(
            metavar="K",
            min=1,
            help="How many pairs to list for each image or, with --pair or --where, how many "
            "images.",
        ),
    ] = 3,
    world: World = None,
    pair: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="ATTRIBUTE OBJECT",
            help="Rank the images by their probability of showing this pair instead.",
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=VALUE",
            help="Rank the images by their probability of having this label instead, such as "
            "object=cube. COLUMN is object, attribute, or one of several attribute columns. Can "
            "be repeated.",
        ),
    ] = None,
    new_share: NewShare = None,
    min_confidence: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Give no answer below this probability, nor for an image that is "
            "out-of-distribution (unlike the training images). 0 abstains only on those.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write each image's best pair as a row of a .csv, .parquet or .jsonl file.",
        ),
    ] = None,
    add_attribute: AddAttribute = None,
    add_object: AddObject = None,
    as_json: Json = False,
    trial: TrialNumber = None,
    trust_code: TrustCode = False,
) -> None:
    """Rank the attribute-object pairs for each image, with their probabilities.

    A file that is missing or cannot be read does not stop the others. The
    command names each such file at the end, and exits with 2.
    """
    from protoprop.data import find_images
    from protoprop.model.results import columns

    if out and (pair or where or as_json):
        raise InputError(
            "--out writes each image's best pair. Leave out --pair, --where and --json."
        )
    if out:
        check_table_suffix(out)
    existing_paths = [path for path in images if path.exists()]
    missing_paths = [path for path in images if not path.exists()]
    # If no path exists, `find_images` raises the error for that. Otherwise each missing one stays
    # in the list, and gets an error of its own like an unreadable image.
    files = find_images(existing_paths or missing_paths) + missing_paths
    folder = resolve_model_folder(model, trial, trust_code)
    predictor = protoprop.load(folder, trust_code=trust_code)
    predictor = predictor.with_labels(add_attribute or (), add_object or ())
    errors: dict[int, InputError] = {}

    def record_error(index: int, error: InputError) -> None:
        errors[index] = error

    def answers() -> Iterator[tuple[str, "Answer"]]:
        inputs = with_progress(files, "Predicting") if out or as_json else files
        stream = predictor.answers(inputs, 1 if out else top, world, new_share, min_confidence)
        for index, answer in enumerate(stream):
            if answer.error:
                record_error(index, answer.error)
            yield str(files[index]), answer

    if pair or where:
        attribute, obj = _labels_to_retrieve(pair, where)
        ranking = predictor.retrieve(
            files,
            attribute,
            obj,
            top,
            world,
            record_error,
            new_share=new_share,
            min_confidence=min_confidence,
        )
        _print_ranking([(files[index], probability) for index, probability in ranking], as_json)
    elif out:
        column_types = {"image": str, **columns(predictor.vocabulary)}
        column_types["seen"] = column_types.pop("seen")  # This moves it after the probabilities.
        column_types |= {"error": str, "abstained": bool}
        write_table(out, column_types, (_table_row(image, answer) for image, answer in answers()))
        typer.echo(f"Wrote {out}: {counted(len(files), 'image')}.")
    elif as_json:
        records = [_json_record(image, answer) for image, answer in answers()]
        typer.echo(json.dumps(records, indent=2))
    else:
        typer.echo(_LEGEND, err=True)
        for image, answer in answers():
            for line in _answer_lines(image, answer):
                typer.echo(line)
    raise_if_any(map(str, errors.values()))


def _labels_to_retrieve(
    pair: tuple[str, str] | None, where: list[str] | None
) -> tuple[Any, str | None]:
    """Return the attribute (from `--where`, a dict of them by column) and the object, if any."""
    if pair and where:
        raise InputError("--pair and --where both name labels. Give one of them.")
    if pair:
        return pair
    labels: dict[str, str] = {}
    for text in where or ():
        name, equals, value = map(str.strip, text.partition("="))
        if not equals or name in labels:
            raise InputError(f"--where {text}: give COLUMN=VALUE or object=VALUE, each name once.")
        labels[name] = value
    obj = labels.pop("object", None)
    return labels, obj


def _print_ranking(ranking: list[tuple[Path, float]], as_json: bool) -> None:
    if as_json:
        rows = [{"image": str(file), "probability": probability} for file, probability in ranking]
        typer.echo(json.dumps(rows, indent=2))
    else:
        lines = (f"{percent(probability):>5}%  {file}" for file, probability in ranking)
        typer.echo("\n".join(lines))


def _json_record(image: str, answer: "Answer") -> dict[str, Any]:
    predictions = [prediction._asdict() for prediction in answer.predictions]
    record: dict[str, Any] = {"image": image, "predictions": predictions}
    if answer.error:
        record["error"] = str(answer.error)
    elif answer.abstained:
        record["abstained"] = True
    return record


def _table_row(image: str, answer: "Answer") -> dict[str, Any]:
    error = escape_surrogates(str(answer.error)) if answer.error else None
    row = {"image": escape_surrogates(image), "error": error, "abstained": answer.abstained}
    if answer.predictions:
        row |= answer.predictions[0].row()
    return row


def _answer_lines(image: str, answer: "Answer") -> Iterator[str]:
    """Yield an image's path and a line for each prediction, or nothing if it could not be read."""
    if not answer.error:
        yield image
        if answer.abstained:
            yield "  no answer: unsure, or unlike the training images"
    for prediction in answer.predictions:
        row = prediction.row()
        # A row begins with its attribute columns, which are followed by the object.
        keys = list(row)
        label_keys = keys[: keys.index("object") + 1]
        labels = " | ".join(row[key] for key in label_keys)
        marginals = " | ".join(f"{key} {percent(row[f'{key}_probability'])}%" for key in label_keys)
        unseen_mark = "" if prediction.seen else "(unseen)  "
        yield f"  {percent(prediction.probability):>5}%  {labels}  {unseen_mark}[{marginals}]"
