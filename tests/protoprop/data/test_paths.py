"""Images that are there are found, and no other image stands in for one that is not."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from protoprop.data import View, cached_images, check_dataset, fingerprint
from protoprop.data.opening import write_split
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from tests.protoprop.data import builders
from tests.protoprop.data.builders import PAIRS
from tests.protoprop.data.reading import contents, opened

NUMBERS = range(4 * len(PAIRS))


def dataset(root, written, stored="photos/café {n:03d}.png"):
    for n in NUMBERS:
        (path := root / stored.format(n=n, half=n % 2)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(n))
    rows = [(written.format(n=n, half=n % 2), *PAIRS[n % len(PAIRS)]) for n in NUMBERS]
    builders.write_csv(root / "labels.csv", ["image", "attribute", "object"], rows)
    return opened(root)


@pytest.mark.parametrize(
    "written",
    [
        "Photos/CAFÉ {n:03d}.PNG",
        "photos/cafe\u0301 {n:03d}.png",
        "photos/café {n:03d}",
        "café {n:03d}.png",
        "D:\\work\\photos\\café {n:03d}.png",
        "/content/drive/photos/café {n:03d}.png",
        "file:///Users/me/photos/caf%C3%A9%20{n:03d}.png",
        "https://bucket.invalid/photos/caf%C3%A9%20{n:03d}.png?token=a/b",
        "/data/upload/{half}/0a1b2c3d-café_{n:03d}.png",
        "/data/local-files/?d=photos%5Ccaf%C3%A9%20{n:03d}.png",
    ],
)
def test_paths_as_other_tools_spell_them_read_like_clean_ones(tmp_path, written):
    expected = contents(dataset(tmp_path, "photos/café {n:03d}.png"))
    found = dataset(tmp_path, written)
    assert contents(found) == expected
    assert found.warnings[0].startswith("Found 48 images under other paths")


def test_numbers_that_a_spreadsheet_changed_are_found(tmp_path):
    found = dataset(tmp_path, "{n}.0", "batch/{n:04d}.jpg")
    assert all((tmp_path / file).exists() for file, *_ in contents(found))


def test_a_path_that_two_images_fit_is_refused(tmp_path):
    dataset(tmp_path, "{n}.png", "masks/{n}.png")
    with pytest.raises(InputError, match=r"fits 48 paths, such as 0.png \(masks/0.png, photos/0"):
        dataset(tmp_path, "{n}.png", "photos/{n}.png")


@pytest.mark.parametrize(
    ("written", "stored", "namesake"),
    [
        ("{n}.png", "{n}.png", "masks/0.png"),
        ("a/{n}.png", "a/{n}.png", "a/0.jpg"),
        ("a{half}/{n}.png", "a{half}/{n}.png", "a1/0.png"),
        ("/old/a{half}/{n}.png", "a{half}/{n}.png", "a1/0.png"),
        ("{n}.jpg", "photos/{n}.jpg", "masks/0.png"),
        ("{n}.png", "photos/{n}.png", "masks/0.png"),
        ("{n}", "photos/{n}.jpg", "photos/0.png"),
        ("C:/shop/photos/{n}.jpg", "photos/{n}.jpg", "photos/0.png"),
        ("C:/shop/photos/{n}.jpg", "photos/{n}.jpg", "0.jpg"),
    ],
)
def test_an_image_that_is_gone_is_not_replaced_by_a_namesake(tmp_path, written, stored, namesake):
    dataset(tmp_path, written, stored)
    (tmp_path / namesake).parent.mkdir(exist_ok=True)
    (tmp_path / stored.format(n=0, half=0)).rename(tmp_path / namesake)
    files = [file for file, *_ in contents(opened(tmp_path))]
    assert [file for file in files if not (tmp_path / file).exists()] == [
        written.format(n=0, half=0)
    ]


def test_a_folder_that_is_gone_is_not_replaced_by_another(tmp_path):
    found = dataset(tmp_path, "photos/{n}.png", "masks/{n}.png")
    assert all(file.startswith("photos/") for file, *_ in contents(found))


def test_names_are_found_in_folders_named_after_their_labels(tmp_path):
    rows = [(f"{n}.png", *pair) for n, pair in enumerate(PAIRS * 4)]
    for name, *pair in rows:
        builders.write_image(tmp_path / "photos" / "_".join(pair) / name, pair)
    builders.write_csv(tmp_path / "labels.csv", ["image", "attribute", "object"], rows)
    assert check_dataset(opened(tmp_path), open_test=True).errors == []


def test_images_that_are_not_there_get_one_line_with_the_remedy(tmp_path):
    [error] = check_dataset(dataset(tmp_path, "https://a.invalid/{n}"), open_test=True).errors
    assert (
        "48 of 48 images are not there" in error
        and "not fetched" in error
        and error.count("\n") == 48
    )


def test_names_that_are_not_utf8_are_read_and_can_be_printed(tmp_path):
    pairs = [(color.replace("green", os.fsdecode(b"gr\xfcn")), shape) for color, shape in PAIRS]
    root = tmp_path / os.fsdecode(b"caf\xe9")
    for pair, number in [(pair, number) for pair in pairs for number in range(3)]:
        name = os.fsdecode(b"\xe9t\xe9 %d.png" % number)
        builders.write_image(tmp_path / "a.png", (str(number), ascii(pair)))
        os.renames(tmp_path / "a.png", root / "_".join(pair) / name)
    found = opened(root, encoding="cp1252")
    assert "grün" in found.vocabulary.attributes
    assert len(cached_images(found.train, View(16, "pad")).pixels) == len(found.train)
    found.val.path(0).write_text("damaged")
    report = check_dataset(found, open_test=True)
    assert b"\\udce9t\\udce9" in " ".join([found.name, *report.errors, *report.warnings]).encode()
    with pytest.raises(InputError, match="not UTF-8"):
        write_split(DataConfig(root=str(root), encoding="cp1252"), tmp_path / "split.csv")


def test_a_table_finds_file_names_that_are_not_utf8(tmp_path):
    dataset(tmp_path, "café {n}.png", os.fsdecode(b"caf\xe9 {n}.png"))
    assert opened(tmp_path, encoding="cp1252").train.path(0).exists()


@pytest.fixture
def as_a_user(monkeypatch):
    """A folder, and a way to go on without root's right to ignore permissions."""
    folder, user = Path(tempfile.mkdtemp()), os.geteuid()
    folder.chmod(0o777)
    yield (
        folder,
        lambda: (
            monkeypatch.setenv("PROTOPROP_CACHE", str(folder / "cache")),
            os.seteuid(user or 65534),
        ),
    )
    os.seteuid(user)
    for below, names, _ in os.walk(folder):
        for name in names:
            Path(below, name).chmod(0o700)
    shutil.rmtree(folder)


def test_read_only_data_is_read_and_what_cannot_be_read_is_named(as_a_user):
    folder, drop_root = as_a_user
    root = builders.folder_dataset(folder / "mine")
    expected = check_dataset(opened(root), open_test=True).fingerprint
    (folder / "packed").mkdir()
    shutil.make_archive(folder / "packed" / "mine", "zip", root)
    fingerprint(opened(folder / "packed"))
    builders.folder_dataset(root, [("pink", "cube")])
    for path in (root, *root.iterdir(), folder / "packed"):
        path.chmod(0o000 if path.name == "pink_cube" else 0o555)
    drop_root()
    report = check_dataset(opened(root), open_test=True)
    assert (report.fingerprint, report.errors) == (expected, [])
    assert "pink_cube/ (a folder that cannot be read)" in report.warnings[0]
    assert len(opened(folder / "packed").train) == len(report.dataset.train)
    with pytest.raises(InputError, match="Permission denied"):
        opened(root / "pink_cube")
    with pytest.raises(InputError, match="cannot be written"):
        write_split(DataConfig(root=str(root)), root / "split.csv")


@pytest.mark.slow
def test_ray_can_send_a_command_line_that_is_not_utf8():
    code = (
        "from search.cluster.ray_internals import connecting, utils\n"
        "with connecting(): print(utils.get_entrypoint_name().encode()[-9:])"
    )
    assert b"udce9" in subprocess.check_output([sys.executable, "-c", code, b"caf\xe9"])


def test_a_folder_with_the_same_digits_does_not_stand_in(tmp_path):
    found = dataset(tmp_path, "1-11/{n}.png", stored="11-1/{n}.png")
    assert all(file.startswith("1-11/") for file in found.train.files)
