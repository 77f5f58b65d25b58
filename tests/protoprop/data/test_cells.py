"""Cells as R, PostgreSQL, NumPy and spreadsheets write them."""

import csv
import shutil

import pytest

from protoprop.data.opening import open_all_for_training, write_split
from protoprop.data.readers.layouts import read_labels
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from protoprop.support.tables import write_table
from tests.protoprop.data import builders
from tests.protoprop.data.reading import contents, opened

TWO_COLUMNS = {"attribute": ["colour", "finish"]}


def read(tmp_path, text, **keys):
    (path := tmp_path / "labels.csv").write_text(text)
    return read_labels(DataConfig(str(path), **keys))


def values(labels):
    return [sorted(pair[0] for pair in row.pairs) for row in labels.rows]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["{green}", '{"dark red",blue}'], [["green"], ["blue", "dark red"]]),
        (["[0]", "[0 2]", "[ 1 10]"], [["0"], ["0", "2"], ["1", "10"]]),
        (["[0]", "[0, 2]"], [["0"], ["0", "2"]]),
        (["[red]", "blue"], [["[red]"], ["blue"]]),
    ],
)
def test_lists_without_quotes_give_their_values(tmp_path, cells, expected):
    rows = [(f"{number}.png", cell, "cube") for number, cell in enumerate(cells)]
    builders.write_csv(path := tmp_path / "labels.csv", ["image", "attribute", "object"], rows)
    assert values(read_labels(DataConfig(str(path), separator=";"))) == expected


def test_na_is_unknown_among_several_columns_unless_it_stands_among_codes(tmp_path):
    table = "image,colour,finish,object,group\na.png,red,NA,cube,NA\nb.png,red,{},cube,7\n"
    labels = read(tmp_path, table.format("matt"), columns=TWO_COLUMNS)
    assert values(labels) == [["red"], ["matt", "red"]] and "NA (1 row)" in labels.warnings[0]
    assert [row.group_id for row in labels.rows] == ["", "7"]
    assert values(read(tmp_path, table.format("EU"), columns=TWO_COLUMNS))[0] == ["NA", "red"]
    as_stored = read(tmp_path, table.format("matt"), columns=TWO_COLUMNS, cells="text")
    assert values(as_stored)[0] == ["NA", "red"]


def test_a_bare_na_among_quoted_text_is_no_label(tmp_path):
    with pytest.raises(InputError, match="csv:3: the attribute is empty"):
        read(tmp_path, '"image","attribute","object"\n"a.png","red","cube"\n"b.png",NA,"cube"\n')


def test_a_column_that_is_named_like_one_of_the_answers_is_refused(tmp_path):
    table = "image,rust,rust_probability,object\na.png,yes,low,pipe\n"
    with pytest.raises(InputError, match="'rust_probability' is named like"):
        read(tmp_path, table, columns={"attribute": ["rust", "rust_probability"]})


def test_a_written_split_holds_no_formula_and_reads_back_as_it_was(tmp_path):
    pairs = [(a, o) for a in ("+ve", "-ve", "=ref", "-5") for o in ("@home", "cube", "=1+1")]
    config = DataConfig(str(builders.table_dataset(tmp_path, pairs)))
    written = write_split(config, tmp_path / "split.csv")
    with (tmp_path / "split.csv").open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} == {"-5"}
    assert contents(opened(tmp_path / "split.csv")) == contents(written)


def test_a_table_of_answers_holds_no_formula_and_may_replace_itself(tmp_path):
    columns, row = {"image": str, "=kind": str}, {"image": "=1+1.png", "=kind": "+ve"}
    for _ in range(2):
        write_table(tmp_path / "answers.csv", columns, [row])
    assert (tmp_path / "answers.csv").read_text().split() == ["image,'=kind", "./=1+1.png,'+ve"]


def test_a_refit_takes_the_rows_that_our_split_left_out_and_not_those_that_the_user_did(tmp_path):
    root = builders.table_dataset(tmp_path, per_pair=12, group_size=4)
    written = write_split(DataConfig(str(root)), table := tmp_path / "split.csv")
    table.write_text(table.read_text().replace(",train,", ",unused,", 1))
    assert written.left_out["unseen_pairs"] > 0
    assert (
        len(open_all_for_training(DataConfig(str(table))).train) == len(written.row_assignments) - 1
    )


@pytest.mark.parametrize("given", ["download", "download/photos.zip"])
def test_split_lists_beside_an_archive_are_used(tmp_path, given):
    stated = opened(builders.split_table_dataset(tmp_path / "data"))
    rows = [row[:3] for row in contents(stated)]
    builders.write_csv(tmp_path / "data" / "labels.csv", ["image", "attribute", "object"], rows)
    shutil.make_archive(tmp_path / "download" / "photos", "zip", tmp_path / "data")
    for split in stated.splits:
        (tmp_path / "download" / f"{split.name}.txt").write_text("\n".join(split.files))
    found = opened(tmp_path / given)
    assert list(map(len, found.splits)) == list(map(len, stated.splits))
    assert found.vocabulary.attributes == stated.vocabulary.attributes
