"""What a space leaves to the machine and the images. A run stores the choice among its defaults."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from protoprop.data.images.decoding import ImageError, decoded
from protoprop.data.readers.layouts import read_labels
from protoprop.settings import DataConfig
from search.space.document import Document, Keys

WITHOUT_GPU = "without_gpu"
# Who sets one of these, or names a backbone of ours, has a recipe of their own.
_OWN_RECIPE = "weights", "freeze", "tuned_blocks", "adapter"
# Sides are whole patches of 14 px. Below the least, a ViT has too few of them.
_STEP, _LEAST, _MOST, _SAMPLE = 28, 84, 224, 32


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


def own_size(data: DataConfig) -> int:
    """For `image_size: auto`: just above the longer side of a typical image."""
    labels, sides = read_labels(data), []
    for row in labels.rows[:: max(1, len(labels.rows) // _SAMPLE)]:
        with suppress(ImageError):  # the data's check names it
            sides.append(max(decoded(labels.root / row.file).size))
    side = _STEP * math.ceil(statistics.median(sides or [_MOST]) / _STEP)
    return min(max(side, _LEAST), _MOST)
