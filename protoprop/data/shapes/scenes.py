"""The built-in data set: cubes, cylinders and spheres in CLEVR's eight colours.

A picture is a function of its pair, split and number, so data sets of any size share files.
"""

import hashlib
import math
from pathlib import Path

from PIL import Image

from protoprop.data.images.seals import filling_cache
from protoprop.data.labels import SPLITS, Labels, Pair, Row
from protoprop.data.shapes.render import SIZE, Scene, render
from protoprop.data.splits.hiding import choose_unseen
from protoprop.data.splits.made import SHARED_PAIRS
from protoprop.data.splits.ratio import unseen_percent
from protoprop.settings import DataConfig
from protoprop.support.files import cache_dir
from protoprop.support.progress import tracked

NAME = "built-in shapes"
_FOLDER = "shapes-v1"
_HELD_OUT_PER_PAIR = 40
_COLORS = {
    "blue": (42, 75, 215),
    "brown": (129, 74, 25),
    "cyan": (41, 208, 208),
    "gray": (87, 87, 87),
    "green": (29, 105, 20),
    "purple": (129, 38, 192),
    "red": (173, 35, 35),
    "yellow": (255, 238, 51),
}
_PAIRS = [(color, shape) for color in _COLORS for shape in ("cube", "cylinder", "sphere")]
_RADII = {"small": (0.23, 0.25), "large": (0.27, 0.3)}


def read_shapes(config: DataConfig) -> Labels:
    unseen = choose_unseen(_PAIRS, unseen_percent(config.split) / 100, config.split_seed)
    barred: dict[str, list[Pair]] = {"train": unseen, "val": [], "test": []}
    # Runs of the `balanced` method shared their unseen pairs, whatever `unseen_pairs` said.
    different = config.unseen_pairs == "different" and config.split_method != "balanced"
    if different and len(unseen) > 1:
        barred |= {"val": unseen[1::2], "test": unseen[::2]}
    rows = [
        _row(pair, split, number)
        for split in SPLITS
        for pair in _PAIRS
        if pair not in barred[split]
        for number in range(config.images_per_pair if split == "train" else _HELD_OUT_PER_PAIR)
    ]
    root = cache_dir() / _FOLDER
    _draw_missing(root, rows)
    labels = Labels(NAME, root, rows, ("size", "material"), native_size=SIZE, benchmark=True)
    labels.copies = "identical"
    labels.options = "split", "split_seed", "images_per_pair", "unseen_pairs"
    if different and len(unseen) == 1:
        labels.warnings.append(SHARED_PAIRS)
    if len(unseen) < round(unseen_percent(config.split) / 100 * len(_PAIRS)):
        labels.warnings.append(
            f"Only {len(unseen)} of {len(_PAIRS)} pairs are unseen, not {config.split}, "
            "so that every colour stays in training."
        )
    return labels


def _row(pair: Pair, split: str, number: int) -> Row:
    file = f"{split}/{pair[0]}_{pair[1]}/{number:05d}.png"
    size, material = _chance(file)[-2:]
    extras = ("small" if size < 128 else "large", "rubber" if material < 128 else "metal")
    return Row.of(file, pair, split, extras=extras)


def _chance(file: str) -> bytes:
    return hashlib.sha256(file.encode()).digest()


def _scene(row: Row) -> Scene:
    draws = iter(_chance(row.file))

    def between(low: float, high: float) -> float:
        return low + (high - low) * (next(draws) + 0.5) / 256

    size, material = row.extras
    return Scene(
        shape=row.pair[1],
        color=_COLORS[row.pair[0]],
        metal=material == "metal",
        radius=between(*_RADII[size]),
        x=between(0.44, 0.56),
        y=between(0.44, 0.56),
        yaw=between(0, math.pi / 2),
        elevation=between(0.4, 0.65),
        light_yaw=between(-1.1, 1.1),
        light_elevation=between(0.6, 1.1),
        brightness=between(0.93, 1.07),
        floor=between(0.82, 0.88),
    )


def _draw_missing(root: Path, rows: list[Row]) -> None:
    with filling_cache(root):
        # The files are not synced to disk, so a power cut can leave empty ones.
        paths = {row: root / row.file for row in rows}
        missing = [row for row, at in paths.items() if not (at.exists() and at.stat().st_size)]
        for row in tracked(missing, "Drawing the built-in shapes"):
            paths[row].parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(render(_scene(row))).save(root / ".drawing", "PNG", compress_level=1)
            (root / ".drawing").replace(paths[row])
