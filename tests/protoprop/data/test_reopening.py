"""A stored run keeps the split that it had."""

import shutil
from dataclasses import replace

import pytest

from protoprop.data import encode_split, fingerprint, reopen_dataset, with_clean_test
from protoprop.data.labels import LabelRow, Labels
from protoprop.data.readers.layouts import read_labels
from protoprop.data.splits.automatic import split_labels
from protoprop.model.known_images import KnownImages
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from tests.protoprop.data import builders
from tests.protoprop.data.reading import contents, opened


@pytest.fixture
def doubled(tmp_path):
    """Each image under two names."""
    root = builders.folder_dataset(tmp_path / "mine", per_pair=5)
    for path in list(root.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} again"))
    return DataConfig(root=str(root))


def photographs(split):
    return {file.replace(" again", "") for file in split.files}


def test_stored_rows_keep_a_split_that_would_now_be_made_otherwise(doubled):
    first = opened(doubled.root)
    builders.write_image(first.test.path(0), builders.PAIRS[0], salt="replaced")
    shutil.copy(first.train.path(0), first.test.path(1))
    assert contents(opened(doubled.root)) != contents(first)
    assert contents(reopen_dataset(doubled, fingerprint(first), encode_split(first))) == contents(
        first
    )
    with pytest.raises(InputError, match="damaged"):
        reopen_dataset(doubled, fingerprint(first), encode_split(first)[:-3])


def test_a_run_without_rows_gets_its_own_split_and_a_test_without_copies(doubled):
    today, old = opened(doubled.root), split_labels(read_labels(doubled), doubled, {}).to_dataset()
    for dataset in (today, old):
        assert contents(reopen_dataset(doubled, fingerprint(dataset), None)) == contents(dataset)
    assert contents(reopen_dataset(doubled, "of other data", None)) == contents(today)

    assert with_clean_test(today) is today
    clean, met = with_clean_test(old), photographs(old.train) | photographs(old.val)
    assert photographs(clean.test) == photographs(old.test) - met != photographs(old.test)
    assert clean.left_out == {"test": len(old.test) - len(clean.test)}


def test_a_stored_test_loses_the_images_of_a_training_group_that_is_spelt_otherwise(doubled):
    dataset = opened(doubled.root)
    train = replace(dataset.train, group_ids=("017",) * len(dataset.train))
    test = replace(dataset.test, group_ids=("17.0", *["18"] * (len(dataset.test) - 1)))
    clean = with_clean_test(replace(dataset, train=train, test=test))
    assert clean.test.files == test.files[1:]


def test_an_image_is_known_by_the_split_that_holds_it(doubled, tmp_path):
    dataset = opened(doubled.root)
    for split in dataset.splits:
        shutil.copy(split.path(0), tmp_path / f"{split.name}.png")
    builders.write_image(tmp_path / "new.png", builders.PAIRS[0])
    files = ["test.png", "new.png", "train.png", "gone.png", "val.png"]
    labels = Labels(
        "new", tmp_path, [LabelRow.from_pair(file, builders.PAIRS[0]) for file in files]
    )
    assert KnownImages.of(dataset).splits_of(labels) == ["test", "", "train", "", "val"]
