import random
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from protoprop.compat import RELEASED_DEFAULTS
from protoprop.data import fingerprint
from protoprop.data.labels import SPLITS, LabelRow, Labels
from protoprop.data.splits.automatic import SHARED_PAIRS_WARNING, split_labels
from protoprop.settings import DataConfig
from protoprop.support.errors import InputError
from tests.protoprop.data import builders
from tests.protoprop.data.reading import opened

GRID = list(product("abcdef", "abcde"))
AS_RELEASED = {key: RELEASED_DEFAULTS["data"][key] for key in ("split_method", "unseen_pairs")}


def make_rows(pairs=GRID, per_pair=20, group=lambda number: ""):
    listed = enumerate(pairs * per_pair)
    return [
        LabelRow.from_pair(f"{number}.png", pair, group_id=group(number)) for number, pair in listed
    ]


def split(rows, digests=None, **config):
    return split_labels(Labels("mine", Path(), rows), DataConfig(**config), digests or {})


def pairs_in(labels, side):
    return {row.pair for row in labels.rows if row.split == side}


@pytest.mark.parametrize("seed", range(24))
def test_a_split_trains_every_primitive_and_leaks_nothing(seed):
    chance = random.Random(seed)
    pairs = chance.sample(GRID, chance.randint(16, 30))
    groups = chance.choice([40, 150, 10**6])
    rows = make_rows(pairs, chance.randint(8, 20), lambda _: str(chance.randrange(groups)))
    digests = {row.file: "twins" for row in chance.sample(rows, 3)}
    mode = ("same", "different")[seed % 2]
    labels = split(rows, digests, split_seed=seed, unseen_pairs=mode)

    seen, val, test = (pairs_in(labels, side) for side in ("train", "val", "test"))
    assert {p for pair in seen for p in enumerate(pair)} == {p for x in pairs for p in enumerate(x)}
    assert all((val & seen, val - seen, test & seen, test - seen))
    assert bool((val & test) - seen) == (mode == "same")
    sides = defaultdict(set)
    for row in labels.rows:
        for tie in (row.group_id, digests.get(row.file, row.file)):
            sides[tie] |= {row.split} & set(SPLITS)
    assert max(map(len, sides.values())) == 1
    assert [row._replace(split="") for row in labels.rows] == rows


@pytest.mark.parametrize("seed", range(8))
def test_the_test_stays_when_a_long_tailed_table_grows_by_a_fifth(seed):
    chance, rows = random.Random(seed), []
    for number, pair in enumerate(chance.sample(list(product("abcdefghijkl", repeat=2)), 100)):
        size = 8 + int(chance.expovariate(1 / 12))
        groups = [f"{number}-{chance.randrange(size)}" for _ in range(size)]
        rows += [
            LabelRow.from_pair(f"{number}/{n}.png", pair, group_id=group)
            for n, group in enumerate(groups)
        ]
    rows.sort(key=lambda row: row.pair)  # so that the last sixth brings pairs and attributes
    count = len(rows) * 5 // 6
    now = {row.file: row.split for row in split(rows, split_seed=seed).rows}
    for earlier in (rows[:count], chance.sample(rows, count)):
        before = split(earlier, split_seed=seed).rows
        went = Counter(now[row.file] for row in before if row.split == "test")
        assert went["test"] >= 0.9 * went.total() > 0
        assert went["train"] < 0.02 * went.total()


@pytest.mark.parametrize("seed", range(8))
def test_the_shares_are_about_those_asked_and_a_small_pair_is_on_every_side(seed):
    for per_pair in (3, 6, 40):
        dataset = split(make_rows(per_pair=per_pair), split_seed=seed).to_dataset()
        seen = dataset.vocabulary.seen
        counts = np.array(
            [np.bincount(side.labels.ravel(), minlength=30) for side in dataset.splits]
        )
        assert 9 <= (~seen).sum() <= 15
        assert counts[:, seen].all()
        assert (counts[:, ~seen].max(axis=0) == per_pair).all()
    assert counts[:, seen].mean(axis=1) / 40 == pytest.approx([0.7, 0.15, 0.15], abs=0.04)


def test_one_unseen_pair_is_shared_with_a_warning():
    labels = split(make_rows(list(product("ab", "xy"))), unseen=0.25)
    [unseen] = pairs_in(labels, "test") - pairs_in(labels, "train")
    assert unseen in pairs_in(labels, "val")
    assert labels.warnings == [SHARED_PAIRS_WARNING]


def test_the_balanced_method_meets_every_share_exactly():
    dataset = split(make_rows(), **AS_RELEASED).to_dataset()
    assert (~dataset.vocabulary.seen).sum() == 12
    for index, seen in enumerate(dataset.vocabulary.seen):
        counts = [(side.labels == index).sum() for side in dataset.splits]
        assert counts == ([14, 3, 3] if seen else [0, 10, 10])


def test_a_split_follows_the_seed_and_not_the_order_of_rows():
    rows = make_rows(group=lambda number: str(number // 7))
    assert set(split(rows).rows) == set(split(rows[::-1]).rows)
    assert pairs_in(split(rows), "train") != pairs_in(split(rows, split_seed=1), "train")


def test_three_large_groups_are_enough():
    labels = split(make_rows(per_pair=30, group=lambda number: str(number // 300)), unseen=0.4)
    unseen = len(GRID) - len(pairs_in(labels, "train"))
    assert len({(row.group_id, row.split) for row in labels.rows if row.split in SPLITS}) == 3
    assert labels.to_dataset().left_out == {"unseen_pairs": 20 * unseen}
    assert not labels.warnings


def lopsided(seed):
    """A sparse grid with a long tail, often one huge pair, and groups of one of three kinds."""
    chance = random.Random(seed)
    grid = list(product("abcdefgh"[: chance.randint(3, 8)], "stuvwxyz"[: chance.randint(3, 8)]))
    pairs = chance.sample(grid, round(len(grid) * chance.uniform(0.6, 1)))
    sizes = {pair: 6 + int(chance.paretovariate(1.2)) for pair in pairs}
    if seed % 2:
        sizes[pairs[0]] = 9 * sum(sizes.values())
    groups = [
        lambda pair, number: "",
        lambda pair, number: f"{pair[1]} {number % 6}",  # one thing, seen with each attribute
        lambda pair, number: str(chance.randrange(sum(sizes.values()) // 2)),
    ][seed % 3]
    return [
        LabelRow.from_pair(f"{pair} {number}.png", pair, group_id=groups(pair, number))
        for pair, size in sizes.items()
        for number in range(size)
    ]


def linked_parts(pairs):
    parts = []
    for attribute, obj in pairs:
        touched = [part for part in parts if part & {attribute, obj}]
        parts = [part for part in parts if part not in touched]
        parts.append({attribute, obj}.union(*touched))
    return sorted(map(sorted, parts))


@pytest.mark.parametrize("seed", range(90))
def test_a_lopsided_table_gets_a_split_that_is_fit_to_learn_from_and_to_judge_by(seed):
    rows = lopsided(seed)
    pairs = {row.pair for row in rows}
    primitives = {primitive for pair in pairs for primitive in pair}
    if len(pairs) == len(primitives) - len(linked_parts(pairs)):  # no pair can be spared
        with pytest.raises(InputError, match="cannot be split"):
            split(rows, split_seed=seed)
        return
    labels = split(rows, split_seed=seed)
    seen, val, test = (pairs_in(labels, side) for side in SPLITS)
    assert linked_parts(seen) == linked_parts(pairs)
    assert sum(row.pair not in seen for row in rows) <= 0.6 * len(rows)
    assert sum(row.split == "train" for row in labels.rows) >= 0.25 * len(rows)
    for primitive in primitives:
        own = [row.pair in seen for row in rows if primitive in row.pair]
        assert sum(own) >= 0.1 * len(own)
    assert all((val & seen, val - seen, test & seen, test - seen))
    for side, others in ("val", test), ("test", val):
        shown = {primitive for pair in others for primitive in pair}
        shared = [shown.issuperset(row.pair) for row in labels.rows if row.split == side]
        assert sum(shared) >= 2 / 3 * len(shared)


def test_wide_groups_get_fewer_unseen_pairs_so_that_few_rows_are_unused():
    rows = make_rows(per_pair=40, group=lambda number: f"{number // 30} {number % 5}")
    labels, asked = split(rows), split(rows, unseen=0.4)
    unused = [each.to_dataset().left_out["unseen_pairs"] / len(rows) for each in (labels, asked)]
    assert unused[0] <= 0.15 < unused[1]
    assert "unseen, not 40%" in labels.warnings[0] and not asked.warnings
    for side in SPLITS:
        assert {obj for _, obj in pairs_in(labels, side)} == set("abcde")


def test_moving_the_files_or_changing_a_headers_case_moves_no_image(tmp_path):
    table = builders.grouped_dataset(tmp_path / "first") / "labels.csv"
    config = {"columns": builders.GROUPS, "separator": ";"}
    before = opened(table, **config)
    header, rows = table.read_text().split("\n", 1)
    (table.parent / "images").rename(table.parent / "photos")
    table.write_text(f"{header.upper()}\n{rows.replace('images/', 'photos/')}")
    assert opened(table, **config).row_assignments == before.row_assignments


def test_too_high_a_share_of_unseen_pairs_is_lowered_and_said():
    assert "of 30 pairs are unseen, not 95%" in split(make_rows(), unseen=0.95).warnings[0]


@pytest.mark.parametrize(
    "rows",
    [make_rows([("a", "x"), ("b", "y")]), make_rows(per_pair=1), make_rows(group=lambda _: "one")],
)
def test_data_that_cannot_be_split_is_refused(rows):
    with pytest.raises(InputError, match="mine: cannot be split"):
        split(rows)


def test_the_split_that_results_were_recorded_on_does_not_move(shared_data):
    dataset = opened(shared_data / "set-cards", copies="identical", **AS_RELEASED)
    assert [len(side) for side in dataset.splits] == [1432, 598, 593]
    assert fingerprint(dataset) == "e9e627b90db13131"
