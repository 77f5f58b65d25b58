import bz2
import gzip
import io
import lzma
import unicodedata
import zipfile

import numpy as np
import pytest

from protoprop import InputError
from protoprop.data import Vocabulary
from protoprop.methods.word_vectors import load_word_vectors

WORDS = {"the": [9, 9], "faux": [1, 0], "fur": [0, 3], "ice_cream": [0.5, -2], "größe": [4, 4]}
TEXT = "".join(f"{word} {x} {y}\n" for word, (x, y) in WORDS.items())
BINARY = b"5 2\n" + b"".join(
    word.encode() + b" " + np.array(vector, "<f4").tobytes() + b"\n"
    for word, vector in WORDS.items()
)


def read(path, content, *objects):
    path.write_bytes(content)
    return load_word_vectors(
        str(path), Vocabulary(("Faux.Fur",), objects, np.empty(0), np.empty(0))
    )


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


FORMS = {
    "glove": TEXT.encode(),
    "vec": f"5 2\n{TEXT}".encode(),
    "windows": f"5 2\n{TEXT}".replace("\n", " \r\n").encode("utf-8-sig"),
    "utf-16": f"5 2\n{TEXT}".encode("utf-16"),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "tabs": TEXT.replace(" ", "\t").encode(),
    "blank": f"\n{TEXT}".encode(),
    "phrase": TEXT.replace("faux", "fur coat 7 7\nfur\xa0 7 7\nfaux").encode(),
    "cut letter": TEXT.encode().replace(b"faux", b"fur\xc3 7 7\nfaux"),
    "numberbatch": "".join(f"/c/en/{line}" for line in TEXT.splitlines(True)).encode(),
    "word2vec": BINARY,
    "gensim": BINARY.replace(b"\n", b"").replace(b"5 2", b"5 2\n"),
    "gzip": gzip.compress(BINARY),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zip": zipped({"README": "", "__MACOSX/._w.bin": "", "vectors/": "", "vectors/w.bin": BINARY}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_format_gives_the_same_vectors(tmp_path, form):
    vectors = read(tmp_path / "words", FORMS[form], "Ice cream", "größe")
    assert vectors.tolist() == [[0.5, 1.5], [0.5, -2], [4, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.replace("fur", "fir").encode(), "no vector for 'Faux.Fur'"),
        (TEXT.replace("0 3", "0").encode(), "has 1 numbers, not 2"),
        (TEXT.replace("0 3", "0 nan").encode(), "not finite"),
        (BINARY[:-5], "ends in the middle"),
        ((793712314).to_bytes(4, "little") + bytes(20), r"\.vec"),
        (b"", "holds no vector"),
        (gzip.compress(b"")[:10] + b"\xff" * 20, "not readable"),
        (zipped({"words": TEXT})[:-30], "not readable"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (f"My vectors\n{TEXT}".encode(), "not readable.*'vectors'"),
    ],
    ids=["absent", "short", "nan", "truncated", "fasttext", "empty", "gzip", "zip", "lfs", "title"],
)
def test_a_bad_file_names_its_fault(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "words", content)


def test_a_stop_word_that_the_file_lacks_is_passed_over(tmp_path):
    assert read(tmp_path / "words", TEXT.encode(), "Fur.and.Faux").tolist() == [[0.5, 1.5]] * 2


def test_one_of_an_archives_several_files_has_to_be_named(tmp_path):
    files = {"glove.1d.txt": "faux 1\nfur 2\n", "glove.2d.txt": TEXT}
    with pytest.raises(InputError, match=r"holds glove.1d.txt, glove.2d.txt.*glove.zip/glove.2d"):
        read(tmp_path / "glove.zip", zipped(files))
    vocabulary = Vocabulary(("Faux.Fur",), (), np.empty(0), np.empty(0))
    found = [load_word_vectors(str(tmp_path / "glove.zip" / name), vocabulary) for name in files]
    assert [vectors.tolist() for vectors in found] == [[[1.5]], [[0.5, 1.5]]]
