"""How many rows a made split leaves unused, and how much of its test stays as its table grows.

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
    """Five sixths of the rows, chosen in three ways."""
    chance, groups = random.Random(seed), sorted({row.group_id or row.file for row in rows})
    yield "random rows", chance.sample(rows, len(rows) * 5 // 6)
    yield "first rows", rows[: len(rows) * 5 // 6]
    kept = set(chance.sample(groups, len(groups) * 5 // 6))
    yield "random groups", [row for row in rows if (row.group_id or row.file) in kept]


def measure(labels: Labels, config: DataConfig, names: Mapping[str, str], seeds: int) -> None:
    moves: dict[str, list[tuple[float, float]]] = {}
    sizes: Counter[str] = Counter()
    for seed in range(seeds):
        config = replace(config, split_seed=seed)
        grown = split_labels(labels, config, names).rows
        sizes.update(row.split for row in grown)
        now = {row.file: row.split for row in grown}
        for kind, rows in earlier_tables(labels.rows, seed):
            before = split_labels(replace(labels, rows=rows), config, names).rows
            went = [now[row.file] for row in before if row.split == "test"]
            shares = went.count("test") / len(went), went.count("train") / len(went)
            moves.setdefault(kind, []).append(shares)
    means = ", ".join(f"{sizes[side] / seeds:,.0f} {side}" for side in (*SPLITS, UNSEEN_PAIRS))
    unused = sizes[UNSEEN_PAIRS] / sizes.total()
    print(f"{labels.name}, {config.split_method}: {means}; {unused:.1%} of the rows are unused")
    for kind, found in moves.items():
        stay, train = zip(*found, strict=True)
        print(
            f"  from {kind}: {fmean(stay):.1%} stay (at least {min(stay):.1%}), "
            f"{fmean(train):.1%} train (at most {max(train):.1%})"
        )


def main() -> None:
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
