"""The configuration of a data set, which is the section `data` of a space file."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from protoprop.settings.fields import ValidatedConfig, option
from protoprop.settings.shared import SharedSettings

BUILTIN_ROOT = "builtin:shapes"
DEFAULT_UNSEEN = 0.4  # This is the fraction of pairs that a new split makes unseen.

DuplicateRule = Literal["similar", "alike", "identical"]
SplitMethod = Literal["fair", "stable", "balanced"]


@dataclass(frozen=True)
class DataConfig(ValidatedConfig):
    """The location of a data set, how it is read and split, and how its images are framed.

    Each argument is also a key under `data` in a space file. A key that chooses a split has no
    effect on data of another kind, and gives a warning there.

    Args:
        root: A labels table, a folder, an archive or a folder of archives, whose layout is
            detected, or `builtin:shapes`. A relative path starts at the working directory.
        image_size: The width and height in pixels of the square images that a model sees, unless
            the setting `image_size` overrides it. A space may give `auto`, which is a typical
            image's longer edge, rounded up to a multiple of 28, from 84 to 224.
        decode_size: The size in pixels at which images are decoded and cached, and from which each
            model resizes them, or None for each model's own size; only models that share it can be
            combined. A space may give `auto`, which is the images' own size, rounded as for
            `image_size`, up to the largest size that is searched.
        crop: How an image is made square: `whole` resizes all of it, and `pad` keeps its
            proportions between grey bars. `center` is the benchmarks' crop (for 224, resize to 256
            and take the middle), which cuts off the ends of wide images.
        white: The pixel value that stands for white in 16-bit and float images, or None to infer it
            from the training images. 255 accepts a data set that is almost black, and 0 scales each
            file by its own type and values.
        split: The ratio of unseen to seen pairs, such as `4:6`, for AO-CLEVr and the built-in
            shapes.
        variant: The variant of AO-CLEVr's splits. Validation and test share their unseen pairs in
            `VT`, but not in `UV`.
        split_id: Which of AO-CLEVr's random splits of that ratio to use. The published ones are 0
            to 2.
        seen_seed: The seed in the name of AO-CLEVr's split file (`seen_seed_0`). The published ones
            are 0 to 2.
        images_per_pair: The number of training images that the built-in shapes draw for each seen
            pair.
        columns: A mapping from `image`, `attribute`, `object`, `split` or `group` to a table's name
            for that column, where `attribute` may have a list of columns, and an empty name means
            no column. It may also map `train`, `val`, `test` and `unused` to their codes in the
            split column, as in `{split: fold, train: "0,1,2", val: 3, test: 4}`.
        separator: The text between the values in a table's attribute cell, of which any then counts
            as correct. With None, a cell that holds several values is an error.
        cells: With `auto`, a table's cells are read as their writers meant them: R's `NA` as a
            blank, `{red,green}` and `[0 2]` as lists, and `'=1` as `=1`. `text` takes these as they
            are written.
        unseen: The fraction of pairs that a new split makes unseen, give or take a quarter of it.
            None means 0.4, or as little as 0.1 if the `group` column would otherwise leave over 15%
            of the rows unused.
        unseen_pairs: Whether validation and test get `different` unseen pairs, in a new split or in
            the built-in shapes. With `same`, each unseen pair's images are divided between them.
        split_method: The algorithm of a new split. `stable` and `balanced` reproduce earlier
            releases' splits, which unlike `fair` do not ensure that training can teach every label,
            that it keeps enough images, or that validation and test are alike.
        split_seed: The seed of a new split, of a validation split that is taken from the training
            images, and of the built-in shapes' unseen pairs.
        copies: Which images count as duplicates, and so stay in one split: `identical` files only,
            also near-duplicates by a strict rule (`alike`), or also those of one label by a looser
            rule (`similar`). In a benchmark's published split, only identical files count.
        encoding: The code page, such as `cp1252`, of tables and of the names in archives and
            folders that are not Unicode. With None, those are refused; Unicode is read as such
            either way.
        missing: Whether a row whose image file is missing is an `error`, or is left out (`skip`)
            after the split is made. A damaged image is an error either way.
        names: A mapping from a label to its wording in a prompt, such as `{Boots.Mid-Calf: mid-calf
            boots}`. Any other label is split into lower-case words at its dots, hyphens,
            underscores and inner capitals.

    Raises:
        InputError: If a value has the wrong type or is out of bounds.

    Example:
        >>> from protoprop import DataConfig
        >>> data = DataConfig(root="labels.csv", image_size=112, columns={"attribute": "finish"})
        >>> data.crop
        'whole'
    """

    root: str = BUILTIN_ROOT
    image_size: int = option(224, low=16, high=1024)
    decode_size: int | None = option(None, low=16, high=1024)
    crop: Literal["whole", "pad", "center"] = "whole"
    white: float | None = option(None, low=0)

    split: str = "4:6"
    variant: Literal["VT", "UV"] = "VT"
    split_id: int = option(0, low=0, high=99)
    seen_seed: int = option(0, low=0)
    images_per_pair: int = option(150, low=1)

    columns: dict[str, Any] = field(default_factory=dict)
    separator: str | None = None
    cells: Literal["auto", "text"] = "auto"
    unseen: float | None = option(None, above=0, high=1)
    unseen_pairs: Literal["same", "different"] = "different"
    split_method: SplitMethod = "fair"
    split_seed: int = option(0, low=0)
    copies: DuplicateRule = "similar"
    encoding: str | None = None
    missing: Literal["error", "skip"] = "error"
    names: dict[str, Any] = field(default_factory=dict)

    @property
    def label_phrases(self) -> dict[str, str]:
        """The mapping `names` as text, without its empty entries."""
        return {
            str(label): str(phrase) for label, phrase in self.names.items() if phrase is not None
        }

    def with_image_size_of(self, settings: SharedSettings) -> Self:
        """Return the configuration at the image size of one training.

        Args:
            settings: The training's settings, whose `image_size` overrides this one unless it is
                None.

        Returns:
            A copy with the image size that the model sees.
        """
        return replace(self, image_size=settings.image_size or self.image_size)
