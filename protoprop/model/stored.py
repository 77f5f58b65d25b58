"""A trained model as the files of its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from protoprop.model.card import Card, read_card
from protoprop.model.file import read_verified
from protoprop.support.files import replacing

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.yaml"


@dataclass(frozen=True)
class StoredModel:
    """A model that is not built, so it needs no device and can be sent to another machine.

    Args:
        card: Its description, which is `config.yaml`.
        weights: The content of `model.safetensors`.
    """

    card: Card
    weights: bytes

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the model in `folder`, and check its files against their checksums."""
        card = read_card(folder / CONFIG_FILE)
        return cls(card, read_verified(folder / WEIGHTS_FILE, card.result.get("weights")))

    def save(self, folder: Path) -> None:
        """Write the model to `folder`, in place of any that is there."""
        with replacing(folder / CONFIG_FILE) as config, replacing(folder / WEIGHTS_FILE) as weights:
            weights.write_bytes(self.weights)
            config.write_text(self.card.to_yaml(), encoding="utf-8")
            # A crash between the two renames must not pair new weights with an old description.
            (folder / CONFIG_FILE).unlink(missing_ok=True)
