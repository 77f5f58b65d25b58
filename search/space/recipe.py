"""What a space leaves to the machine and the images. A run stores the choice among its defaults."""

import math
import statistics
from collections.abc import Collection, Sequence
from contextlib import suppress

from protoprop.data.images.decoding import ImageError, decode_image
from protoprop.data.labels import Labels
from protoprop.data.readers.layouts import read_labels
from search.space.document import Document
from search.space.overrides import Override
from search.space.schema import Space

WITHOUT_GPU = "without_gpu"
# Who sets one of these, or names a backbone of ours, has a recipe of their own.
_OWN_RECIPE = "weights", "freeze", "tuned_blocks", "adapter"
# Sides are whole patches of 14 px. Below the least, a ViT has too few of them.
_STEP, _LEAST, _MOST, _SAMPLE = 28, 84, 224, 32
# Smaller data gets smaller batches, so that an epoch has about as many steps.
_ROWS_PER_BATCH_ROW, _LEAST_BATCH, _MOST_BATCH = 64, 16, 128


def lacks_gpu(document: Document, changes: Sequence[Override]) -> bool:
    """Return whether a new run on this machine trains on its CPU."""
    given = {keys: value for keys, value, _ in changes}
    resources = document.values.get("resources")
    stated = resources.get("gpus_per_trial") if isinstance(resources, dict) else None
    if given.get(("resources", "gpus_per_trial"), stated) == 0:
        return True
    import torch

    return not torch.cuda.is_available()


def own_network(changes: Sequence[Override]) -> str | None:
    """Return the flag, if any, that chooses a network which `without_gpu` would not suit."""
    for keys, value, place in changes:
        if keys == ("parameters", "backbone") and "/" not in str(value):
            return place
        if keys[0] == "parameters" and keys[1:] in [(name,) for name in _OWN_RECIPE]:
            return place
    return None


def take_automatic(document: Document) -> set[str]:
    """Remove the values that are left to the data and the machine, and return their names."""
    taken = set()
    data, parameters = document.values["data"], document.values.get("parameters")
    for name in "image_size", "decode_size":
        if data.get(name) == "auto":
            del data[name]
            taken.add(name)
    for name, word in ("batch_size", "auto"), ("precision", "fastest"):
        if isinstance(parameters, dict) and parameters.get(name) == {"value": word}:
            del parameters[name]
            taken.add(name)
    return taken


def _fastest_precision() -> str:
    from protoprop.support.devices import cpu_has_bfloat16

    return "bfloat16" if cpu_has_bfloat16() else "auto"


def fitted(space: Space, automatic: Collection[str], on_cpu: bool) -> Space:
    """Return the space with defaults for the `automatic` values, which a run then keeps."""
    labels, stored = read_labels(space.data), space.to_dict()
    data, settings = stored["defaults"]["data"], stored["defaults"]["settings"]
    if "image_size" in automatic:
        stored["data"]["image_size"] = data["image_size"] = min(_own_size(labels), _MOST)
    if "decode_size" in automatic:
        searched = space.parameters.get("image_size")
        whole = stored["data"]["image_size"]
        sizes = [size or whole for size in searched.hull.values] if searched else [whole]
        largest = max(sizes or [space.largest("image_size")])
        stored["data"]["decode_size"] = data["decode_size"] = min(_own_size(labels), largest)
    if "batch_size" in automatic:
        batch = 2 ** int(math.log2(max(len(labels.rows) / _ROWS_PER_BATCH_ROW, 1)))
        settings["batch_size"] = min(max(batch, _LEAST_BATCH), _MOST_BATCH)
    if "precision" in automatic and on_cpu:
        settings["precision"] = _fastest_precision()
    return Space.model_validate(stored)


def _own_size(labels: Labels) -> int:
    """Return a side just above the longer one of a typical image."""
    sides = []
    for row in labels.rows[:: max(1, len(labels.rows) // _SAMPLE)]:
        with suppress(ImageError):  # the data's check names it
            sides.append(max(decode_image(labels.root / row.file).size))
    return max(_STEP * math.ceil(statistics.median(sides or [_MOST]) / _STEP), _LEAST)
