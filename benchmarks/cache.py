"""Time the checking and caching of a data set of AO-CLEVr's size, and of one a quarter as large.

`ratio` is the time an image takes in the small one ÷ in the large one: 1 means linear time.
Files are tiny and all different; the cache is as large as AO-CLEVr's at the same `--size`.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

from protoprop.data import View, cached_images, check_dataset, open_dataset
from protoprop.settings import DataConfig

PAIRS = list(product(range(8), range(3)))


def write_dataset(folder: Path, sizes: list[int]) -> None:
    """Write one folder of 16 × 16 images, and a table `<size>.csv` over it for each size."""
    generator = np.random.default_rng(0)
    (folder / "images").mkdir()
    lines = ["image,attribute,object"]
    for number in range(max(sizes)):
        pixels = generator.integers(0, 256, (16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{number}.png", compress_level=1)
        colour, shape = PAIRS[number % len(PAIRS)]
        lines.append(f"images/{number}.png,colour {colour},shape {shape}")
    for images in sizes:
        (folder / f"{images}.csv").write_text("\n".join(lines[: images + 1]))


def cpu_seconds(work: Callable[[], object]) -> float:
    """Call a function, and return the CPU time that this process spent on it."""
    start = time.process_time()
    work()
    return round(time.process_time() - start, 2)


def measure(table: Path, size: int) -> dict[str, float]:
    """Return the cold and warm times to open, check and cache a table, and the peak memory."""
    os.environ["PROTOPROP_CACHE"] = str(table.with_suffix(".cache"))
    config = DataConfig(root=str(table))
    view = View(size, "stretch")
    figures = {}
    for state in ("cold", "warm"):
        figures[f"open_{state}"] = cpu_seconds(lambda: open_dataset(config))
    dataset = open_dataset(config)
    for state in ("cold", "warm"):
        figures[f"check_{state}"] = cpu_seconds(
            lambda: check_dataset(dataset, open_test=True).raise_errors()
        )
        figures[f"cache_{state}"] = cpu_seconds(
            lambda: [cached_images(split, view) for split in dataset.splits]
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"peak_mb": round(peak / (2**20 if sys.platform == "darwin" else 2**10))}


def main() -> None:
    """Measure both data sets, and print the large one's figures and the ratio as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=180_000)
    parser.add_argument("--size", type=int, default=96, help="the cached images' size in pixels")
    arguments = parser.parse_args()
    sizes = [arguments.images // 4, arguments.images]
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_dataset(Path(scratch), sizes)
        for images in sizes:
            # Each size runs in a new process, so that it has its own peak of memory.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                table = Path(scratch, f"{images}.csv")
                results[images] = pool.submit(measure, table, arguments.size).result()
            print(f"{images:,} images, CPU seconds: {results[images]}", flush=True)
    small, large = (
        sum(results[images][step] for step in ("open_cold", "cache_cold")) / images
        for images in sizes
    )
    print(json.dumps({"ratio": round(small / large, 2), "images": sizes[1], **results[sizes[1]]}))


if __name__ == "__main__":
    main()
