"""What an image looks like, in a form that survives saving and resizing.

A perceptual hash alone gives distinct renders, or one product in two colours, the same bits. A
thumbnail alone takes all faint textures for one. Copies agree in both.
"""

import base64
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Measured by benchmarks/copies.py. The tolerances, for light and for colour, are root mean squares
# in levels of 255. They grow with detail, as that is what compression and resampling disturb.
_HASH_BITS = 12
_TOLERANCE, _PER_DETAIL = np.array([0.27, 0.5]), np.array([0.019, 0.08])

# Pillow's own conversion rounds down, which gives grey a tint that changes with the least noise.
_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
_RECORD = np.dtype([("light", "64<f2"), ("colour", "32<f2"), ("detail", "2<f2"), ("hash", "8B")])
_COLOUR_WEIGHT = 1 / 3  # in the search for neighbours
_NEIGHBOURS = 16
_BLOCK, _DENSE_BLOCK = 2048, 256
# A loose copy lies within so many tolerances, and so much closer than the image's fourth neighbour.
_LOOSE_SLACK, _CLOSER, _USUAL_RANK = 4, 0.5, 3


def perceptual_signature(image: Image.Image) -> str:
    """Of an RGB image. A flat one has none: it shows nothing to know it by."""
    import imagehash

    small = image.resize((32, 32), Image.Resampling.LANCZOS, reducing_gap=3)
    channels = np.moveaxis(np.asarray(small) @ _TO_YCC.T, -1, 0).astype(np.float32)
    light, colour = channels[:1], channels[1:]
    if not any(detail := (_detail(light), _detail(colour))):
        return ""
    record = _cells(light, 8), _cells(colour, 4), detail, np.packbits(imagehash.phash(small).hash)
    return base64.b64encode(np.array(record, _RECORD).tobytes()).decode()


def _detail(channels: NDArray[np.float32]) -> float:
    return math.sqrt(sum(np.mean(np.diff(channels, axis=axis) ** 2) for axis in (1, 2)))


def _cells(channels: NDArray[np.float32], side: int) -> NDArray[np.float32]:
    bicubic = Image.Resampling.BICUBIC
    return np.ravel(
        [np.asarray(Image.fromarray(c).resize((side, side), bicubic)) for c in channels]
    )


def strict_near_duplicates(
    signatures: Sequence[str], slack: float = 1
) -> Iterator[tuple[int, int]]:
    """Yield the indices of images that differ no more than saving and resizing would make them.

    Each is compared with its nearest few, from a tree. The tolerance is multiplied by `slack`.
    """
    from scipy.spatial import KDTree

    records = _records(signatures)
    light, colour = (records[name].astype(np.float32) for name in ("light", "colour"))
    tolerance = slack * _tolerance(records)
    # Few dimensions keep the tree quick, and averaging brings no two images further apart.
    coarse = np.hstack([_halved(light, 8), _halved(colour, 4) * _COLOUR_WEIGHT])
    reach = np.sqrt(tolerance**2 @ [16, 8 * _COLOUR_WEIGHT**2])
    tree, order = KDTree(coarse), np.argsort(reach, kind="stable")
    for start in range(0, len(order), _BLOCK):
        block = order[start : start + _BLOCK]
        _, near = tree.query(coarse[block], _NEIGHBOURS, distance_upper_bound=reach[block[-1]])
        rows, columns = np.nonzero((near < len(order)) & (near != block[:, None]))
        one, other = block[rows], near[rows, columns]
        bits = np.unpackbits(records["hash"][one] ^ records["hash"][other], axis=1).sum(axis=1)
        apart = [np.sqrt(np.mean((c[one] - c[other]) ** 2, axis=1)) for c in (light, colour)]
        same = (bits <= _HASH_BITS) & (np.transpose(apart) <= tolerance[one]).all(axis=1)
        yield from zip(one[same].tolist(), other[same].tolist(), strict=True)


def loose_near_duplicates(signatures: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the indices of images that are much closer to each other than to the rest.

    That finds small, strongly compressed and mirrored copies, which the strict search does not. It
    is for the images of one label, as it compares each with all.
    """
    from scipy.spatial.distance import cdist

    records = _records(signatures)
    light, colour = records["light"].reshape(-1, 8, 8), records["colour"].reshape(-1, 2, 4, 4)
    plain = _thumbnails(light, colour)
    mirrored = _thumbnails(light[..., ::-1], colour[..., ::-1])
    reach = _LOOSE_SLACK * np.sqrt(_tolerance(records) ** 2 @ [1, _COLOUR_WEIGHT**2])
    for start in range(0, len(plain), _DENSE_BLOCK):
        rows = np.arange(start, min(start + _DENSE_BLOCK, len(plain)))
        apart = np.minimum(cdist(plain[rows], plain), cdist(plain[rows], mirrored))
        apart[rows - start, rows] = np.inf
        rank = min(_USUAL_RANK, len(plain) - 1)  # with too few images, the distance is infinite
        usual = np.partition(apart, rank, axis=1)[:, rank]
        one, other = np.nonzero(apart < np.minimum(reach[rows], _CLOSER * usual)[:, None])
        yield from zip(rows[one].tolist(), other.tolist(), strict=True)


def _records(signatures: Sequence[str]) -> NDArray[np.void]:
    return np.frombuffer(b"".join(map(base64.b64decode, signatures)), _RECORD)


def _tolerance(records: NDArray[np.void]) -> NDArray[np.float64]:
    return _TOLERANCE + _PER_DETAIL * records["detail"]


def _thumbnails(light: NDArray[np.float16], colour: NDArray[np.float16]) -> NDArray[np.float64]:
    """Return vectors whose distances are root mean squares, with colour weighted down."""
    flat_light, flat_colour = (
        part.reshape(len(part), -1).astype(float) for part in (light, colour)
    )
    return np.hstack([flat_light / math.sqrt(64), flat_colour * _COLOUR_WEIGHT / math.sqrt(32)])


def _halved(cells: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    return cells.reshape(len(cells), -1, 2, width // 2, 2).mean(axis=(2, 4)).reshape(len(cells), -1)
