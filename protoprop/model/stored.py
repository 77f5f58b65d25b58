"""A trained model as the files of its folder, which a crash or a full disk never leaves broken.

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

WEIGHTS_FILE, CONFIG_FILE, IMAGES_FILE = "model.safetensors", "config.yaml", "images.json.gz"
_COMMITTED, _SCRATCH = ".next", ".next.partial"


def model_folder(path: str | os.PathLike[str]) -> Path:
    """Return the folder of the model that `path` means, which for a run is its `best/`."""
    folder = Path(path).expanduser()
    return folder / "best" if (folder / "best").is_dir() else folder


def model_file(folder: Path, name: str) -> Path:
    """Return where the model in `folder` has its file of that name."""
    pending = folder / _COMMITTED / name
    return pending if pending.exists() else folder / name


@dataclass(frozen=True)
class StoredModel:
    """A model that is not built, so it needs no device and can be sent to another machine.

    Args:
        card: Its description, which is `config.yaml`.
        weights: The content of `model.safetensors`.
        images: The content of `images.json.gz`, if it has one.
    """

    card: Card
    weights: bytes
    images: bytes | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read what is needed to run the model in `folder`, and check it against its checksums."""
        card = read_card(model_file(folder, CONFIG_FILE))
        weights = read_verified(model_file(folder, WEIGHTS_FILE), card.result.get("weights"))
        return cls(card, weights)

    def with_image_list(self, dataset: Dataset) -> Self:
        """Return the model with a record of the images and the columns that it was made from."""
        result = self.card.result | {"columns": dataset.columns, "lists_images": True}
        images = KnownImages.of(dataset).to_bytes()
        return replace(self, card=replace(self.card, result=result), images=images)

    def save(self, folder: Path) -> None:
        """Write the model to `folder`, which always holds either the earlier one or this one."""
        _move_into_place(folder)
        contents = {WEIGHTS_FILE: self.weights, CONFIG_FILE: self.card.to_yaml().encode()}
        if self.images is not None:
            contents[IMAGES_FILE] = self.images
        scratch = folder / _SCRATCH
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            for name, content in contents.items():
                with (scratch / name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            scratch.replace(folder / _COMMITTED)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    committed = folder / _COMMITTED
    if committed.is_dir():
        for file in sorted(committed.iterdir()):
            file.replace(folder / file.name)
        committed.rmdir()
