"""Semantic node features from a word2vec (text or binary), GloVe or fastText (.vec) file."""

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

_PACKINGS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"BZh": bz2, b"\xfd7z": lzma}
_PACKING_ERRORS = EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile
_NOT_VECTORS = {
    (793712314).to_bytes(4, "little"): "a fastText model, not its .vec file",
    b"version https://git-lfs": "a Git LFS pointer, for which `git lfs pull` fetches the file",
}
# What an archive holds beside its vectors.
_NOTES = re.compile(r"(^|/)(\.|__MACOSX|readme|licen[cs]e)|(/|\.json|\.md)$", re.IGNORECASE)
_FIELD = re.compile(r"\S+", re.ASCII)  # Published words hold other kinds of space.
_LONGEST_LINE = 1 << 20
# Left out of word2vec's GoogleNews vectors, and UT-Zappos has Shoes.Clogs.and.Mules.
_STOP_WORDS = "a", "and", "of", "to"


def node_features(path: str, vocabulary: Vocabulary) -> Vector:
    """A row for each attribute, then each object."""
    names = vocabulary.attributes + vocabulary.objects
    table = _read(extract(path, vocabulary), "", _wanted(names))
    return np.array([_lookup(name, table) for name in names])


def extract(path: str, vocabulary: Vocabulary) -> Path:
    """A small file with just the vectors that `vocabulary` needs; a big one is scanned once."""
    source, member = _locate(Path(path).expanduser().absolute())
    names = vocabulary.attributes + vocabulary.objects
    stat = source.stat()
    key = repr((source, member, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, names))
    target = cache_dir() / "words" / f"{sha256_hex(key)[:24]}.vec"
    return cached_file(target, lambda: _vectors_for(names, source, member))


def _vectors_for(names: tuple[str, ...], source: Path, member: str) -> bytes:
    """Return the vectors that these labels need, in word2vec's text format."""

    table = _read(source, member, _wanted(names))
    if missing := sorted({name for name in names if _lookup(name, table) is None}):
        raise InputError(
            f"{source}: has no vector for {', '.join(map(repr, missing))}. "
            "Use a file in UTF-8 with a larger vocabulary, or add a line for each."
        )
    lines = [f"{word} {' '.join(map(str, vector))}\n" for word, vector in table.items()]
    return f"{len(lines)} {len(next(iter(table.values())))}\n{''.join(lines)}".encode()


def _locate(path: Path) -> tuple[Path, str]:
    """The file, and the name of a member if the path leads on into a zip archive."""
    if path.is_file():
        return path, ""
    for archive in filter(zipfile.is_zipfile, path.parents):
        return archive, path.relative_to(archive).as_posix()
    raise InputError(f"word_vectors: there is no file {path}. Give its path.")


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[\s._-]+", name) if word]


def _spellings(name: str) -> list[str]:
    """The last is that of ConceptNet Numberbatch."""
    phrase = "_".join(name.split())
    plain = [phrase, phrase.lower(), f"/c/en/{phrase.lower()}"]
    composed = [unicodedata.normalize("NFC", spelling) for spelling in plain]
    return plain + composed + [unicodedata.normalize("NFD", spelling) for spelling in plain]


def _wanted(names: tuple[str, ...]) -> set[str]:
    parts = [part for name in names for part in (name, *_words(name))]
    return {spelling for part in parts for spelling in _spellings(part)}


def _lookup(name: str, table: dict[str, Vector]) -> Vector | None:
    """The name's own vector, or else the mean of its words': Faux.Fur is faux and fur."""
    for spelling in _spellings(name):
        if spelling in table:
            return table[spelling]
    words = [word for word in _words(name) if word in table or word not in _STOP_WORDS]
    found = [] if words == [name] else [_lookup(word, table) for word in words]
    vectors = [vector for vector in found if vector is not None]
    return np.mean(vectors, axis=0) if vectors and len(vectors) == len(words) else None


def _read(path: Path, member: str, wanted: set[str]) -> dict[str, Vector]:
    table: dict[str, Vector] = {}
    try:
        with _unpacked(path, member) as file:
            for word, vector in _entries(file, wanted):
                if not np.isfinite(vector).all():
                    raise ValueError(f"the vector of {word!r} is not finite")
                table.setdefault(word, vector)
    except InputError:
        raise
    except (ValueError, *_PACKING_ERRORS) as error:
        raise InputError(
            f"{path}: not readable as word vectors: {error}. Give a word2vec, GloVe or "
            "fastText .vec file in UTF-8, with a word and its numbers on each line."
        ) from None
    return table


@contextmanager
def _unpacked(path: Path, member: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        if file.peek(4).startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if not _NOTES.search(name)]
            if (member := member or "\n".join(names)) not in names:
                raise InputError(
                    f"word_vectors: {path} holds {', '.join(names) or 'no vectors'}. "
                    f"Name one file in it, as in {path}/{names[-1] if names else 'FILE'}."
                )
            file = stack.enter_context(io.BufferedReader(archive.open(member)))  # type: ignore[type-var]
        if packing := _PACKINGS.get(file.peek(3)[:3]):
            file = stack.enter_context(packing.open(file))
        yield file


def _entries(file: IO[bytes], wanted: set[str]) -> Iterator[tuple[str, Vector]]:
    start = file.read(_LONGEST_LINE)
    file.seek(0)
    for mark, kind in _NOT_VECTORS.items():
        if start.startswith(mark):
            raise ValueError(f"it is {kind}")
    # word2vec's "count dim", and then a word whose numbers are not spelt out.
    if header := re.match(rb"(\d+ (\d+)\n)\S+ (?![-+.,\deE \t]{2,}(\r?\n|$))", start):
        file.seek(header.end(1))
        return _binary_entries(file, wanted, int(header[2]))
    # Published files hold words that were cut off within a letter.
    return _text_entries(io.TextIOWrapper(file, json.detect_encoding(start), "replace"), wanted)


def _text_entries(lines: IO[str], wanted: set[str]) -> Iterator[tuple[str, Vector]]:
    dim = 0
    for line in lines:
        if not (head := _FIELD.search(line)) or (dim and head[0] not in wanted):
            continue
        word, *numbers = _FIELD.findall(line)
        if not dim and len(numbers) == 1 and (word + numbers[0]).isdigit():
            dim = int(numbers[0])
            continue
        if not dim and not (dim := len(np.array(numbers, dtype=np.float32))):
            break
        if len(numbers) < dim:
            raise ValueError(f"{word!r} has {len(numbers)} numbers, not {dim}")
        if len(numbers) == dim and word in wanted:  # more fields are a phrase, as GloVe has a few
            yield word, np.array([float(number) for number in numbers], dtype=np.float32)
    if not dim:
        raise ValueError("its first line holds no vector")


def _binary_entries(file: IO[bytes], wanted: set[str], dim: int) -> Iterator[tuple[str, Vector]]:
    while raw := b"".join(iter(lambda: file.read(1).strip(b" "), b"")).strip():
        numbers = file.read(4 * dim)
        if len(numbers) < 4 * dim:
            raise ValueError("it ends in the middle of a vector")
        if (word := raw.decode(errors="replace")) in wanted:
            yield word, np.frombuffer(numbers, dtype="<f4")
