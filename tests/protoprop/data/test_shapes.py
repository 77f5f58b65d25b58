import hashlib
import os
import subprocess
import sys

import pytest

from protoprop.data import View, cached_images, check_dataset, load_image
from protoprop.data.splits.automatic import SHARED_PAIRS_WARNING
from protoprop.settings import BUILTIN_ROOT
from protoprop.support.errors import InputError
from tests.protoprop.data.reading import opened

DRAW = """
from protoprop.data import fingerprint
from tests.protoprop.data.reading import opened
print(fingerprint(opened("builtin:shapes", images_per_pair=2)))
"""


def shapes(images_per_pair=2, **config):
    return opened(BUILTIN_ROOT, images_per_pair=images_per_pair, **config)


def test_the_pictures_that_results_were_recorded_on_do_not_change():
    pixels = cached_images(shapes(unseen_pairs="same").val, View(64, "stretch")).pixels
    assert hashlib.sha256(pixels).hexdigest()[:16] == "1e2fed2fa5c906dd"


@pytest.mark.parametrize(("split", "unseen"), [("2:8", 5), ("4:6", 10), ("6:4", 14), ("7:3", 16)])
def test_every_ratio_trains_every_colour_and_shape(split, unseen):
    dataset = shapes(split=split)
    report = check_dataset(dataset, open_test=False)
    assert (dataset.name, (~dataset.vocabulary.seen).sum()) == ("built-in shapes", unseen)
    assert report.errors == []
    assert [warning[:13] for warning in report.warnings] == ["Only 16 of 24"] * (split == "7:3")


@pytest.mark.parametrize(
    ("config", "shared", "warned"),
    [
        ({}, 0, False),
        ({"split": "1:24"}, 1, True),
        ({"unseen_pairs": "same"}, 10, False),
        ({"split_method": "balanced"}, 10, False),
    ],
)
def test_the_test_has_unseen_pairs_of_its_own_if_there_are_enough(config, shared, warned):
    dataset = shapes(**config)
    train, val, test = (set(split.labels.flat) for split in dataset.splits)
    assert val - train and test - train
    assert len((val & test) - train) == shared
    assert dataset.warnings == (SHARED_PAIRS_WARNING,) * warned


def test_more_training_images_leave_validation_and_test_alone():
    small, large = shapes(2), shapes(3)
    assert (len(small.train), len(large.train), len(large.val)) == (28, 42, 760)
    assert (small.val.files, small.test.files) == (large.val.files, large.test.files)
    assert set(large.val.extras["size"]) == {"small", "large"}
    assert set(large.val.extras["material"]) == {"rubber", "metal"}


def test_a_lost_picture_is_drawn_again():
    path, view = shapes().train.path(0), View(64, "stretch")
    before = load_image(path, view)
    path.write_bytes(b"")
    assert (load_image(shapes().train.path(0), view) == before).all()


def test_two_processes_can_draw_at_once(tmp_path):
    options = {"env": os.environ | {"PROTOPROP_CACHE": str(tmp_path)}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", DRAW], **options) for _ in range(2)]
    printed = {process.communicate()[0].decode().strip() for process in processes}
    assert printed == {check_dataset(shapes(), open_test=False).fingerprint}


def test_a_split_that_is_no_ratio_is_refused():
    with pytest.raises(InputError, match="such as 4:6"):
        shapes(split="246")
