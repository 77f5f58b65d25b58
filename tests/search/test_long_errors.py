"""A command cuts a long error short, and keeps the whole in a file."""

import json
import sys
from pathlib import Path

import pytest

from search.cli import main
from search.cli.long_errors import shortened
from tests.protoprop.data import builders


@pytest.fixture
def refused(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["protoprop"])
        with pytest.raises(SystemExit, match="2"):
            main(list(map(str, arguments)))
        return capsys.readouterr()

    return run


def whole(printed):
    assert len(printed.splitlines()) <= 21
    return Path(printed.splitlines()[-1].partition(" are in ")[2]).read_text(encoding="utf-8")


@pytest.mark.parametrize("count", [30, 70])
def test_missing_images_are_all_in_the_file_and_in_the_json(tmp_path, refused, count):
    lost = sorted(builders.table_dataset(tmp_path).glob("images/*"))[:count]
    for path in lost:
        path.unlink()
    out, err = refused("data", "check", tmp_path, "--json")
    assert lost[0].name in err and f"and {count - 5} more" in err and "--missing skip" in err
    assert whole(err) == "Error: {}\n".format("\n".join(json.loads(out)["errors"]))
    assert all(path.name in whole(err) for path in lost)


def test_a_long_list_of_bad_rows_hides_no_other_fault(tmp_path, refused):
    rows = [[f"{number}.png", "", "cube"] for number in range(300)] + [["a.png", "red", ""]]
    builders.write_csv(tmp_path / "labels.csv", ["image", "attribute", "object"], rows)
    err = refused("data", "check", tmp_path).err
    assert "also 299 more lines" in err and "labels.csv:302: the object is empty" in err
    assert whole(err).count("the attribute is empty") == 300


def test_a_line_for_each_file_is_cut_short_unless_no_file_can_hold_them(tmp_path, monkeypatch):
    message = "\n".join(f"{number}\udcff.png: unreadable" for number in range(200))
    assert "All 200 lines" in shortened(message)
    assert whole(shortened(message)).count("unreadable") == 200
    (tmp_path / "file").touch()
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path / "file" / "cache"))
    assert shortened(message) == message
