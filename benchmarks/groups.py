"""Measure the memory that many attribute columns take, from training to predictions.

python benchmarks/groups.py --groups 6 --values 30 --objects 300

The images are noise and the values random. The model has the paper's settings, on a small backbone.
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image


def write_table(folder: Path, options: argparse.Namespace) -> list[str]:
    """Write images of noise and their labels.csv, and return the attribute columns' names."""
    rng = np.random.default_rng(0)
    names = [f"g{column}" for column in range(options.groups)]
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", *names, "object"])
        for number in range(options.images):
            pixels = rng.integers(0, 256, (16, 16, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{number}.png")
            values = (f"v{value}" for value in rng.integers(options.values, size=len(names)))
            writer.writerow([f"{number}.png", *values, f"o{number % options.objects}"])
    return names


def measure(folder: Path, *arguments: str) -> None:
    """Run a command, and print its time and the peak memory of all its processes together."""
    started = time.monotonic()
    peak = 0
    command = [sys.executable, "-m", "search", *arguments]
    environment = os.environ | {"PROTOPROP_CACHE": str(folder / "cache")}
    process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = process, *process.children(recursive=True)
            # The proportional set size counts shared pages once.
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.25)
    seconds = time.monotonic() - started
    print(f"{arguments[0]}: {peak / 1e9:.2f} GB, {seconds:.0f} s, exit status {process.returncode}")


def main() -> None:
    """Measure `train` and then `predict` on a random table."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("groups", 6), ("values", 30), ("objects", 300), ("images", 12_000):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        names = write_table(folder, options)
        (folder / "config.yaml").write_text(
            "settings: {backbone: small, weights: none, epochs: 1, eval_every: 1}\n"
            f"data: {{root: labels.csv, image_size: 32, columns: {{attribute: {names}}}}}\n"
        )
        changes = (part for change in options.set for part in ("--set", change))
        measure(folder, "train", "--config", "config.yaml", "--out", "model", *changes)
        images = [f"{number}.png" for number in range(min(options.images, 2000))]
        measure(folder, "predict", "model", *images, "--out", "answers.csv")


if __name__ == "__main__":
    main()
