import numpy as np
import pytest

from protoprop.data import open_dataset
from protoprop.data.splits.folds import (
    image_folds,
    merge_validation_into_training,
    pair_fold,
    supports_pair_folds,
)
from protoprop.settings import DataConfig
from tests.protoprop.data import builders

GRID = [(f"a{a}", f"o{o}") for a in range(6) for o in range(6)]


@pytest.fixture(scope="module", params=[None, 3])
def dataset(request, tmp_path_factory):
    root = builders.table_dataset(tmp_path_factory.mktemp("data"), GRID, 12, 8, request.param)
    return open_dataset(DataConfig(str(root), unseen=0.2))


def test_a_fold_hides_pairs_whole_and_keeps_every_label_and_group(dataset):
    words = dataset.vocabulary
    assert supports_pair_folds(dataset)
    for fold in (pair_fold(dataset, number) for number in range(12)):
        train, val, seen = fold.train, fold.val, fold.vocabulary.seen
        assert set(train.labels.flat) == set(np.flatnonzero(seen)) < set(np.flatnonzero(words.seen))
        assert set(seen[val.labels].flat) == {True, False}
        for end in 0, 1:
            assert set(words.pairs[seen, end]) == set(words.pairs[words.seen, end])
        assert set(train.files).isdisjoint(val.files) and set(train.group_ids).isdisjoint(
            val.group_ids
        )
        assert np.array_equal(val.candidate, words.seen), "validation's and test's pairs stay out"
        for part in train, val:
            whole, rows = part.selected_from
            assert whole is dataset.train and tuple(whole.files[row] for row in rows) == part.files


def test_five_folds_hide_each_pair_and_the_next_five_hide_them_otherwise(dataset):
    hidden = [dataset.vocabulary.seen & ~pair_fold(dataset, k).vocabulary.seen for k in range(10)]
    assert np.array_equal(np.any(hidden[:5], axis=0), dataset.vocabulary.seen)
    assert len({mask.tobytes() for mask in hidden}) == 10


def test_image_folds_hold_out_each_labelled_image_once_and_no_test_image(dataset):
    folds = image_folds(merge_validation_into_training(dataset), 4)
    held = sorted(file for fold in folds for file in fold.val.files)
    assert held == sorted(dataset.train.files + dataset.val.files)
    assert all((set(f.train.group_ids) - {""}).isdisjoint(f.val.group_ids) for f in folds)


def test_data_that_cannot_spare_a_pair_has_no_folds(tmp_path):
    pairs = [("a", "x"), ("b", "y")]
    lists = {"train": pairs, "val": [*pairs, ("a", "y")], "test": [*pairs, ("b", "x")]}
    root = builders.split_table_dataset(tmp_path, lists, per_pair=4)
    assert not supports_pair_folds(open_dataset(DataConfig(str(root))))
