"""Perceptual signatures, which survive saving and resizing, and the search for near-duplicates.

A signature holds a perceptual hash and a thumbnail. The hash alone gives the same bits to distinct
renders, or to one product in two colours. The thumbnail alone takes all faint textures for one.
Near-duplicates agree in both.
"""

import base64
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# These limits were measured by benchmarks/copies.py. The tolerances, for luma and for chroma, are
# root mean squares on a scale of 255. They grow with an image's detail, as that is what compression
# and resampling disturb.
_MAX_DIFFERING_BITS = 12
_BASE_TOLERANCE = np.array([0.27, 0.5])
_TOLERANCE_PER_DETAIL = np.array([0.019, 0.08])

# Pillow's own conversion rounds down, which gives grey a tint that changes with the least noise.
_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
# A signature has an 8 × 8 thumbnail of luma, two of 4 × 4 for chroma, the detail of each, and a
# 64-bit hash. Models store signatures, so this layout must not change.
_RECORD = np.dtype([("luma", "64<f2"), ("chroma", "32<f2"), ("detail", "2<f2"), ("hash", "8B")])
_CHROMA_WEIGHT = 1 / 3  # Chroma counts for less than luma in the search for neighbours.
_NEIGHBOURS = 16
# Each search handles this many images at a time.
_STRICT_BLOCK_SIZE = 2048
_LOOSE_BLOCK_SIZE = 256
# A loose near-duplicate is within this many tolerances of an image. It is also nearer than this
# fraction of the distance to the image's fourth nearest neighbour, whose rank counts from 0.
_LOOSE_SLACK = 4
_LOOSE_DISTANCE_RATIO = 0.5
_REFERENCE_NEIGHBOUR_RANK = 3


def perceptual_signature(image: Image.Image) -> str:
    """Summarise what an image looks like, in a form that changes little if it is saved or resized.

    Args:
        image: An RGB image.

    Returns:
        The signature in Base64. An image of one flat colour gets "", as it shows nothing by which
        to recognise it.
    """
    import imagehash

    small = image.resize((32, 32), Image.Resampling.LANCZOS, reducing_gap=3)
    channels = np.moveaxis(np.asarray(small) @ _TO_YCC.T, -1, 0).astype(np.float32)
    luma, chroma = channels[:1], channels[1:]
    detail = (_detail(luma), _detail(chroma))
    if not any(detail):
        return ""
    hash_bytes = np.packbits(imagehash.phash(small).hash)
    record = (_thumbnail(luma, 8), _thumbnail(chroma, 4), detail, hash_bytes)
    return base64.b64encode(np.array(record, _RECORD).tobytes()).decode()


def _detail(channels: NDArray[np.float32]) -> float:
    """Return the root mean square of the gradient between neighbouring pixels."""
    return math.sqrt(sum(np.mean(np.diff(channels, axis=axis) ** 2) for axis in (1, 2)))


def _thumbnail(channels: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Resize each channel to size × size, and return them all as one flat array."""
    shrunk = [
        np.asarray(Image.fromarray(channel).resize((size, size), Image.Resampling.BICUBIC))
        for channel in channels
    ]
    return np.ravel(shrunk)


def strict_near_duplicates(
    signatures: Sequence[str], slack: float = 1
) -> Iterator[tuple[int, int]]:
    """Find the images that differ no more than saving and resizing would make them differ.

    Each image is compared only with its nearest few in a k-d tree, so this suits a whole data set.

    Args:
        signatures: The images' signatures, none of which may be empty.
        slack: A factor on the tolerance for thumbnails.

    Yields:
        The indices of two near-duplicates. A match is usually yielded in both orders.
    """
    from scipy.spatial import KDTree

    records = _decode_signatures(signatures)
    luma = records["luma"].astype(np.float32)
    chroma = records["chroma"].astype(np.float32)
    tolerance = slack * _tolerance(records)
    # Few dimensions keep the tree quick, and averaging brings no two images further apart.
    coarse = np.hstack([_average_2x2(luma, 8), _average_2x2(chroma, 4) * _CHROMA_WEIGHT])
    radius = np.sqrt(tolerance**2 @ [16, 8 * _CHROMA_WEIGHT**2])
    tree = KDTree(coarse)
    order = np.argsort(radius, kind="stable")
    for start in range(0, len(order), _STRICT_BLOCK_SIZE):
        block = order[start : start + _STRICT_BLOCK_SIZE]
        _, nearest = tree.query(coarse[block], _NEIGHBOURS, distance_upper_bound=radius[block[-1]])
        # The tree pads each row with the number of images where it finds too few neighbours.
        rows, columns = np.nonzero((nearest < len(order)) & (nearest != block[:, None]))
        first, second = block[rows], nearest[rows, columns]
        hash_difference = records["hash"][first] ^ records["hash"][second]
        differing_bits = np.unpackbits(hash_difference, axis=1).sum(axis=1)
        distances = [
            np.sqrt(np.mean((thumbnails[first] - thumbnails[second]) ** 2, axis=1))
            for thumbnails in (luma, chroma)
        ]
        thumbnails_match = (np.transpose(distances) <= tolerance[first]).all(axis=1)
        matches = (differing_bits <= _MAX_DIFFERING_BITS) & thumbnails_match
        yield from zip(first[matches].tolist(), second[matches].tolist(), strict=True)


def loose_near_duplicates(signatures: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Find the images whose thumbnails are much closer to each other than to the rest.

    This finds small, strongly compressed and mirrored duplicates, which the strict search does not.
    It compares each image with all others, so it is meant for the images of one label.

    Args:
        signatures: The images' signatures, none of which may be empty.

    Yields:
        The indices of two near-duplicates. A match is usually yielded in both orders.
    """
    from scipy.spatial.distance import cdist

    records = _decode_signatures(signatures)
    luma = records["luma"].reshape(-1, 8, 8)
    chroma = records["chroma"].reshape(-1, 2, 4, 4)
    plain = _thumbnail_vectors(luma, chroma)
    mirrored = _thumbnail_vectors(luma[..., ::-1], chroma[..., ::-1])
    radius = _LOOSE_SLACK * np.sqrt(_tolerance(records) ** 2 @ [1, _CHROMA_WEIGHT**2])
    for start in range(0, len(plain), _LOOSE_BLOCK_SIZE):
        rows = np.arange(start, min(start + _LOOSE_BLOCK_SIZE, len(plain)))
        distances = np.minimum(cdist(plain[rows], plain), cdist(plain[rows], mirrored))
        distances[rows - start, rows] = np.inf
        # With too few images, the reference is an image's distance to itself, which is infinite.
        rank = min(_REFERENCE_NEIGHBOUR_RANK, len(plain) - 1)
        reference_distance = np.partition(distances, rank, axis=1)[:, rank]
        threshold = np.minimum(radius[rows], _LOOSE_DISTANCE_RATIO * reference_distance)
        first, second = np.nonzero(distances < threshold[:, None])
        yield from zip(rows[first].tolist(), second.tolist(), strict=True)


def _decode_signatures(signatures: Sequence[str]) -> NDArray[np.void]:
    return np.frombuffer(b"".join(map(base64.b64decode, signatures)), _RECORD)


def _tolerance(records: NDArray[np.void]) -> NDArray[np.float64]:
    """Return each image's tolerance for luma and for chroma, of shape (images, 2)."""
    return _BASE_TOLERANCE + _TOLERANCE_PER_DETAIL * records["detail"]


def _thumbnail_vectors(
    luma: NDArray[np.float16], chroma: NDArray[np.float16]
) -> NDArray[np.float64]:
    """Return vectors whose distances are root mean squares, with chroma weighted down."""
    flat_luma = luma.reshape(len(luma), -1).astype(float)
    flat_chroma = chroma.reshape(len(chroma), -1).astype(float)
    return np.hstack([flat_luma / math.sqrt(64), flat_chroma * _CHROMA_WEIGHT / math.sqrt(32)])


def _average_2x2(thumbnails: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """Halve the resolution of flattened thumbnails that are `width` pixels wide."""
    count = len(thumbnails)
    return thumbnails.reshape(count, -1, 2, width // 2, 2).mean(axis=(2, 4)).reshape(count, -1)
