"""The keys under `data`. docs/data.md describes each."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from protoprop.settings.fields import ValidatedConfig, option
from protoprop.settings.shared import SharedSettings

BUILTIN_ROOT = "builtin:shapes"
DEFAULT_UNSEEN = 0.4

CopyRule = Literal["similar", "alike", "identical"]
SplitMethod = Literal["fair", "stable", "balanced"]


@dataclass(frozen=True)
class DataConfig(ValidatedConfig):
    """Where a data set is, which of its splits to use, and how its images are framed."""

    root: str = BUILTIN_ROOT
    image_size: int = option(224, low=16, high=1024)
    # The side at which images are decoded, from which a model resizes them. None is its own size.
    decode_size: int | None = option(None, low=16, high=1024)
    crop: Literal["whole", "pad", "center"] = "whole"
    # In images of more than 8 bits. None takes it from the training images; 0 goes file by file.
    white: float | None = option(None, low=0)

    # AO-CLEVr and the built-in shapes: unseen:seen pairs.
    split: str = "4:6"
    # AO-CLEVr.
    variant: Literal["VT", "UV"] = "VT"
    split_id: int = option(0, low=0, high=99)
    seen_seed: int = option(0, low=0)
    # The built-in shapes: training images drawn for each seen pair.
    images_per_pair: int = option(150, low=1)

    # Tables: our name for a column -> the table's. `attribute` may have several.
    columns: dict[str, Any] = field(default_factory=dict)
    # Tables: what stands between the values of an attribute's cell, if it may hold several.
    separator: str | None = None
    # Tables: `text` takes NA, lists without quotes and a leading apostrophe as they are written.
    cells: Literal["auto", "text"] = "auto"
    # Tables and folders that bring no split of their own. None is `DEFAULT_UNSEEN`, or less where
    # groups would leave many rows unused.
    unseen: float | None = option(None, above=0, high=1)
    unseen_pairs: Literal["same", "different"] = "different"
    split_method: SplitMethod = "fair"
    split_seed: int = option(0, low=0)
    # Which images stay on one side of a split, as copies of each other.
    copies: CopyRule = "similar"
    # Of a table's text and an archive's names; None reads only Unicode.
    encoding: str | None = None
    # What becomes of a row whose image file is gone.
    missing: Literal["error", "skip"] = "error"
    # A label -> its words in a prompt.
    names: dict[str, Any] = field(default_factory=dict)

    @property
    def label_phrases(self) -> dict[str, str]:
        return {str(label): str(words) for label, words in self.names.items() if words is not None}

    def sized_for(self, settings: SharedSettings) -> Self:
        """With the settings' own `image_size`, if they have one."""
        return replace(self, image_size=settings.image_size or self.image_size)
