"""The choices that a space leaves to the machine and the data, such as `image_size: auto`.

A run stores them among its defaults, so they stay the same when it is resumed elsewhere.
"""

import math
import statistics
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from protoprop.data.images.decoding import ImageError, decode_image
from protoprop.data.labels import Labels
from protoprop.data.readers.layouts import read_labels
from search.space.document import Document
from search.space.overrides import Override
from search.space.schema import Space

WITHOUT_GPU = "without_gpu"
# A user who sets one of these, or names a built-in backbone, has chosen a network of their own.
_NETWORK_SETTINGS = "weights", "freeze", "tuned_blocks", "adapter"
# Image sizes are whole numbers of 14 px patches. Below the minimum, a ViT has too few patches.
_IMAGE_SIZE_STEP = 28
_MIN_IMAGE_SIZE = 84
_MAX_IMAGE_SIZE = 224
_SAMPLED_IMAGES = 32
# A smaller data set gets smaller batches, so that an epoch has about as many steps.
_ROWS_PER_BATCH_IMAGE = 64
_MIN_BATCH_SIZE = 16
_MAX_BATCH_SIZE = 128


def lacks_gpu(document: Document, changes: Sequence[Override]) -> bool:
    """Return whether a new run on this machine would train on its CPU.

    Args:
        document: The space's keys.
        changes: The overrides, which take precedence over the document.

    Returns:
        True if `resources.gpus_per_trial` is 0, or if PyTorch finds no GPU.
    """
    overridden = {change.keys: change.value for change in changes}
    resources = document.values.get("resources")
    gpus_in_file = resources.get("gpus_per_trial") if isinstance(resources, dict) else None
    if overridden.get(("resources", "gpus_per_trial"), gpus_in_file) == 0:
        return True
    import torch

    return not torch.cuda.is_available()


def flag_choosing_network(changes: Sequence[Override]) -> str | None:
    """Find an override that chooses a network which the section `without_gpu` would not suit.

    Args:
        changes: The overrides, as a file would have them.

    Returns:
        The first such override's flag, such as "--set freeze=none", or None if there is none.
    """
    network_keys = [("parameters", name) for name in _NETWORK_SETTINGS]
    for change in changes:
        if change.keys == ("parameters", "backbone") and "/" not in str(change.value):
            return change.source
        if change.keys in network_keys:
            return change.source
    return None


def pop_automatic_values(document: Document) -> set[str]:
    """Remove the values that are left to the data and the machine, so that the rest can validate.

    These are `auto` for `data.image_size`, `data.decode_size` and `batch_size`, and `fastest` for
    `precision`.

    Args:
        document: The space's keys, which are changed in place.

    Returns:
        The names of the keys that were removed, for `resolve_automatic_values`.
    """
    removed = set()
    data = document.values["data"]
    for name in "image_size", "decode_size":
        if data.get(name) == "auto":
            del data[name]
            removed.add(name)
    parameters = document.values.get("parameters")
    for name, keyword in ("batch_size", "auto"), ("precision", "fastest"):
        if isinstance(parameters, dict) and parameters.get(name) == {"value": keyword}:
            del parameters[name]
            removed.add(name)
    return removed


def resolve_automatic_values(space: Space, automatic: Collection[str], on_cpu: bool) -> Space:
    """Choose the values that a space leaves to the data and the machine.

    This reads the labels, and for an image size it decodes a sample of the images.

    Args:
        space: The validated space.
        automatic: Which of `image_size`, `decode_size`, `batch_size` and `precision` to choose.
        on_cpu: Whether the trials train on this machine's CPU. If not, `precision` is left alone.

    Returns:
        A new space that has the chosen values among its `defaults`, which a run then keeps.
    """
    labels = read_labels(space.data)
    values = space.to_dict()
    default_data = values["defaults"]["data"]
    default_settings = values["defaults"]["settings"]
    if "image_size" in automatic:
        image_size = min(_native_image_size(labels), _MAX_IMAGE_SIZE)
        values["data"]["image_size"] = image_size
        default_data["image_size"] = image_size
    if "decode_size" in automatic:
        largest_size = _largest_image_size(space, values["data"]["image_size"])
        decode_size = min(_native_image_size(labels), largest_size)
        values["data"]["decode_size"] = decode_size
        default_data["decode_size"] = decode_size
    if "batch_size" in automatic:
        batch_size = 2 ** int(math.log2(max(len(labels.rows) / _ROWS_PER_BATCH_IMAGE, 1)))
        default_settings["batch_size"] = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    if "precision" in automatic and on_cpu:
        default_settings["precision"] = _fastest_precision()
    return Space.model_validate(values)


def _largest_image_size(space: Space, data_image_size: int) -> float:
    """Return the largest image size of any trial. One that sets none has `data_image_size`."""
    parameter = space.parameters.get("image_size")
    if parameter is None:
        return data_image_size
    listed_sizes: list[Any] = [size or data_image_size for size in parameter.merged_cases.values]
    return max(listed_sizes) if listed_sizes else space.largest("image_size")


def _native_image_size(labels: Labels) -> int:
    """Return the longer edge of a typical image in pixels, rounded up to whole patches."""
    longer_edges = []
    stride = max(1, len(labels.rows) // _SAMPLED_IMAGES)
    for row in labels.rows[::stride]:
        with suppress(ImageError):  # The check of the data reports an unreadable image.
            longer_edges.append(max(decode_image(labels.root / row.file).size))
    typical_edge = statistics.median(longer_edges or [_MAX_IMAGE_SIZE])
    return max(_IMAGE_SIZE_STEP * math.ceil(typical_edge / _IMAGE_SIZE_STEP), _MIN_IMAGE_SIZE)


def _fastest_precision() -> str:
    from protoprop.support.devices import cpu_has_bfloat16

    return "bfloat16" if cpu_has_bfloat16() else "auto"
