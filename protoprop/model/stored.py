"""Read and write a model's folder, which a crash or a full disk never leaves broken.

A new model is written whole into a scratch folder, which one rename then makes `.next`. Its files
move into place from there, and until they all have, a reader takes each from `.next` first.
"""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from protoprop.data import Dataset
from protoprop.model.card import Card, read_card
from protoprop.model.known_images import KnownImages
from protoprop.model.serialisation import read_verified

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.yaml"
IMAGES_FILE = "images.json.gz"
_COMMITTED_FOLDER = ".next"
_SCRATCH_FOLDER = ".next.partial"


def model_folder(path: str | os.PathLike[str]) -> Path:
    """Return the folder of the model that a user's path refers to.

    Args:
        path: A run folder or a model's folder. It may start with `~`.

    Returns:
        Its `best/` if it has one, or else the path itself, whether or not that exists.
    """
    folder = Path(path).expanduser()
    return folder / "best" if (folder / "best").is_dir() else folder


def model_file(folder: Path, name: str) -> Path:
    """Return the path from which one of a model's files is to be read.

    Args:
        folder: The model's folder.
        name: The file's name, such as `CONFIG_FILE`.

    Returns:
        The file in `.next` if an unfinished save has left it there, or else that in the folder.
    """
    pending = folder / _COMMITTED_FOLDER / name
    return pending if pending.exists() else folder / name


@dataclass(frozen=True)
class StoredModel:
    """This holds the content of a model's files.

    The model is not built, so it needs no device and can be sent to another machine.

    Args:
        card: Its description, which is `config.yaml`.
        weights: The content of `model.safetensors`.
        images: The content of `images.json.gz`, or None if it has none or that was not read.
    """

    card: Card
    weights: bytes
    images: bytes | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a model's card and weights, and verify their checksums.

        Args:
            folder: The model's folder.

        Returns:
            The model without its list of images, which is not needed to run it.

        Raises:
            InputError: A file is damaged.
            OSError: A file is missing or cannot be read.
        """
        card = read_card(model_file(folder, CONFIG_FILE))
        weights = read_verified(model_file(folder, WEIGHTS_FILE), card.result.get("weights"))
        return cls(card, weights)

    def with_image_list(self, dataset: Dataset) -> Self:
        """Return a copy that records the images and the table columns that it was made from.

        Args:
            dataset: The model's data. The image files of all its splits are scanned.

        Returns:
            The copy, with `images` set. Nothing is saved.
        """
        result = self.card.result | {"columns": dataset.columns, "lists_images": True}
        images = KnownImages.of(dataset).to_bytes()
        return replace(self, card=replace(self.card, result=result), images=images)

    def save(self, folder: Path) -> None:
        """Write the model's files atomically.

        Args:
            folder: It is created if necessary, and always holds either the earlier model or this.
        """
        _move_into_place(folder)  # An earlier save may have been interrupted.
        contents = {WEIGHTS_FILE: self.weights, CONFIG_FILE: self.card.to_yaml().encode()}
        if self.images is not None:
            contents[IMAGES_FILE] = self.images
        scratch = folder / _SCRATCH_FOLDER
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            for name, content in contents.items():
                with (scratch / name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            scratch.replace(folder / _COMMITTED_FOLDER)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    """Finish a save that was committed to `.next`, and discard one that was not."""
    shutil.rmtree(folder / _SCRATCH_FOLDER, ignore_errors=True)
    committed = folder / _COMMITTED_FOLDER
    if committed.is_dir():
        for file in sorted(committed.iterdir()):
            file.replace(folder / file.name)
        committed.rmdir()
