"""A safe reader of pickles and `torch.save` files, which imports nothing that a file names."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from protoprop.data.readers.text import MAX_BYTES, read_bytes
from protoprop.support.errors import InputError

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
# Published files may hold these libraries' objects under keys that we do not need.
_SKIPPED_PACKAGES = ("torch", "pandas", "pathlib", "argparse")


def load_pickle(path: Path) -> Any:
    """Load a pickle or a `torch.save` file as plain data, without running any of its code.

    Args:
        path: The file, of at most 512 MiB.

    Returns:
        Its content. NumPy's scalars become Python's, and its arrays become lists. Objects of torch,
        pandas, pathlib and argparse, including tensors, become empty placeholders.

    Raises:
        InputError: If the file is unreadable or damaged, or names any other class or function.
    """
    raw = read_bytes(path)
    try:
        stream = io.BytesIO(_pickle_in_zip(raw) if raw.startswith(b"PK") else raw)
        first = _SafeUnpickler(stream, encoding="latin1").load()
        if first != _TORCH_MAGIC:
            return first
        # In torch.save's old format, three more pickles follow the magic number.
        _version, _system, data = [
            _SafeUnpickler(stream, encoding="latin1").load() for _ in range(3)
        ]
        return data
    except InputError as error:
        raise InputError(f"{path}: {error} Download the published file again.") from None
    # The pickle module documents no complete list of what damaged input raises.
    except Exception as error:
        raise InputError(
            f"{path}: damaged or not a pickle ({error or type(error).__name__}). Download it again."
        ) from None


def _pickle_in_zip(raw: bytes) -> bytes:
    """Return the pickle inside a file of torch.save's zip format."""
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/data.pkl") and member.file_size <= MAX_BYTES:
                return archive.read(member)
    raise ValueError(f"no data.pkl of at most {MAX_BYTES // 2**20} MiB inside")


class _Skipped:
    """This stands in for an object that we do not need, and discards its content."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# NumPy's own constructors trust their arguments down to raw pointers, so the next two classes
# stand in for them.


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.byte_order = "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def to_array(self, data: bytes | str | list[Any]) -> np.ndarray:
        if isinstance(data, list):
            return np.fromiter(data, dtype=object)
        if not re.fullmatch(r"[<>=|][biufSU]\d+", self.byte_order + self.code):
            raise ValueError(f"a NumPy value of type {self.code}")
        # Python 2 wrote bytes as text.
        raw = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(raw, self.byte_order + self.code)


class _Array(list[Any]):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self[:] = _to_nested_lists(data, dtype, shape, "F" if is_fortran else "C")


def _to_nested_lists(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> list[Any]:
    values = dtype.to_array(data)
    if not values.size:
        return []
    if isinstance(data, list):
        # An array of objects is stored row by row, whatever its order in memory.
        order = "C"
    return np.atleast_1d(values.reshape(shape, order=order)).tolist()


# A pickle may call only these names, each of which is replaced by something harmless.
_STAND_INS = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.list": list,
    "builtins.tuple": tuple,
    "builtins.dict": dict,
    "builtins.bytes": lambda: b"",
    "collections.OrderedDict": lambda items=(): dict(items),
    "collections.defaultdict": lambda factory=None: {},
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Skipped,
    "numpy.core.multiarray.scalar": lambda dtype, data: dtype.to_array(data).item() if data else "",
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.numeric._frombuffer": lambda *parts: _to_nested_lists(*parts),
}


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Python 2 and NumPy 2 have other names for these modules.
        package = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        if f"{package}.{name}" in _STAND_INS:
            return _STAND_INS[f"{package}.{name}"]
        if module.partition(".")[0] in _SKIPPED_PACKAGES:
            return _Skipped
        raise InputError(f"refused, because loading it would run {module}.{name}.")

    def persistent_load(self, pid: object) -> _Skipped:
        return _Skipped()


def as_text(value: object) -> str:
    """Convert a name from a pickle to a string.

    Args:
        value: A string, or bytes in UTF-8. Invalid bytes are kept as surrogates, as in file names.

    Returns:
        The string.

    Raises:
        TypeError: If the value is of any other type.
    """
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return value
