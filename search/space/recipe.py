"""What a space leaves to the machine and the images. A run stores the choice among its defaults."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from protoprop.data.images.decoding import ImageError, decoded
from protoprop.data.labels import Labels
from protoprop.data.readers.layouts import read_labels
from search.space.document import Document, Keys
from search.space.schema import Space

WITHOUT_GPU = "without_gpu"
# Who sets one of these, or names a backbone of ours, has a recipe of their own.
_OWN_RECIPE = "weights", "freeze", "tuned_blocks", "adapter"
# Sides are whole patches of 14 px. Below the least, a ViT has too few of them.
_STEP, _LEAST, _MOST, _SAMPLE = 28, 84, 224, 32
# Smaller data gets smaller batches, so that an epoch has about as many steps.
_ROWS_PER_BATCH_ROW, _LEAST_BATCH, _MOST_BATCH = 64, 16, 128


def lacks_gpu(document: Document, changes: Sequence[tuple[Keys, Any, str]]) -> bool:
    """Whether the section `without_gpu` applies to a new run on this machine."""
    given = {keys: value for keys, value, _ in changes}
    backbone = str(given.get(("parameters", "backbone"), "/"))
    if "/" not in backbone or any(("parameters", name) in given for name in _OWN_RECIPE):
        return False
    resources = document.values.get("resources")
    stated = resources.get("gpus_per_trial") if isinstance(resources, dict) else None
    if given.get(("resources", "gpus_per_trial"), stated) == 0:
        return True
    import torch

    return not torch.cuda.is_available()


def quickest_precision() -> str:
    from protoprop.support.devices import cpu_has_bfloat16

    return "bfloat16" if cpu_has_bfloat16() else "auto"


def fitted(space: Space, unsized: bool) -> Space:
    """With the defaults that depend on the data. unsized: whether `image_size` was `auto`."""
    labels, stored = read_labels(space.data), space.to_dict()
    if unsized:
        stored["data"]["image_size"] = stored["defaults"]["data"]["image_size"] = _own_size(labels)
    if space.recipe:
        batch = 2 ** int(math.log2(max(len(labels.rows) / _ROWS_PER_BATCH_ROW, 1)))
        stored["defaults"]["settings"]["batch_size"] = min(max(batch, _LEAST_BATCH), _MOST_BATCH)
    return Space.model_validate(stored)


def _own_size(labels: Labels) -> int:
    """Just above the longer side of a typical image."""
    sides = []
    for row in labels.rows[:: max(1, len(labels.rows) // _SAMPLE)]:
        with suppress(ImageError):  # the data's check names it
            sides.append(max(decoded(labels.root / row.file).size))
    side = _STEP * math.ceil(statistics.median(sides or [_MOST]) / _STEP)
    return min(max(side, _LEAST), _MOST)
