"""Measure the false positives and the recall of near-duplicate detection.

`joined` is the share of a table's distinct files that are grouped with another one, and `joined
across labels` the share that are grouped with a file of other labels. The figures for each kind of
copy are the share of such copies, made from a seeded sample, that are grouped with their original.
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
from protoprop.settings.data import DataConfig, DuplicateRule

# Each kind of copy has a size relative to the original's, and a JPEG quality or None for a PNG.
COPIES = {
    "JPEG 75": (1, 75),
    "JPEG 50": (1, 50),
    "half size": (0.5, None),
    "half size, JPEG 75": (0.5, 75),
    "mirrored, JPEG 90": (1, 90),
}


def measure(
    root: str, rule: DuplicateRule, sample: int, seed: int, scratch: Path
) -> dict[str, float]:
    """Return the figures of one data set, writing `sample` copies of each kind to `scratch`."""
    labels = read_labels(DataConfig(root))
    scans = scan_for_duplicates(labels.root, [row.file for row in labels.rows], rule)
    by_digest = {scan.digest: (scan, row) for scan, row in zip(scans, labels.rows, strict=True)}
    distinct_scans, rows = zip(*by_digest.values(), strict=True)
    keys = duplicate_search_keys(
        [label_key(row.pairs) for row in rows], [row.group_id for row in rows]
    )
    ids = duplicate_ids(distinct_scans, keys, rule)
    set_sizes = Counter(ids)
    label_counts = Counter(set_id for set_id, _ in set(zip(ids, keys, strict=True)))
    figures = {
        "images": len(rows),
        "joined": sum(set_sizes[set_id] > 1 for set_id in ids) / len(rows),
        "joined across labels": sum(label_counts[set_id] > 1 for set_id in ids) / len(rows),
        "largest set": max(set_sizes.values()),
    }

    originals = random.Random(seed).sample(range(len(rows)), min(sample, len(rows)))
    for number, (kind, (scale, quality)) in enumerate(COPIES.items()):
        copies = [f"{number}-{index}" for index in originals]
        for index, copy in zip(originals, copies, strict=True):
            image = decode_rgb(labels.root / rows[index].file)
            if kind.startswith("mirrored"):
                image = ImageOps.mirror(image)
            size = round(image.width * scale), round(image.height * scale)
            image = image.resize(size, Image.Resampling.BICUBIC)
            image.save(scratch / copy, "JPEG" if quality else "PNG", quality=quality)
        with_copies = [*distinct_scans, *scan_for_duplicates(scratch, copies, rule)]
        ids = duplicate_ids(with_copies, keys + [keys[index] for index in originals], rule)
        copy_ids = zip(originals, ids[len(rows) :], strict=True)
        figures[kind] = sum(ids[index] == copy_id for index, copy_id in copy_ids) / len(originals)
    return {name: round(value, 4) for name, value in figures.items()}


def main() -> None:
    """Print a line of JSON for each data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="tables or folders, as --data takes them")
    parser.add_argument("--rule", choices=get_args(DuplicateRule), default=DataConfig.copies)
    parser.add_argument("--sample", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for root in args.data:
        with tempfile.TemporaryDirectory() as scratch:
            figures = measure(root, args.rule, args.sample, args.seed, Path(scratch))
        print(json.dumps({"data": root, **figures}), flush=True)


if __name__ == "__main__":
    main()
