"""The built-in data set: cubes, cylinders and spheres in CLEVR's eight colours.

A picture is a function of its pair, split and number, so data sets of any size share files.

A ray caster draws each as one shaded solid on a floor. The camera is orthographic and z points up.
Arrays see only arithmetic and square roots, which round alike on every processor, so every machine
draws the same pixels.
"""

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from protoprop.data.labels import SPLITS, LabelRow, Labels, Pair
from protoprop.data.splits.automatic import SHARED_PAIRS
from protoprop.data.splits.unseen_pairs import choose_unseen, unseen_percent
from protoprop.settings import DataConfig
from protoprop.support.cache import cache_dir, filling_cache
from protoprop.support.progress import with_progress

SIZE = 64
_SUPERSAMPLING = 2
_CUBE_HALF_SIDE = 0.78
_CYLINDER_RADIUS = 0.62
_REACH = 1.36

Field = NDArray[np.floating]
Vector = tuple[float, float, float]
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


class Scene(NamedTuple):
    """Lengths are fractions of the image's side, angles are radians."""

    shape: str
    color: tuple[int, int, int]
    metal: bool
    radius: float
    x: float
    y: float
    yaw: float
    elevation: float
    light_yaw: float
    light_elevation: float
    brightness: float
    floor: float


def render(scene: Scene) -> NDArray[np.uint8]:
    columns, rows = _span(scene.x, scene.radius), _span(scene.y, scene.radius)
    across, upward = _grid(scene, columns, rows, _SUPERSAMPLING)
    # Turning the camera about the solid keeps the solid aligned with the axes.
    eye = _direction(scene.yaw, scene.elevation)
    right = _direction(scene.yaw + math.pi / 2, 0)
    up = _direction(scene.yaw, scene.elevation + math.pi / 2)
    hit, normals = _SOLIDS[scene.shape](across * _column(right) + upward * _column(up), eye)
    covered = hit.astype(np.float32)

    everything = slice(0, SIZE)
    pixels = np.repeat(_floor(scene, *_grid(scene, everything, everything, 1))[None], 3, axis=0)
    pixels[:, rows, columns] *= 1 - _shrink(covered)
    pixels[:, rows, columns] += _shrink(_shade(scene, normals * covered, eye) * covered)
    exposed = np.clip(pixels * (255 * scene.brightness) + 0.5, 0, 255)
    return exposed.astype(np.uint8).transpose(1, 2, 0)


def _span(centre: float, radius: float) -> slice:
    """The pixels that the solid can reach along one side of the image."""
    low, high = (SIZE * (centre + side * _REACH * radius) for side in (-1, 1))
    return slice(max(0, math.floor(low)), min(SIZE, math.ceil(high)))


def _grid(scene: Scene, columns: slice, rows: slice, samples: int) -> tuple[Field, Field]:
    """Where rays start, across and upward from the solid's centre, in radii."""
    x, y = (
        (np.arange(span.start * samples, span.stop * samples, dtype=np.float32) + 0.5)
        / (SIZE * samples)
        for span in (columns, rows)
    )
    return (x[None, :] - scene.x) / scene.radius, (scene.y - y[:, None]) / scene.radius


def _shrink(fine: Field) -> Field:
    step = _SUPERSAMPLING
    parts = [fine[..., i::step, j::step] for i in range(step) for j in range(step)]
    return sum(parts[1:], parts[0]) / len(parts)


def _direction(yaw: float, elevation: float) -> Vector:
    flat = math.cos(elevation)
    return flat * math.cos(yaw), flat * math.sin(yaw), math.sin(elevation)


def _dot(vectors: Field, other: Vector | Field) -> Field:
    return vectors[0] * other[0] + vectors[1] * other[1] + vectors[2] * other[2]


def _column(vector: Vector) -> Field:
    return np.array(vector, dtype=np.float32)[:, None, None]


# A ray is origin + t × eye, so the visible surface is where it last is inside the solid.


def _sphere(origins: Field, eye: Vector) -> tuple[NDArray[np.bool_], Field]:
    depth = 1 - _dot(origins, origins)
    return depth > 0, origins + np.sqrt(np.maximum(depth, 0)) * _column(eye)


def _cube(origins: Field, eye: Vector) -> tuple[NDArray[np.bool_], Field]:
    """The eye is in the positive octant, so only the three positive faces show."""
    near = (_CUBE_HALF_SIDE - origins) / _column(eye)
    far = (-_CUBE_HALF_SIDE - origins) / _column(eye)
    surface = near.min(axis=0)
    faces = (near == surface).astype(np.float32)
    return surface > far.max(axis=0), faces


def _cylinder(origins: Field, eye: Vector) -> tuple[NDArray[np.bool_], Field]:
    x, y, z = origins
    flat = eye[0] * eye[0] + eye[1] * eye[1]
    middle = -(x * eye[0] + y * eye[1]) / flat
    chord = middle * middle - (x * x + y * y - _CYLINDER_RADIUS**2) / flat
    half = np.sqrt(np.maximum(chord, 0))
    wall, top, bottom = middle + half, (1 - z) / eye[2], (-1 - z) / eye[2]
    hit = (chord > 0) & (np.minimum(wall, top) > np.maximum(middle - half, bottom))
    outward = (origins + wall * _column(eye)) * _column((1, 1, 0)) / _CYLINDER_RADIUS
    return hit, np.where(top < wall, _column((0, 0, 1)), outward)


_SOLIDS = {"cube": _cube, "cylinder": _cylinder, "sphere": _sphere}


def _shade(scene: Scene, normals: Field, eye: Vector) -> Field:
    light = _direction(scene.yaw + scene.light_yaw, scene.light_elevation)
    lit = np.maximum(_dot(normals, light), 0)
    mirrored = 2 * _dot(normals, eye) * normals - _column(eye)
    glint = np.maximum(_dot(mirrored, light), 0)
    for _ in range(4 if scene.metal else 2):
        glint = glint * glint
    color = _column(scene.color) / 255
    if scene.metal:
        return color * (0.45 + 0.45 * lit + 0.25 * mirrored[2]) + 0.55 * glint
    return color * (0.4 + 0.75 * lit) + 0.04 * glint


def _floor(scene: Scene, across: Field, upward: Field) -> Field:
    """Grey, darker with distance, with a soft shadow that falls away from the light."""
    x = (across + 0.6 * math.sin(scene.light_yaw)) / 1.3
    y = (upward + 0.7) / 0.65
    spread = x * x + y * y
    shadow = 0.45 / (1 + spread * spread * spread)
    return (scene.floor - 0.1 * scene.radius * upward) * (1 - shadow)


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


def _row(pair: Pair, split: str, number: int) -> LabelRow:
    file = f"{split}/{pair[0]}_{pair[1]}/{number:05d}.png"
    size, material = _chance(file)[-2:]
    extras = ("small" if size < 128 else "large", "rubber" if material < 128 else "metal")
    return LabelRow.of(file, pair, split, extras=extras)


def _chance(file: str) -> bytes:
    return hashlib.sha256(file.encode()).digest()


def _scene(row: LabelRow) -> Scene:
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


def _draw_missing(root: Path, rows: list[LabelRow]) -> None:
    with filling_cache(root):
        # The files are not synced to disk, so a power cut can leave empty ones.
        paths = {row: root / row.file for row in rows}
        missing = [row for row, at in paths.items() if not (at.exists() and at.stat().st_size)]
        for row in with_progress(missing, "Drawing the built-in shapes"):
            paths[row].parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(render(_scene(row))).save(root / ".drawing", "PNG", compress_level=1)
            (root / ".drawing").replace(paths[row])
