"""Measure the rows that an automatic split leaves unused, and its stability as the table grows.

python benchmarks/split.py data/catalogue/labels.csv data/set-cards/labels.csv
"""

import argparse
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean

from protoprop.data.labels import SPLITS, UNSEEN_PAIRS, LabelRow, Labels
from protoprop.data.readers.layouts import read_labels
from protoprop.data.splits.automatic import split_labels
from protoprop.data.splits.leaks import duplicate_ids_by_file
from protoprop.settings import DataConfig


def earlier_tables(rows: list[LabelRow], seed: int) -> Iterator[tuple[str, list[LabelRow]]]:
    """Yield five sixths of the rows, chosen in three ways, each with the name of that way."""
    rng = random.Random(seed)
    groups = sorted({row.group_id or row.file for row in rows})
    yield "random rows", rng.sample(rows, len(rows) * 5 // 6)
    yield "first rows", rows[: len(rows) * 5 // 6]
    earlier_groups = set(rng.sample(groups, len(groups) * 5 // 6))
    yield "random groups", [row for row in rows if (row.group_id or row.file) in earlier_groups]


def measure(labels: Labels, config: DataConfig, ids_by_file: Mapping[str, str], seeds: int) -> None:
    """Print the splits' sizes, and where a smaller table's test images go in the whole one.

    Args:
        labels: The whole table.
        config: The data's keys, which say how to split.
        ids_by_file: Each file's duplicate id.
        seeds: The number of split seeds to average over.
    """
    moves: dict[str, list[tuple[float, float]]] = {}
    sizes: Counter[str] = Counter()
    for seed in range(seeds):
        config = replace(config, split_seed=seed)
        grown = split_labels(labels, config, ids_by_file).rows
        sizes.update(row.split for row in grown)
        split_by_file = {row.file: row.split for row in grown}
        for kind, rows in earlier_tables(labels.rows, seed):
            earlier = split_labels(replace(labels, rows=rows), config, ids_by_file).rows
            new_splits = [split_by_file[row.file] for row in earlier if row.split == "test"]
            test_share = new_splits.count("test") / len(new_splits)
            train_share = new_splits.count("train") / len(new_splits)
            moves.setdefault(kind, []).append((test_share, train_share))
    means = ", ".join(f"{sizes[name] / seeds:,.0f} {name}" for name in (*SPLITS, UNSEEN_PAIRS))
    unused = sizes[UNSEEN_PAIRS] / sizes.total()
    print(f"{labels.name}, {config.split_method}: {means}; {unused:.1%} of the rows are unused")
    for kind, shares in moves.items():
        stay, train = zip(*shares, strict=True)
        print(
            f"  from {kind}: {fmean(stay):.1%} stay (at least {min(stay):.1%}), "
            f"{fmean(train):.1%} train (at most {max(train):.1%})"
        )


def main() -> None:
    """Measure each table that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--method", default=DataConfig.split_method)
    parser.add_argument("--unseen-pairs", default=DataConfig.unseen_pairs)
    args = parser.parse_args()
    for table in args.tables:
        config = DataConfig(table, split_method=args.method, unseen_pairs=args.unseen_pairs)
        labels = read_labels(config)
        measure(labels, config, duplicate_ids_by_file(labels), args.seeds)


if __name__ == "__main__":
    main()
