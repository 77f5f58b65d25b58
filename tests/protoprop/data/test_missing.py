"""`data.missing: skip`."""

import json
import shutil

import pytest

from protoprop.data import check_dataset, encode_split, fingerprint, reopen_dataset, with_clean_test
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from tests.protoprop.data import builders
from tests.protoprop.data.reading import contents, opened
from tests.protoprop.data.test_commands import read_rows, refusal, run


@pytest.fixture(params=[builders.table_dataset, builders.split_table_dataset])
def root(request, tmp_path):
    return request.param(tmp_path / "mine")


def lose_one_of_each_side(dataset):
    for split in dataset.splits:
        split.path(0).unlink()
    return {split.files[0] for split in dataset.splits}


def test_only_the_rows_without_an_image_leave_the_split(root):
    whole = opened(root)
    lost = lose_one_of_each_side(whole)
    dataset = opened(root, missing="skip")
    assert contents(dataset) == [row for row in contents(whole) if row[0] not in lost]
    assert dataset.left_out == {"missing": 3}


def test_the_commands_name_the_option_and_count_what_it_skips(root, tmp_path):
    lose_one_of_each_side(opened(root))
    assert "--missing skip" in refusal("check", root)
    report = json.loads(run("check", root, "--json", "--missing", "skip").stdout)
    assert (report["errors"], report["left_out"]) == ([], {"missing": 3})
    assert "Left out 3 rows whose image is gone." in report["warnings"]
    printed = run("split", root, "--to", tmp_path / "split.csv", "--missing", "skip").stdout
    assert "Left out 3 rows" in printed and "could not be read" not in printed
    assert [row["split"] for row in read_rows(tmp_path / "split.csv")].count("unused") == 3


def test_a_stored_split_outlasts_a_file_that_returns_and_a_test_image_that_goes(root, tmp_path):
    config, kept = DataConfig(str(root), missing="skip"), shutil.copytree(root, tmp_path / "kept")
    lose_one_of_each_side(opened(root))
    begun = opened(root, missing="skip")
    stored = fingerprint(begun), encode_split(begun)
    shutil.copytree(kept, root, dirs_exist_ok=True)
    begun.test.path(0).unlink()
    again = reopen_dataset(config, *stored)
    assert contents(again) == contents(begun)
    tested = with_clean_test(again)
    assert (tested.test.files, tested.left_out) == (begun.test.files[1:], {"missing": 4})


def test_a_damaged_image_or_a_table_with_no_image_is_still_an_error(root):
    opened(root).train.path(0).write_text("no image")
    [error] = check_dataset(opened(root, missing="skip"), open_test=True).errors
    assert "1 image cannot be used" in error and "--missing" not in error
    for path in list(root.glob("*/*.png")):
        path.unlink()
    with pytest.raises(InputError, match="none of the images is there"):
        opened(root, missing="skip")
