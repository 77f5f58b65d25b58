"""Reads the labels' word vectors from a word2vec (text or binary), GloVe or fastText .vec file."""

import bz2
import gzip
import io
import json
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from protoprop.data.vocabulary import Vocabulary
from protoprop.support.cache import cache_dir, cached_file
from protoprop.support.errors import InputError
from protoprop.support.hashing import sha256_hex

Vector = NDArray[np.float32]

# A compressed file is recognised by its first three bytes.
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_DECOMPRESSION_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
# These files are often mistaken for word vectors. Each is recognised by its first bytes.
_MISTAKEN_FILES = {
    (793712314).to_bytes(4, "little"): "a fastText model, not its .vec file",
    b"version https://git-lfs": "a Git LFS pointer, for which `git lfs pull` fetches the file",
}
# This matches what a zip archive may hold beside its vectors.
_IGNORED_MEMBERS = re.compile(
    r"(^|/)(\.|__MACOSX|readme|licen[cs]e)|(/|\.json|\.md)$", re.IGNORECASE
)
# Only ASCII spaces separate fields, as the words in published files hold other kinds of space.
_FIELD = re.compile(r"\S+", re.ASCII)
# The binary format has the header "count dim", and then a word whose numbers are not spelt out.
_BINARY_START = re.compile(rb"(\d+ (\d+)\n)\S+ (?![-+.,\deE \t]{2,}(\r?\n|$))")
_LONGEST_LINE = 1 << 20
# word2vec's GoogleNews vectors leave these out, and UT-Zappos has Shoes.Clogs.and.Mules.
_STOP_WORDS = "a", "and", "of", "to"


def load_word_vectors(path: str, vocabulary: Vocabulary) -> Vector:
    """Load a word vector for each attribute and object. This may fill the cache.

    A label that has no vector of its own gets the mean of its words' vectors.

    Args:
        path: A file of word vectors. It may be compressed, or be inside a zip archive, as in
            `glove.zip/glove.300d.txt`.
        vocabulary: The data's labels.

    Returns:
        An array of shape (attributes + objects, dim).

    Raises:
        InputError: The file is missing or unreadable, or has no vector for some label.
    """
    labels = vocabulary.attributes + vocabulary.objects
    table = _read_vectors(cache_word_vectors(path, vocabulary), "", _wanted_words(labels))
    return np.array([_lookup(label, table) for label in labels])


def cache_word_vectors(path: str, vocabulary: Vocabulary) -> Path:
    """Copy the vectors that the labels need into the cache, so that a large file is scanned once.

    Args:
        path: A file of word vectors, which may be compressed or inside a zip archive.
        vocabulary: The data's labels.

    Returns:
        The small cached file, in word2vec's text format.

    Raises:
        InputError: The file is missing or unreadable, or has no vector for some label.
    """
    source, member = _locate(Path(path).expanduser().absolute())
    labels = vocabulary.attributes + vocabulary.objects
    stat = source.stat()
    key = repr((source, member, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, labels))
    target = cache_dir() / "words" / f"{sha256_hex(key)[:24]}.vec"
    return cached_file(target, lambda: _vectors_for(labels, source, member))


def _vectors_for(labels: tuple[str, ...], source: Path, member: str) -> bytes:
    """Return the vectors that these labels need, in word2vec's text format."""
    table = _read_vectors(source, member, _wanted_words(labels))
    missing = sorted({label for label in labels if _lookup(label, table) is None})
    if missing:
        raise InputError(
            f"{source}: has no vector for {', '.join(map(repr, missing))}. "
            "Use a file in UTF-8 with a larger vocabulary, or add a line for each."
        )
    lines = [f"{word} {' '.join(map(str, vector))}\n" for word, vector in table.items()]
    dim = len(next(iter(table.values())))
    return f"{len(lines)} {dim}\n{''.join(lines)}".encode()


def _locate(path: Path) -> tuple[Path, str]:
    """Return the file on disk, and a member's name if the path leads into a zip archive, or ""."""
    if path.is_file():
        return path, ""
    for parent in path.parents:
        if zipfile.is_zipfile(parent):
            return parent, path.relative_to(parent).as_posix()
    raise InputError(f"word_vectors: there is no file {path}. Give its path.")


def _split_into_words(label: str) -> list[str]:
    return [word for word in re.split(r"[\s._-]+", label) if word]


def _spellings(label: str) -> list[str]:
    """Return the keys under which a file may hold this label's vector, the preferred one first."""
    phrase = "_".join(label.split())
    plain = [phrase, phrase.lower(), f"/c/en/{phrase.lower()}"]  # The last is ConceptNet's form.
    composed = [unicodedata.normalize("NFC", spelling) for spelling in plain]
    decomposed = [unicodedata.normalize("NFD", spelling) for spelling in plain]
    return plain + composed + decomposed


def _wanted_words(labels: tuple[str, ...]) -> set[str]:
    """Return every key that `_lookup` may ask for."""
    parts = [part for label in labels for part in (label, *_split_into_words(label))]
    return {spelling for part in parts for spelling in _spellings(part)}


def _lookup(label: str, table: dict[str, Vector]) -> Vector | None:
    """Return the label's own vector, or else the mean of its words', or None if one is missing.

    For example, Faux.Fur gets the mean of "faux" and "fur".
    """
    for spelling in _spellings(label):
        if spelling in table:
            return table[spelling]
    words = [word for word in _split_into_words(label) if word in table or word not in _STOP_WORDS]
    if not words or words == [label]:
        return None
    lookups = [_lookup(word, table) for word in words]
    vectors = [vector for vector in lookups if vector is not None]
    return np.mean(vectors, axis=0) if len(vectors) == len(words) else None


def _read_vectors(path: Path, member: str, wanted: set[str]) -> dict[str, Vector]:
    """Scan a file for the wanted words. A word that occurs twice keeps its first vector."""
    table: dict[str, Vector] = {}
    try:
        with _open_decompressed(path, member) as file:
            for word, vector in _entries(file, wanted):
                if not np.isfinite(vector).all():
                    raise ValueError(f"the vector of {word!r} is not finite")
                table.setdefault(word, vector)
    except InputError:
        raise
    except (ValueError, *_DECOMPRESSION_ERRORS) as error:
        raise InputError(
            f"{path}: not readable as word vectors: {error}. Give a word2vec, GloVe or "
            "fastText .vec file in UTF-8, with a word and its numbers on each line."
        ) from None
    return table


@contextmanager
def _open_decompressed(path: Path, member: str) -> Iterator[IO[bytes]]:
    """Open a file, or a member of a zip archive, and undo any gzip, bzip2 or xz compression."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if file.peek(4).startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if not _IGNORED_MEMBERS.search(name)]
            if not member and len(names) == 1:
                member = names[0]
            if member not in names:
                raise InputError(
                    f"word_vectors: {path} holds {', '.join(names) or 'no vectors'}. "
                    f"Name one file in it, as in {path}/{names[-1] if names else 'FILE'}."
                )
            file = stack.enter_context(io.BufferedReader(archive.open(member)))  # type: ignore[type-var]
        decompressor = _DECOMPRESSORS.get(file.peek(3)[:3])
        if decompressor:
            file = stack.enter_context(decompressor.open(file))
        yield file


def _entries(file: IO[bytes], wanted: set[str]) -> Iterator[tuple[str, Vector]]:
    """Detect whether the file is binary or text, and iterate over the wanted words' vectors."""
    start = file.read(_LONGEST_LINE)
    file.seek(0)
    for signature, description in _MISTAKEN_FILES.items():
        if start.startswith(signature):
            raise ValueError(f"it is {description}")
    header = _BINARY_START.match(start)
    if header:
        file.seek(header.end(1))
        return _binary_entries(file, wanted, dim=int(header[2]))
    # Decoding errors are let pass, as published files hold words that end within a character.
    lines = io.TextIOWrapper(file, encoding=json.detect_encoding(start), errors="replace")
    return _text_entries(lines, wanted)


def _text_entries(lines: IO[str], wanted: set[str]) -> Iterator[tuple[str, Vector]]:
    dim = 0  # The first line sets it.
    for line in lines:
        first_field = _FIELD.search(line)
        if not first_field or (dim and first_field[0] not in wanted):
            continue
        word, *numbers = _FIELD.findall(line)
        if not dim:
            is_header = len(numbers) == 1 and (word + numbers[0]).isdigit()
            if is_header:
                dim = int(numbers[0])
                continue
            dim = len(np.array(numbers, dtype=np.float32))  # This raises if they are not numbers.
            if not dim:
                break
        if len(numbers) < dim:
            raise ValueError(f"{word!r} has {len(numbers)} numbers, not {dim}")
        # A line with more fields is for a phrase with spaces, of which GloVe has a few.
        if len(numbers) == dim and word in wanted:
            yield word, np.array([float(number) for number in numbers], dtype=np.float32)
    if not dim:
        raise ValueError("its first line holds no vector")


def _binary_entries(file: IO[bytes], wanted: set[str], dim: int) -> Iterator[tuple[str, Vector]]:
    while encoded_word := _read_until_space(file):
        numbers = file.read(4 * dim)
        if len(numbers) < 4 * dim:
            raise ValueError("it ends in the middle of a vector")
        word = encoded_word.decode(errors="replace")
        if word in wanted:
            yield word, np.frombuffer(numbers, dtype="<f4")


def _read_until_space(file: IO[bytes]) -> bytes:
    """Read up to the next space or the end of the file, and strip any line breaks."""
    characters = iter(lambda: file.read(1).strip(b" "), b"")
    return b"".join(characters).strip()
