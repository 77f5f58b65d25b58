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
    Moved,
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
_LARGEST_GRID, _DOUBTS_SHOWN = 60, 20
_FLAGS = {"columns": "--column", "split_seed": "--seed"}

Unseen = Annotated[
    float | None,
    typer.Option(help="In a new split, the share of unseen pairs: 0.4, or less with wide groups."),
]
UnseenPairs = Annotated[
    str,
    typer.Option(metavar="same|different", help="Whether validation and test share unseen pairs."),
]
Copies = Annotated[
    str,
    typer.Option(
        metavar="similar|alike|identical", help="Which images stay on one side, as copies."
    ),
]
Seed = Annotated[int, typer.Option(help="The seed of a new split.")]


@app.command("check")
def check_data(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A folder, table or archive.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    column: Column = None,
    separator: Separator = None,
    unseen: Unseen = _DEFAULT.unseen,
    unseen_pairs: UnseenPairs = _DEFAULT.unseen_pairs,
    seed: Seed = _DEFAULT.split_seed,
    split: Annotated[str, typer.Option(help="AO-CLEVr: unseen:seen pairs.")] = _DEFAULT.split,
    variant: Annotated[str, typer.Option(help="AO-CLEVr: VT or UV.")] = _DEFAULT.variant,
    split_id: Annotated[int, typer.Option(help="AO-CLEVr: the split's id.")] = _DEFAULT.split_id,
    seen_seed: Annotated[int, typer.Option(help="AO-CLEVr: the seen seed.")] = _DEFAULT.seen_seed,
    encoding: Encoding = None,
    missing: Missing = _DEFAULT.missing,
    copies: Copies = _DEFAULT.copies,
    white: Annotated[
        float | None, typer.Option(help="The value of white in images of more than 8 bits.")
    ] = None,
) -> None:
    """Say what a data set holds and what is wrong with it. Checks the test images too."""
    from protoprop.data import check_dataset, open_dataset

    with _blaming_flags():
        config = _config(
            path, column, encoding, separator=separator, unseen=unseen, unseen_pairs=unseen_pairs
        )
        config |= {"split": split, "variant": variant, "split_id": split_id, "seen_seed": seen_seed}
        config |= {"split_seed": seed, "white": white, "copies": copies, "missing": missing}
        dataset = open_dataset(DataConfig.from_dict(config))
    report = check_dataset(dataset, open_test=True)
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        _show(report.to_json(), dataset)
    report.raise_errors()


@app.command("split")
def split_data(
    labels: Annotated[str, typer.Argument(metavar="LABELS", help="A labels table or a folder.")],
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
    """Write a complete labels CSV with a split column."""
    from protoprop.data.check import cost_of_hiding, left_out_lines
    from protoprop.data.opening import write_split

    with _blaming_flags():
        config = _config(
            labels, column, encoding, separator=separator, unseen=unseen, unseen_pairs=unseen_pairs
        )
        config |= {"split_seed": seed, "copies": copies, "missing": missing}
        dataset = write_split(DataConfig.from_dict(config), to, overwrite=force)
    seen = dataset.vocabulary.seen
    images = ", ".join(f"{len(split):,} {split.name}" for split in dataset.splits)
    print(f"Wrote {to}: {images} images; {seen.sum():,} seen and {(~seen).sum():,} unseen pairs.")
    if dataset.vocabulary.column_sizes:
        print(cost_of_hiding(dataset))
    _warn([*dataset.warnings, *left_out_lines(dataset)])


@app.command("audit")
def audit_data(
    folder: RunFolder,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write all: .csv, .parquet or .jsonl.")
    ] = None,
    as_json: Json = False,
    data: Moved = None,
    trust_code: TrustCode = False,
    address: Address = None,
) -> None:
    """Rank likely wrong labels. It trains the winner four more times, and opens no test image."""
    from protoprop.support.tables import check_format, write_table
    from search.api.runs import open_run
    from search.state.audit import read_audit

    if out:
        check_format(out)
    rows = open_run(folder, trust_code=trust_code).audit(data, address=address)
    audit = read_audit(folder.expanduser())
    assert audit
    if out:
        write_table(out, audit.columns, rows)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows[:_DOUBTS_SHOWN]:
        given, suggested = (audit.spelt(row, prefix, " | ") for prefix in ("", "suggested_"))
        print(f"{row['confidence']:7.2%}  {row['image']}: {given}, but looks like {suggested}")
    print(
        f"{counted(len(rows), 'doubtful label')}.",
        f"Wrote {out}." if out else "--out FILE writes them all.",
    )
    if rows:
        print(f"{folder / 'report.html'} shows the first as pictures.")


def _config(root: str, column: Column, encoding: str | None, **keys: Any) -> dict[str, Any]:
    return {"root": root, "columns": column_roles(column), "encoding": encoding, **keys}


@contextmanager
def _blaming_flags() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        flag = _FLAGS.get(error.key, f"--{error.key.replace('_', '-')}")
        raise InputError(f"{flag}: {error}") from None


def _show(report: dict[str, Any], dataset: "Dataset") -> None:
    from protoprop.data.check import cost_of_hiding

    console = Console(markup=False, highlight=False, emoji=False)
    print(
        f"{report['name']}: {report['images']:,} images, "
        f"{len(dataset.vocabulary.attributes):,} attributes, "
        f"{len(report['objects']):,} objects, {report['pairs']:,} pairs "
        f"({report['seen_pairs']:,} seen, {report['unseen_pairs']:,} unseen)\n"
        f"Fingerprint: {report['fingerprint']}\n"
    )
    counts = _table(["split", "images", "unseen images", "pairs", "unseen pairs"])
    for split in ("train", "val", "test"):
        keys = ("images", "unseen_images", "pairs", "unseen_pairs")
        counts.add_row(split, *(f"{report[f'{key}_by_split'][split]:,}" for key in keys))
    if unused := report["images_by_split"].get("unused"):
        counts.add_row("unused", f"{unused:,}")
    console.print(counts)
    if "groups" in report:
        print(f"\n{cost_of_hiding(dataset)}")
    for name, own in report.get("groups", {"attribute": report}).items():
        _show_grid(console, name, own, report["objects"])
    _warn(report["warnings"])
    if not report["errors"]:
        print("No errors.")


def _show_grid(console: Console, name: str, report: dict[str, Any], objects: list[str]) -> None:
    attributes = report["attributes"]
    if max(len(attributes), len(objects)) > _LARGEST_GRID:
        print(f"\nThe {name} × object grid is too large to print; --json has it.\n")
        return
    cells = {(pair["attribute"], pair["object"]): _cell(pair) for pair in report["grid"]}
    of = "" if name == "attribute" else f", by {name}"
    print(f"\nImages in train/val/test{of} (-: an unseen pair)\n")
    widest = max(*map(len, cells.values()), *map(len, objects), 0) + 3
    across = max(1, (console.width - max(map(len, attributes), default=0)) // widest)
    for start in range(0, len(objects), across):
        shown = objects[start : start + across]
        grid = _table(["", *shown])
        for attribute in attributes:
            grid.add_row(attribute, *(cells.get((attribute, obj), "") for obj in shown))
        console.print(grid, "")


def _cell(pair: dict[str, Any]) -> Text:
    train, style = (pair["train"], "") if pair["seen"] else ("-", "cyan")
    return Text(f"{train}/{pair['val']}/{pair['test']}", style)


def _table(header: list[str]) -> Table:
    table = Table(header[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header[1:]:
        table.add_column(title, justify="right", overflow="fold")
    return table


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}")
