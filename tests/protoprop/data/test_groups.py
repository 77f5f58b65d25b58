"""Several attribute columns: reading them, and hiding pairs in each."""

import json
import random
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from protoprop.data import check_dataset, encode_split, fingerprint, reopen_dataset
from protoprop.data.labels import SPLITS, LabelRow, Labels, pairs_in
from protoprop.data.opening import write_split
from protoprop.data.readers.layouts import read_labels
from protoprop.data.splits.automatic import split_labels
from protoprop.data.splits.folds import pair_fold
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from tests.protoprop.data import builders
from tests.protoprop.data.builders import GROUPS
from tests.protoprop.data.reading import opened

TABLE = "image,colour,finish,object\n1.png,red; blue;,wet,cube\n2.png,blue,,cube\n3.png,,,ball\n"
PAIRS = [
    (("blue", "cube", "colour"), ("red", "cube", "colour"), ("wet", "cube", "finish")),
    (("blue", "cube", "colour"),),
    (),
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return builders.grouped_dataset(tmp_path_factory.mktemp("groups"))


def read(folder, text=TABLE, attribute="colour,finish", separator=";", name="labels.csv"):
    if text:
        (folder / name).write_text(text)
    config = DataConfig(str(folder / name), columns={"attribute": attribute}, separator=separator)
    return read_labels(config)


@pytest.mark.parametrize("attribute", ["colour,finish", "Colour, FINISH", ["colour", "finish"]])
def test_each_column_is_a_group_and_a_blank_is_unknown_there_alone(tmp_path, attribute):
    labels = read(tmp_path, attribute=attribute)
    assert labels.attribute_columns == ("colour", "finish")
    assert [row.pairs for row in labels.rows] == PAIRS and labels.rows[2].object == "ball"


def test_lists_in_json_and_parquet_are_several_values(tmp_path):
    columns = {"image": ["1.png", "2.png", "3.png"], "object": ["cube", "cube", "ball"]}
    table = pa.table(
        columns | {"colour": [["red", "blue"], ["blue"], []], "finish": ["wet", None, ""]}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    for name, text in ("a.parquet", ""), ("a.json", json.dumps(table.to_pylist())):
        assert [row.pairs for row in read(tmp_path, text, name=name).rows] == PAIRS
        with pytest.raises(InputError, match=r"several values.*data\.separator"):
            read(tmp_path, text, separator=None, name=name)


def test_a_header_with_a_comma_is_still_one_column(tmp_path):
    labels = read(tmp_path, 'image,"colour, main",object\n1.png,red,cube\n', "colour, main")
    assert labels.rows[0].pairs == (("red", "cube"),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attribute": "colour,Colour"}, "the column 'colour' twice"),
        ({"attribute": "colour,"}, "a column with no name"),
        ({"attribute": "colour,size"}, "no column 'size'"),
        ({"attribute": "colour,object"}, "cannot be named 'object'"),
        ({"attribute": "finish"}, "csv:3: the attribute is empty"),
        ({"separator": ""}, "separator cannot be empty"),
        ({"text": TABLE + "4.png,red,Wet,cube"}, "the finish 'Wet' differs only in letter case"),
        (
            {"text": "image,colour,finish,object\n1,a,x,o\n2,b,x,o\n3,a;b,x,o", "separator": None},
            r"csv:4: the colour 'a;b' holds several values.*data\.separator",
        ),
    ],
)
def test_a_mistake_in_the_columns_is_named(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, **options)


def test_a_group_with_no_value_and_data_with_no_columns_are_refused(root, tmp_path):
    lines = (root / "labels.csv").read_text().splitlines()
    (root / "more.csv").write_text(
        ",size\n".join(lines[:2]).removesuffix(",size") + ",\n".join(["", *lines[2:]])
    )
    with pytest.raises(InputError, match="the column 'size' has no value in any row"):
        opened(root / "more.csv", columns={"attribute": "colour,size"}, separator=";")
    with pytest.raises(InputError, match="has one for each image"):
        opened(builders.folder_dataset(tmp_path), columns=GROUPS)


def long_tailed_rows(seed, count=1500):
    chance, sizes = random.Random(seed), {"colour": 12, "gender": 3, "usage": 5}

    def value(size):
        return str(chance.choices(range(size), [1 / (n + 1) for n in range(size)])[0])

    rows = []
    for number in range(count):
        obj, pairs = value(10), []
        for name, size in sizes.items():
            values = {value(size) for _ in range(chance.choices([0, 1, 2], [1, 17, 2])[0])}
            pairs += [(each, obj, name) for each in sorted(values)]
        rows.append(
            LabelRow(f"{number}.png", obj, tuple(pairs), group_id=str(chance.randrange(3 * count)))
        )
    return rows, tuple(sizes)


@pytest.mark.parametrize("seed", range(8))
def test_a_split_hides_pairs_in_every_group_and_keeps_every_label_learnable(seed):
    rows, groups = long_tailed_rows(seed)
    labels = split_labels(
        Labels("mine", Path(), rows, attribute_columns=groups), DataConfig(split_seed=seed), {}
    )
    seen, val, test = (pairs_in(labels.rows, side) for side in SPLITS)
    for own in val - seen, test - seen, val & seen, test & seen:
        assert {pair[2] for pair in own} == set(groups)
    assert not (val & test) - seen, "the test's unseen pairs are its own"
    every, trained = (
        Counter(end for r in own for end in {r.object, *((p[0], p[2]) for p in r.pairs)})
        for own in (rows, [row for row in labels.rows if row.split == "train"])
    )
    assert min(trained[end] / images for end, images in every.items()) > 0.08
    assert 0.3 < sum(row.split == "train" for row in labels.rows) / len(rows) < 0.6


def test_groups_of_two_values_on_three_objects_each_hide_pairs():
    sizes = {"colour": 8, "material": 2, "size": 2}
    combinations = list(product("xyz", *(map(str, range(size)) for size in sizes.values())))
    rows = [
        LabelRow(
            f"{n}.png", obj, tuple((v, obj, name) for v, name in zip(values, sizes, strict=True))
        )
        for n, (obj, *values) in enumerate(combinations * 10)
    ]
    for seed in range(6):
        labels = Labels("mine", Path(), rows, attribute_columns=tuple(sizes))
        dataset = split_labels(labels, DataConfig(split_seed=seed), {}).to_dataset()
        for split in dataset.val, dataset.test:
            assert all(
                cells.has_seen_and_unseen
                for cells in dataset.vocabulary.labels_by_column(split.labels)
            )


def test_a_fold_hides_pairs_in_every_group_and_trains_on_no_image_of_one(root):
    dataset = opened(root / "labels.csv", columns=GROUPS, separator=";")
    for fold in (pair_fold(dataset, number) for number in range(4)):
        words = fold.vocabulary
        assert all(cells.has_seen_and_unseen for cells in words.labels_by_column(fold.val.labels))
        assert set(fold.train.labels[fold.train.labels >= 0]) == set(np.flatnonzero(words.seen))
        assert set(fold.train.files).isdisjoint(fold.val.files)


def test_a_split_is_written_reopened_and_checked_with_its_groups(root, tmp_path):
    config = DataConfig(str(root / "labels.csv"), columns=GROUPS, separator=";")
    written = write_split(config, tmp_path / "split.csv")
    again = opened(tmp_path / "split.csv", columns=GROUPS, separator=";")
    assert fingerprint(again) == fingerprint(written)
    assert (
        reopen_dataset(config, fingerprint(written), encode_split(written)).row_assignments
        == written.row_assignments
    )
    report = check_dataset(written, open_test=True).to_json()
    assert report["images"] == 384 and list(report["groups"]) == ["colour", "finish"]
    assert report["groups"]["finish"]["attributes"] == ["dull", "oily", "red", "wet"]
    assert 0 < report["images_kept_from_training"] < 384 - len(written.train)


def test_an_object_that_is_always_blank_in_a_group_may_have_any_of_its_values(tmp_path):
    labels = read(tmp_path)
    labels.rows = [row._replace(split="train") for row in labels.rows]
    dataset = labels.to_dataset()
    colour, finish = (group.vocabulary for group in dataset.vocabulary.columns)
    assert [finish.pair_name(p) for p in range(2)] == [("wet", "ball"), ("wet", "cube")]
    assert colour.seen.tolist() == [False, True, False, True]
    assert dataset.vocabulary.objects_of(dataset.train.labels).tolist() == [1, 1, 0]


def test_aoclevrs_material_and_size_are_groups_beside_its_published_split(tmp_path):
    plain = opened(builders.aoclevr_dataset(tmp_path))
    dataset = opened(tmp_path, columns={"attribute": "colour,material,size"})
    assert dataset.vocabulary.column_sizes == {"colour": 4, "material": 2, "size": 2}
    assert dataset.train.files == plain.train.files
    assert np.array_equal(dataset.vocabulary.columns[0].vocabulary.seen, plain.vocabulary.seen)
    assert not check_dataset(dataset, open_test=True).errors
    with pytest.raises(InputError, match="Name color and material, size or both"):
        opened(tmp_path, columns={"attribute": "colour,weight"})
