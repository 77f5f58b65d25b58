"""How many distinct images are taken for copies, and how many copies are found.

joined: the share of a table's distinct files that end up with another one.
joined across labels: the share that end up with a file of other labels.
The rest: the share of copies, each made from a seeded sample, that end up with their original.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import get_args

from PIL import Image, ImageOps

from protoprop.data.images.decoding import decode_rgb
from protoprop.data.labels import label_key
from protoprop.data.readers.layouts import read_labels
from protoprop.data.splits.duplicates import duplicate_ids
from protoprop.data.splits.leaks import duplicate_search_keys, scan_for_duplicates
from protoprop.settings.data import CopyRule, DataConfig

# The copy's size as a share of the original's, and its JPEG quality; None is a PNG.
COPIES = {
    "JPEG 75": (1, 75),
    "JPEG 50": (1, 50),
    "half size": (0.5, None),
    "half size, JPEG 75": (0.5, 75),
    "mirrored, JPEG 90": (1, 90),
}


def measure(root: str, rule: CopyRule, sample: int, seed: int, scratch: Path) -> dict[str, float]:
    """Return the figures of one data set."""
    labels = read_labels(DataConfig(root))
    surveyed = scan_for_duplicates(labels.root, [row.file for row in labels.rows], rule)
    distinct = {
        found.digest: (found, row) for found, row in zip(surveyed, labels.rows, strict=True)
    }
    findings, rows = zip(*distinct.values(), strict=True)
    keys = duplicate_search_keys(
        [label_key(row.pairs) for row in rows], [row.group_id for row in rows]
    )
    names = duplicate_ids(findings, keys, rule)
    sizes, label_counts = (
        Counter(names),
        Counter(name for name, _ in {*zip(names, keys, strict=True)}),
    )
    figures = {
        "images": len(rows),
        "joined": sum(sizes[name] > 1 for name in names) / len(rows),
        "joined across labels": sum(label_counts[name] > 1 for name in names) / len(rows),
        "largest set": max(sizes.values()),
    }
    chosen = random.Random(seed).sample(range(len(rows)), min(sample, len(rows)))
    for number, (kind, (scale, quality)) in enumerate(COPIES.items()):
        copies = [f"{number}-{index}" for index in chosen]
        for index, copy in zip(chosen, copies, strict=True):
            image = decode_rgb(labels.root / rows[index].file)
            image = ImageOps.mirror(image) if kind.startswith("mirrored") else image
            size = round(image.width * scale), round(image.height * scale)
            image = image.resize(size, Image.Resampling.BICUBIC)
            image.save(scratch / copy, "JPEG" if quality else "PNG", quality=quality)
        with_copies = [*findings, *scan_for_duplicates(scratch, copies, rule)]
        names = duplicate_ids(with_copies, keys + [keys[index] for index in chosen], rule)
        pairs = zip(chosen, names[len(rows) :], strict=True)
        figures[kind] = sum(names[index] == name for index, name in pairs) / len(chosen)
    return {name: round(value, 4) for name, value in figures.items()}


def main() -> None:
    """Print a line of JSON for each data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="tables or folders, as --data takes them")
    parser.add_argument("--rule", choices=get_args(CopyRule), default=DataConfig.copies)
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for root in args.data:
        with tempfile.TemporaryDirectory() as scratch:
            figures = measure(root, args.rule, args.sample, args.seed, Path(scratch))
        print(json.dumps({"data": root, **figures}), flush=True)


if __name__ == "__main__":
    main()
