"""Settings name files, such as weights, which the driver fetches once and each training finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from protoprop.backbones.sources import (
    config_files,
    fetch_repository,
    fetch_text_tower,
    fetch_weights,
    is_adapter,
    model_and_tokenizer_files,
    model_files,
)
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods import text_features
from protoprop.methods.word_vectors import cache_word_vectors, load_word_vectors
from protoprop.settings import Settings
from protoprop.support.hashing import checksum, file_sha256, sha256_hex


@dataclass(frozen=True)
class NamedFiles:
    """The fetched file or folder for each value of the settings that name one.

    Args:
        weights: The weights, for each pair of `backbone` and `weights`.
        word_vectors: The vocabulary's part of the word vectors, for each `word_vectors`.
        backbones: The folder with the configuration, for each `backbone` that is a repository.
        texts: The text tower's folder and the file with the labels' text features, for each
            combination of `backbone`, `weights`, `text_encoder` and `prompt`.
    """

    weights: dict[tuple[str, str], Path]
    word_vectors: dict[str, Path]
    backbones: dict[str, Path] = field(default_factory=dict, kw_only=True)
    texts: dict[tuple[str, ...], tuple[Path, Path]] = field(default_factory=dict, kw_only=True)

    @property
    def paths(self) -> set[Path]:
        """All the fetched files and folders."""
        text_paths = (path for tower_and_file in self.texts.values() for path in tower_and_file)
        return {
            *text_paths,
            *self.backbones.values(),
            *self.weights.values(),
            *self.word_vectors.values(),
        }

    def localise(self, settings: Settings) -> Settings:
        """Replace the names of files in settings by their paths on this machine.

        Args:
            settings: Settings that name the same files as one of the variants that were fetched.

        Returns:
            A copy of the settings with local paths, so that a training downloads nothing.
        """
        paths = {
            "backbone": self.backbones.get(settings.backbone),
            "weights": self.weights.get((settings.backbone, settings.weights)),
            "word_vectors": self.word_vectors.get(settings.word_vectors or ""),
        }
        if settings.uses_text_features:
            paths["text_encoder"], paths["text_features_file"] = self.texts[_text_key(settings)]
        local_paths: dict[str, Any] = {
            name: str(self._local_path(path)) for name, path in paths.items() if path
        }
        return replace(settings, **local_paths)

    def _local_path(self, path: Path) -> Path:
        """Return where a fetched path is on this machine. A remote worker's subclass copies it."""
        return path


def _text_key(settings: Settings) -> tuple[str, ...]:
    return settings.backbone, settings.weights, settings.text_encoder, settings.prompt


def fetch_files(variants: Sequence[Settings], vocabulary: Vocabulary) -> NamedFiles:
    """Fetch every file that some settings name, downloading those that are missing.

    This also writes the vocabulary's word vectors and text features to the cache.

    Args:
        variants: Settings for each combination of files that the trainings may name.
        vocabulary: The labels, to which word vectors are cut down.

    Returns:
        The absolute path of each file.

    Raises:
        InputError: If a file cannot be found, downloaded or read.
    """
    vector_names = {
        settings.word_vectors
        for settings in variants
        if settings.uses_word_vectors and settings.word_vectors
    }
    files = NamedFiles(
        weights={},
        word_vectors={
            name: cache_word_vectors(name, vocabulary).absolute() for name in sorted(vector_names)
        },
    )
    by_weights = {(settings.backbone, settings.weights): settings for settings in variants}
    for key, settings in sorted(by_weights.items()):
        if settings.backbone_is_repository:
            files.backbones[settings.backbone] = fetch_repository(settings).absolute()
        weights_path = fetch_weights(settings)
        if weights_path:
            files.weights[key] = weights_path.absolute()
    for settings in variants:
        if settings.uses_text_features:
            features_file = text_features.cache_text_features(settings, vocabulary).absolute()
            files.texts[_text_key(settings)] = fetch_text_tower(settings).absolute(), features_file
    return files


def file_digests(variants: Sequence[Settings], vocabulary: Vocabulary) -> dict[str, str]:
    """Fetch the files that some settings name, and checksum what a training reads of them.

    Args:
        variants: Settings for each combination of files that the trainings may name.
        vocabulary: The labels. Only their word vectors count.

    Returns:
        A checksum under each readable name, such as "backbone facebook/dinov2-small". That of a
        folder from the Hub is followed by its revision.

    Raises:
        InputError: If a file cannot be found, downloaded or read.
    """
    files = fetch_files(variants, vocabulary)
    digests = {
        f"backbone {name}": _digest(folder, config_files(folder))
        for name, folder in files.backbones.items()
    }
    for (backbone, weights), path in files.weights.items():
        name = f"weights of {backbone}" if weights == "torchvision" else f"weights {weights}"
        digests[name] = _digest(path, model_files(path))
        if is_adapter(path):
            base = files.backbones[backbone]
            digests[f"weights under the adapter on {backbone}"] = _digest(base, model_files(base))
    for name in files.word_vectors:
        vectors = load_word_vectors(name, vocabulary).tobytes()
        digests[f"word_vectors {name}"] = sha256_hex(vectors)[:16]

    tower_folders = {}
    for (backbone, _, text_encoder, _), (folder, _) in files.texts.items():
        tower_folders[backbone if text_encoder == "auto" else text_encoder] = folder
    for name, folder in tower_folders.items():
        digests[f"text_encoder {name}"] = _digest(folder, model_and_tokenizer_files(folder))
    return digests


def changed_files(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Compare two results of `file_digests`.

    Args:
        recorded: The earlier result.
        current: The later one.

    Returns:
        The names in both whose content differs. A new revision of the same content is no change.
    """
    return [
        name
        for name, digest in recorded.items()
        if current.get(name, digest).split()[0] != digest.split()[0]
    ]


def _digest(source: Path, files: list[Path]) -> str:
    """Return the files' checksum, with the revision if `source` is a snapshot from the Hub."""
    digest = checksum(list(map(file_sha256, files)))
    return f"{digest} (revision {source.name})" if source.parent.name == "snapshots" else digest


def without_unread_files(settings: Settings) -> Settings:
    """Drop `word_vectors` from settings whose training would not open that file.

    Args:
        settings: Any settings.

    Returns:
        Settings for the same training.
    """
    return settings if settings.uses_word_vectors else replace(settings, word_vectors=None)
