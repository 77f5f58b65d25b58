import pickle
from pathlib import Path
from typing import Any


class _Plain(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"{module}.{name}")


def load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        return _Plain(file).load()
