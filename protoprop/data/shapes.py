"""The built-in data set: cubes, cylinders and spheres in CLEVR's eight colours.

An image depends only on its pair, split and number, so data sets of any size share their files.

A ray caster draws each as one shaded solid on a floor. The camera is orthographic and z points up.
Only arithmetic and square roots are applied to arrays. These round alike on every processor, so
every machine draws the same pixels.
"""

import hashlib
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from protoprop.data.labels import SPLITS, LabelRow, Labels, Pair
from protoprop.data.splits.automatic import SHARED_PAIRS_WARNING
from protoprop.data.splits.unseen_pairs import choose_unseen, unseen_percent
from protoprop.settings import DataConfig
from protoprop.support.cache import cache_dir, writing_to_cache
from protoprop.support.progress import with_progress

SIZE = 64
_SUPERSAMPLING = 2
_CUBE_HALF_SIDE = 0.78
_CYLINDER_RADIUS = 0.62
_MAX_EXTENT = 1.36  # No solid reaches further from its centre than this many radii.

# A field has a value for each ray. Its shape is (height, width), or (3, height, width) for vectors.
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
    """What one image shows. Lengths are fractions of the image size, and angles are in radians.

    Args:
        shape: The solid, which is "cube", "cylinder" or "sphere".
        color: Its red, green and blue, from 0 to 255.
        metal: Whether it is shiny metal, and not matte rubber.
        radius: Its size.
        x: The distance of its centre from the image's left edge.
        y: The distance of its centre from the image's top edge.
        yaw: The camera's angle around the vertical axis, from 0 to a right angle.
        elevation: The camera's angle above the floor.
        light_yaw: The light's angle around the vertical axis, measured from the camera's.
        light_elevation: The light's angle above the floor.
        brightness: A factor on all pixels.
        floor: The floor's grey level, from 0 to 1.
    """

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
    """Draw a scene.

    Args:
        scene: The solid, the camera and the light.

    Returns:
        RGB pixels of shape (SIZE, SIZE, 3).
    """
    columns = _pixel_span(scene.x, scene.radius)
    rows = _pixel_span(scene.y, scene.radius)
    across, upward = _ray_grid(scene, columns, rows, _SUPERSAMPLING)
    # Turning the camera about the solid keeps the solid aligned with the axes.
    eye = _direction(scene.yaw, scene.elevation)
    right = _direction(scene.yaw + math.pi / 2, 0)
    up = _direction(scene.yaw, scene.elevation + math.pi / 2)
    origins = across * _as_field(right) + upward * _as_field(up)
    hit, normals = _SOLIDS[scene.shape](origins, eye)
    covered = hit.astype(np.float32)

    everything = slice(0, SIZE)
    floor = _floor(scene, *_ray_grid(scene, everything, everything, samples=1))
    pixels = np.repeat(floor[None], 3, axis=0)
    pixels[:, rows, columns] *= 1 - _downsample(covered)
    pixels[:, rows, columns] += _downsample(_shade(scene, normals * covered, eye) * covered)
    exposed = np.clip(pixels * (255 * scene.brightness) + 0.5, 0, 255)
    return exposed.astype(np.uint8).transpose(1, 2, 0)


def _pixel_span(centre: float, radius: float) -> slice:
    """Return the pixels that the solid can cover along one axis of the image."""
    low = SIZE * (centre - _MAX_EXTENT * radius)
    high = SIZE * (centre + _MAX_EXTENT * radius)
    return slice(max(0, math.floor(low)), min(SIZE, math.ceil(high)))


def _ray_grid(scene: Scene, columns: slice, rows: slice, samples: int) -> tuple[Field, Field]:
    """Return where the rays start, across and upward from the solid's centre, in radii."""

    def positions(span: slice) -> Field:
        steps = np.arange(span.start * samples, span.stop * samples, dtype=np.float32)
        return (steps + 0.5) / (SIZE * samples)

    x, y = positions(columns), positions(rows)
    return (x[None, :] - scene.x) / scene.radius, (scene.y - y[:, None]) / scene.radius


def _downsample(supersampled: Field) -> Field:
    """Average the rays of each pixel."""
    step = _SUPERSAMPLING
    parts = [supersampled[..., i::step, j::step] for i in range(step) for j in range(step)]
    return sum(parts[1:], parts[0]) / len(parts)


def _direction(yaw: float, elevation: float) -> Vector:
    horizontal = math.cos(elevation)
    return horizontal * math.cos(yaw), horizontal * math.sin(yaw), math.sin(elevation)


def _dot(vectors: Field, other: Vector | Field) -> Field:
    return vectors[0] * other[0] + vectors[1] * other[1] + vectors[2] * other[2]


def _as_field(vector: Vector) -> Field:
    """Return the vector with the shape (3, 1, 1), so that it broadcasts over all rays."""
    return np.array(vector, dtype=np.float32)[:, None, None]


# Each solid's function returns which rays hit it, and the surface normals there. A ray is
# origin + t × eye, so the visible surface is at the largest t that is inside the solid.


def _sphere(origins: Field, eye: Vector) -> tuple[NDArray[np.bool_], Field]:
    depth = 1 - _dot(origins, origins)
    return depth > 0, origins + np.sqrt(np.maximum(depth, 0)) * _as_field(eye)


def _cube(origins: Field, eye: Vector) -> tuple[NDArray[np.bool_], Field]:
    # The eye is in the positive octant, so only the three positive faces show.
    near = (_CUBE_HALF_SIDE - origins) / _as_field(eye)
    far = (-_CUBE_HALF_SIDE - origins) / _as_field(eye)
    surface = near.min(axis=0)
    faces = (near == surface).astype(np.float32)
    return surface > far.max(axis=0), faces


def _cylinder(origins: Field, eye: Vector) -> tuple[NDArray[np.bool_], Field]:
    x, y, z = origins
    horizontal_squared = eye[0] * eye[0] + eye[1] * eye[1]
    middle = -(x * eye[0] + y * eye[1]) / horizontal_squared
    discriminant = middle * middle - (x * x + y * y - _CYLINDER_RADIUS**2) / horizontal_squared
    half_chord = np.sqrt(np.maximum(discriminant, 0))
    wall = middle + half_chord
    top = (1 - z) / eye[2]
    bottom = (-1 - z) / eye[2]
    hit = (discriminant > 0) & (np.minimum(wall, top) > np.maximum(middle - half_chord, bottom))
    outward = (origins + wall * _as_field(eye)) * _as_field((1, 1, 0)) / _CYLINDER_RADIUS
    return hit, np.where(top < wall, _as_field((0, 0, 1)), outward)


_SOLIDS = {"cube": _cube, "cylinder": _cylinder, "sphere": _sphere}


def _shade(scene: Scene, normals: Field, eye: Vector) -> Field:
    """Return the solid's colour for each ray, from diffuse and specular light."""
    light = _direction(scene.yaw + scene.light_yaw, scene.light_elevation)
    diffuse = np.maximum(_dot(normals, light), 0)
    reflected = 2 * _dot(normals, eye) * normals - _as_field(eye)
    specular = np.maximum(_dot(reflected, light), 0)
    for _ in range(4 if scene.metal else 2):
        specular = specular * specular
    color = _as_field(scene.color) / 255
    if scene.metal:
        return color * (0.45 + 0.45 * diffuse + 0.25 * reflected[2]) + 0.55 * specular
    return color * (0.4 + 0.75 * diffuse) + 0.04 * specular


def _floor(scene: Scene, across: Field, upward: Field) -> Field:
    """Return a grey floor that darkens with distance, with a soft shadow away from the light."""
    x = (across + 0.6 * math.sin(scene.light_yaw)) / 1.3
    y = (upward + 0.7) / 0.65
    spread = x * x + y * y
    shadow = 0.45 / (1 + spread * spread * spread)
    return (scene.floor - 0.1 * scene.radius * upward) * (1 - shadow)


def read_shapes(config: DataConfig) -> Labels:
    """Return the labels of the built-in data set, and draw into the cache any images that it lacks.

    Args:
        config: Its `split`, `split_seed` and `unseen_pairs` choose the unseen pairs, and its
            `images_per_pair` is the number of training images of each seen pair.

    Returns:
        The labels, with every row assigned to a split.
    """
    unseen_share = unseen_percent(config.split) / 100
    unseen = choose_unseen(_PAIRS, unseen_share, config.split_seed)
    forbidden: dict[str, list[Pair]] = {"train": unseen, "val": [], "test": []}
    # Runs of the `balanced` method shared their unseen pairs, whatever `unseen_pairs` said.
    wants_different = config.unseen_pairs == "different" and config.split_method != "balanced"
    if wants_different and len(unseen) > 1:
        forbidden["val"] = unseen[1::2]
        forbidden["test"] = unseen[::2]
    rows = []
    for split in SPLITS:
        image_count = config.images_per_pair if split == "train" else _HELD_OUT_PER_PAIR
        for pair in _PAIRS:
            if pair not in forbidden[split]:
                rows += [_row(pair, split, number) for number in range(image_count)]
    root = cache_dir() / _FOLDER
    _draw_missing(root, rows)
    labels = Labels(
        name=NAME,
        root=root,
        rows=rows,
        extra_names=("size", "material"),
        native_size=SIZE,
        benchmark=True,
        copies="identical",
    )
    labels.config_keys = "split", "split_seed", "images_per_pair", "unseen_pairs"
    if wants_different and len(unseen) == 1:
        labels.warnings.append(SHARED_PAIRS_WARNING)
    if len(unseen) < round(unseen_share * len(_PAIRS)):
        labels.warnings.append(
            f"Only {len(unseen)} of {len(_PAIRS)} pairs are unseen, not {config.split}, "
            "so that every colour stays in training."
        )
    return labels


def _row(pair: Pair, split: str, number: int) -> LabelRow:
    file = f"{split}/{pair[0]}_{pair[1]}/{number:05d}.png"
    size_draw, material_draw = _random_bytes(file)[-2:]
    size = "small" if size_draw < 128 else "large"
    material = "rubber" if material_draw < 128 else "metal"
    return LabelRow.from_pair(file, pair, split, extras=(size, material))


def _random_bytes(file: str) -> bytes:
    """Return 32 pseudo-random bytes that depend only on the file's name."""
    return hashlib.sha256(file.encode()).digest()


def _scene(row: LabelRow) -> Scene:
    draws = iter(_random_bytes(row.file))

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
    with writing_to_cache(root):
        # The files are not synced to disk, so a power cut can leave empty ones.
        paths = {row: root / row.file for row in rows}
        missing = [
            row for row, path in paths.items() if not path.exists() or not path.stat().st_size
        ]
        for row in with_progress(missing, "Drawing the built-in shapes"):
            paths[row].parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(render(_scene(row))).save(root / ".drawing", "PNG", compress_level=1)
            (root / ".drawing").replace(paths[row])
