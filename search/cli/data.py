"""`protoprop data`: check a data set, write down a split of it, or look for wrong labels."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from protoprop.settings import DataConfig
from protoprop.support.errors import FieldError, InputError
from protoprop.support.wording import counted
from search.cli.options import (
    Address,
    Column,
    Encoding,
    Json,
    Missing,
    MovedData,
    RunFolder,
    Separator,
    TrustCode,
    column_roles,
)

if TYPE_CHECKING:
    from protoprop.data import Dataset

app = typer.Typer(
    help="Check a data set, split it, or look for wrong labels.", no_args_is_help=True
)

_DEFAULT = DataConfig()
# A grid with more attributes or objects than this is not printed.
_MAX_GRID_LABELS = 60
_MAX_PRINTED_DOUBTS = 20
# These data keys have a flag whose name is not the key's own.
_FLAG_BY_KEY = {"columns": "--column", "split_seed": "--seed"}

Unseen = Annotated[
    float | None,
    typer.Option(
        help="The fraction of pairs that a new split holds out as unseen. The default is 0.4, or "
        "less if groups that span several pairs would leave many images unused."
    ),
]
UnseenPairs = Annotated[
    str,
    typer.Option(
        metavar="same|different",
        help="Whether validation and test get the same unseen pairs in a new split, or different "
        "ones.",
    ),
]
Copies = Annotated[
    str,
    typer.Option(
        metavar="similar|alike|identical",
        help="Which images count as near-duplicates, and so stay in one split. identical takes "
        "only identical files, alike adds re-saved and resized ones, and similar adds looser and "
        "mirrored matches with the same label.",
    ),
]
Seed = Annotated[int, typer.Option(help="The random seed of a new split.")]


@app.command("check")
def check_data(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A table, folder or archive of labelled images.")
    ],
    as_json: Json = False,
    column: Column = None,
    separator: Separator = None,
    unseen: Unseen = _DEFAULT.unseen,
    unseen_pairs: UnseenPairs = _DEFAULT.unseen_pairs,
    seed: Seed = _DEFAULT.split_seed,
    split: Annotated[
        str,
        typer.Option(help="For AO-CLEVr and the built-in shapes, the ratio of unseen:seen pairs."),
    ] = _DEFAULT.split,
    variant: Annotated[
        str,
        typer.Option(
            help="For AO-CLEVr, VT or UV. Validation and test share their unseen pairs in VT, but "
            "not in UV."
        ),
    ] = _DEFAULT.variant,
    split_id: Annotated[
        int, typer.Option(help="For AO-CLEVr, which of the ratio's published splits, from 0 to 2.")
    ] = _DEFAULT.split_id,
    seen_seed: Annotated[
        int, typer.Option(help="For AO-CLEVr, the published split's seen seed, from 0 to 2.")
    ] = _DEFAULT.seen_seed,
    encoding: Encoding = None,
    missing: Missing = _DEFAULT.missing,
    copies: Copies = _DEFAULT.copies,
    white: Annotated[
        float | None,
        typer.Option(
            help="The pixel value of white in images of more than 8 bits. By default it is taken "
            "from the training images, and 0 scales each file by itself."
        ),
    ] = None,
) -> None:
    """Say what a data set holds, and what is wrong with it.

    It prints each split's counts, the attribute × object grid and the
    fingerprint, and exits with 2 if there are errors. Every search makes the
    same check, but only this command reports faults in the test images.
    """
    from protoprop.data import check_dataset, open_dataset

    with _prefix_errors_with_flag():
        data_keys = {
            "root": path,
            "columns": column_roles(column),
            "encoding": encoding,
            "separator": separator,
            "unseen": unseen,
            "unseen_pairs": unseen_pairs,
            "split": split,
            "variant": variant,
            "split_id": split_id,
            "seen_seed": seen_seed,
            "split_seed": seed,
            "white": white,
            "copies": copies,
            "missing": missing,
        }
        dataset = open_dataset(DataConfig.from_dict(data_keys))
    report = check_dataset(dataset, open_test=True)
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        _print_report(report.to_json(), dataset)
    report.raise_errors()


@app.command("split")
def split_data(
    labels: Annotated[
        str, typer.Argument(metavar="LABELS", help="A table or a folder of labelled images.")
    ],
    to: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write.")],
    unseen: Unseen = _DEFAULT.unseen,
    unseen_pairs: UnseenPairs = _DEFAULT.unseen_pairs,
    seed: Seed = _DEFAULT.split_seed,
    column: Column = None,
    separator: Separator = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    encoding: Encoding = None,
    missing: Missing = _DEFAULT.missing,
    copies: Copies = _DEFAULT.copies,
) -> None:
    """Split a data set, and write its labels as a CSV file with a split column.

    Every row is kept, and those that the split leaves out are marked unused.
    Searches on that file all get the same split.
    """
    from protoprop.data.check import describe_unseen_pairs, left_out_warnings
    from protoprop.data.opening import write_split

    with _prefix_errors_with_flag():
        data_keys = {
            "root": labels,
            "columns": column_roles(column),
            "encoding": encoding,
            "separator": separator,
            "unseen": unseen,
            "unseen_pairs": unseen_pairs,
            "split_seed": seed,
            "copies": copies,
            "missing": missing,
        }
        dataset = write_split(DataConfig.from_dict(data_keys), to, overwrite=force)
    seen = dataset.vocabulary.seen
    images = ", ".join(f"{len(split):,} {split.name}" for split in dataset.splits)
    print(f"Wrote {to}: {images} images; {seen.sum():,} seen and {(~seen).sum():,} unseen pairs.")
    if dataset.vocabulary.column_sizes:
        print(describe_unseen_pairs(dataset))
    _print_warnings([*dataset.warnings, *left_out_warnings(dataset)])


@app.command("audit")
def audit_data(
    folder: RunFolder,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write all the doubtful labels to a .csv, .parquet or .jsonl file. Only the "
            f"first {_MAX_PRINTED_DOUBTS} are printed.",
        ),
    ] = None,
    as_json: Json = False,
    data: MovedData = None,
    trust_code: TrustCode = False,
    address: Address = None,
) -> None:
    """List the training and validation labels that are likely to be wrong.

    It trains four more models by cross-validation, and opens no test image.
    The run keeps the result, so asking again is free.
    """
    from protoprop.support.tables import check_table_suffix, write_table
    from search.api.runs import open_run
    from search.state.audit import read_audit

    if out:
        check_table_suffix(out)
    rows = open_run(folder, trust_code=trust_code).audit(data, address=address)
    audit = read_audit(folder.expanduser())
    assert audit
    if out:
        write_table(out, audit.columns, rows)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows[:_MAX_PRINTED_DOUBTS]:
        labelled = audit.join_labels(row, "", " | ")
        suggested = audit.join_labels(row, "suggested_", " | ")
        print(f"{row['confidence']:7.2%}  {row['image']}: {labelled}, but looks like {suggested}")
    print(
        f"{counted(len(rows), 'doubtful label')}.",
        f"Wrote {out}." if out else "--out FILE writes them all.",
    )
    if rows:
        print(f"{folder / 'report.html'} shows the first as pictures.")


@contextmanager
def _prefix_errors_with_flag() -> Iterator[None]:
    """Turn a `FieldError` about a data key into an error that names the key's flag."""
    try:
        yield
    except FieldError as error:
        flag = _FLAG_BY_KEY.get(error.key, f"--{error.key.replace('_', '-')}")
        raise InputError(f"{flag}: {error}") from None


def _print_report(report: dict[str, Any], dataset: "Dataset") -> None:
    """Print the result of `data check`, from the data that `--json` would print."""
    from protoprop.data.check import describe_unseen_pairs

    console = Console(markup=False, highlight=False, emoji=False)
    print(
        f"{report['name']}: {report['images']:,} images, "
        f"{len(dataset.vocabulary.attributes):,} attributes, "
        f"{len(report['objects']):,} objects, {report['pairs']:,} pairs "
        f"({report['seen_pairs']:,} seen, {report['unseen_pairs']:,} unseen)\n"
        f"Fingerprint: {report['fingerprint']}\n"
    )
    counts = _empty_table(["split", "images", "unseen images", "pairs", "unseen pairs"])
    keys = "images_by_split", "unseen_images_by_split", "pairs_by_split", "unseen_pairs_by_split"
    for split in ("train", "val", "test"):
        counts.add_row(split, *(f"{report[key][split]:,}" for key in keys))
    unused_images = report["images_by_split"].get("unused")
    if unused_images:
        counts.add_row("unused", f"{unused_images:,}")
    console.print(counts)

    # With several attribute columns, `groups` holds a report for each.
    if "groups" in report:
        print(f"\n{describe_unseen_pairs(dataset)}")
    for column_name, column_report in report.get("groups", {"attribute": report}).items():
        _print_grid(console, column_name, column_report, report["objects"])
    _print_warnings(report["warnings"])
    if not report["errors"]:
        print("No errors.")


def _print_grid(
    console: Console, column_name: str, report: dict[str, Any], objects: list[str]
) -> None:
    """Print the image counts of one attribute column's pairs, in parts that fit the console."""
    attributes = report["attributes"]
    if max(len(attributes), len(objects)) > _MAX_GRID_LABELS:
        print(f"\nThe {column_name} × object grid is too large to print; --json has it.\n")
        return
    cells = {(pair["attribute"], pair["object"]): _grid_cell(pair) for pair in report["grid"]}
    by_column = "" if column_name == "attribute" else f", by {column_name}"
    print(f"\nImages in train/val/test{by_column} (-: an unseen pair)\n")
    cell_width = max(*map(len, cells.values()), *map(len, objects), 0) + 3
    label_width = max(map(len, attributes), default=0)
    objects_per_part = max(1, (console.width - label_width) // cell_width)
    for start in range(0, len(objects), objects_per_part):
        part_objects = objects[start : start + objects_per_part]
        grid = _empty_table(["", *part_objects])
        for attribute in attributes:
            grid.add_row(attribute, *(cells.get((attribute, obj), "") for obj in part_objects))
        console.print(grid, "")


def _grid_cell(pair: dict[str, Any]) -> Text:
    if pair["seen"]:
        return Text(f"{pair['train']}/{pair['val']}/{pair['test']}")
    return Text(f"-/{pair['val']}/{pair['test']}", style="cyan")


def _empty_table(header: list[str]) -> Table:
    table = Table(header[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header[1:]:
        table.add_column(title, justify="right", overflow="fold")
    return table


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}")
