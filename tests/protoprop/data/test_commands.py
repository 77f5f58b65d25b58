import csv
import json
import shutil

import pytest
from typer.testing import CliRunner

from protoprop.data import fingerprint
from protoprop.support.errors import InputError
from search.cli.data import app
from tests.protoprop.data import builders
from tests.protoprop.data.reading import opened


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def refusal(*arguments):
    error = run(*arguments).exception
    assert isinstance(error, InputError)
    return str(error)


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_check_prints_counts_and_the_grid_with_labels_as_text(tmp_path):
    pairs = [(color.replace("red", "[red]"), shape) for color, shape in builders.PAIRS]
    result = run("check", builders.table_dataset(tmp_path / "mine", pairs))
    assert result.exit_code == 0
    assert "mine: 72 images, 4 attributes, 3 objects, 12 pairs (8 seen, 4 unseen)" in result.stdout
    [row] = [line.split() for line in result.stdout.splitlines() if line.startswith("[red]")]
    assert {"4/1/1"} < set(row[1:]) <= {"4/1/1", "-/6/0", "-/0/6"}


def test_check_still_prints_its_json_when_it_fails(tmp_path):
    root = builders.aoclevr_dataset(tmp_path, variant="UV", code="2001")
    choice = ("--variant", "UV", "--split", "2:8", "--split-id", 1)
    missing = opened(root, variant="UV", split="2:8", split_id=1).test.path(0)
    missing.unlink()
    result = run("check", root, "--json", *choice)
    assert json.loads(result.stdout)["errors"] == [str(result.exception)]
    assert missing.name in str(result.exception)


@pytest.mark.parametrize(
    ("flag", "value", "remedy"),
    [
        ("--column", "atribute=x", "Did you mean 'attribute'?"),
        ("--column", "finish", "attribute=finish"),
        ("--unseen", "40", "1 or less"),
        ("--seed", "-1", "0 or more"),
        ("--encoding", "ansi-ish", "cp1251"),
        ("--variant", "XY", "VT, UV"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flag, value, remedy):
    message = refusal("check", builders.table_dataset(tmp_path, per_pair=1), flag, value)
    assert message.startswith(f"{flag}: ")
    assert remedy in message


@pytest.mark.parametrize("place", ["mine/split.csv", "elsewhere/deep/split.csv"])
def test_a_written_split_is_the_automatic_one_and_keeps_every_row(tmp_path, place):
    root = builders.table_dataset(tmp_path / "mine", per_pair=10, group_size=3)
    target, automatic = tmp_path / place, fingerprint(opened(root, split_seed=3))
    assert run("split", root / "labels.csv", "--to", target, "--seed", 3).exit_code == 0
    assert fingerprint(opened(target)) == automatic
    written, given = read_rows(target), read_rows(root / "labels.csv")
    assert [row["group"] for row in written] == [row["group"] for row in given]
    assert {row["split"] for row in written} == {"train", "val", "test", "unused"}


def test_split_keeps_a_column_that_was_passed_over(tmp_path):
    table = builders.split_table_dataset(tmp_path) / "labels.csv"
    table.write_text(table.read_text().replace(",train", ",indoors"))
    run("split", table, "--to", tmp_path / "new.csv", "--column", "split=")
    assert "indoors" in opened(tmp_path / "new.csv").train.extras["original split"]


def test_split_replaces_another_file_only_when_forced(tmp_path):
    command = ("split", builders.table_dataset(tmp_path), "--to", tmp_path / "split.csv")
    assert [run(*command).exit_code for _ in range(2)] == [0, 0]
    first = read_rows(tmp_path / "split.csv")
    assert "--force" in refusal(*command, "--seed", 1)
    assert read_rows(tmp_path / "split.csv") == first
    run(*command, "--seed", 1, "--force")
    assert read_rows(tmp_path / "split.csv") != first


def test_split_writes_no_path_into_the_cache(tmp_path):
    folder = builders.folder_dataset(tmp_path / "mine")
    archive = shutil.make_archive(folder, "zip", folder)
    assert "Unpack them" in refusal("split", archive, "--to", tmp_path / "split.csv")
