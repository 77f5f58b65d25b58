"""The files that settings name: fetched once by a driver, and then found by each training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from protoprop.backbones.sources import (
    config_files,
    fetch_repository,
    fetch_text_tower,
    fetch_weights,
    files_of,
    is_adapter,
    text_files,
)
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods import text_features
from protoprop.methods.word_vectors import extract, node_features
from protoprop.settings import Settings
from protoprop.support.hashing import checksum, file_sha256, sha256_hex


@dataclass(frozen=True)
class NamedFiles:
    """Each setting's values -> the file or folder that each means. Weights go by backbone too.

    texts: by `_text_key`, a text tower's folder and the file with the labels' features.
    """

    weights: dict[tuple[str, str], Path]
    word_vectors: dict[str, Path]
    backbones: dict[str, Path] = field(default_factory=dict, kw_only=True)
    texts: dict[tuple[str, ...], tuple[Path, Path]] = field(default_factory=dict, kw_only=True)

    @property
    def paths(self) -> set[Path]:
        texts = (path for both in self.texts.values() for path in both)
        return {
            *texts,
            *self.backbones.values(),
            *self.weights.values(),
            *self.word_vectors.values(),
        }

    def localise(self, settings: Settings) -> Settings:
        """`settings` with paths on this machine in place of those names."""
        paths = {
            "backbone": self.backbones.get(settings.backbone),
            "weights": self.weights.get((settings.backbone, settings.weights)),
            "word_vectors": self.word_vectors.get(settings.word_vectors or ""),
        }
        if settings.uses_text:
            paths["text_encoder"], paths["text_features_file"] = self.texts[_text_key(settings)]
        here: dict[str, Any] = {name: str(self._here(p)) for name, p in paths.items() if p}
        return replace(settings, **here)

    def _here(self, path: Path) -> Path:
        """For a subclass whose files are on another machine."""
        return path


def _text_key(settings: Settings) -> tuple[str, ...]:
    return settings.backbone, settings.weights, settings.text_encoder, settings.prompt


def fetch_files(variants: Sequence[Settings], vocabulary: Vocabulary) -> NamedFiles:
    """Downloads what is missing. Word vectors are cut down to this vocabulary."""
    words = sorted({s.word_vectors for s in variants if s.uses_words and s.word_vectors})
    files = NamedFiles({}, {name: extract(name, vocabulary).absolute() for name in words})
    for key, settings in sorted({(s.backbone, s.weights): s for s in variants}.items()):
        if settings.from_repository:
            files.backbones[settings.backbone] = fetch_repository(settings).absolute()
        if path := fetch_weights(settings):
            files.weights[key] = path.absolute()
    for settings in (settings for settings in variants if settings.uses_text):
        features = text_features.extract(settings, vocabulary).absolute()
        files.texts[_text_key(settings)] = fetch_text_tower(settings).absolute(), features
    return files


def file_digests(variants: Sequence[Settings], vocabulary: Vocabulary) -> dict[str, str]:
    """A readable name -> a digest of what training reads there, and then any hub revision."""
    files = fetch_files(variants, vocabulary)
    digests = {
        f"backbone {name}": _digest(folder, config_files(folder))
        for name, folder in files.backbones.items()
    }
    for (backbone, weights), path in files.weights.items():
        name = f"weights of {backbone}" if weights == "torchvision" else f"weights {weights}"
        digests[name] = _digest(path, files_of(path))
        if is_adapter(path):
            base = files.backbones[backbone]
            digests[f"weights under the adapter on {backbone}"] = _digest(base, files_of(base))
    for name in files.word_vectors:
        vectors = node_features(name, vocabulary).tobytes()
        digests[f"word_vectors {name}"] = sha256_hex(vectors)[:16]
    towers = {name if name != "auto" else own: t[0] for (own, _, name, _), t in files.texts.items()}
    return digests | {f"text_encoder {n}": _digest(f, text_files(f)) for n, f in towers.items()}


def changed_files(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """The names in both whose content differs. A new revision of the same content is no change."""
    return [
        name
        for name, digest in recorded.items()
        if current.get(name, digest).split()[0] != digest.split()[0]
    ]


def _digest(place: Path, files: list[Path]) -> str:
    digest = checksum(list(map(file_sha256, files)))
    return f"{digest} (revision {place.name})" if place.parent.name == "snapshots" else digest


def without_unread_files(settings: Settings) -> Settings:
    """The same training, naming no file that it does not open."""
    return settings if settings.uses_words else replace(settings, word_vectors=None)
