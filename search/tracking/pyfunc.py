"""A run's `best/` as an MLflow model.

MLflow stores this file as the model's code, beside a copy of the `protoprop` package. So the model
holds no pickle, and loads where this project is not installed: import nothing from `search` here.
"""

import base64
import os
import tempfile
import traceback
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.models import ModelSignature, set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

import protoprop
from protoprop.data import Vocabulary
from protoprop.model.results import columns

_TYPES = {str: "string", float: "double", bool: "boolean", int: "long"}
# A parameter needs a default of its own type, so these stand for "not given".
_PARAMETERS = [
    ParamSpec("top", "long", 1),
    ParamSpec("world", "string", ""),
    *(ParamSpec(name, "double", -1.0) for name in ("new_share", "min_confidence")),
]


def signature(vocabulary: Vocabulary) -> ModelSignature:
    always = {"image": int, "rank": int} | columns(vocabulary)
    outputs: list[Any] = [ColSpec(_TYPES[kind], name) for name, kind in always.items()]
    outputs += [ColSpec("boolean", "abstained", False), ColSpec("string", "error", False)]
    return ModelSignature(Schema([ColSpec(AnyType())]), Schema(outputs), ParamSchema(_PARAMETERS))


class PairModel(PythonModel):
    """Takes one column of images, and gives `top` rows an image. docs/mlflow.md has the rest."""

    def load_context(self, context: PythonModelContext) -> None:
        # Whoever loads an MLflow model already runs the code that it holds.
        self._predictor = protoprop.load(context.artifacts["best"], trust_code=True)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        errors: dict[int, Exception] = {}
        options = {
            name: value for name, value in params.items() if name == "top" or value not in ("", -1)
        }
        with tempfile.TemporaryDirectory() as folder:
            served, given = _is_served(), enumerate(model_input.iloc[:, 0])
            images = [_source(image, Path(folder, f"image {n}"), served) for n, image in given]
            answers = self._predictor.predict(images, **options, on_error=errors.__setitem__)
        said = {n: str(error).replace(folder + os.sep, "") for n, error in errors.items()}
        if said and len(said) == len(answers):
            raise protoprop.InputError(" ".join(said.values()) + " Send a file's base64." * served)
        rows: list[tuple[Any, ...]] = []
        no_answer = [kind() for kind in columns(self._predictor.vocabulary).values()]
        for n, pairs in enumerate(answers):
            rows += [(n, k, *p.row().values(), False, "") for k, p in enumerate(pairs, 1)]
            rows += [] if pairs else [(n, 0, *no_answer, n not in said, said.get(n, ""))]
        unused = ["error"] * (not said) + ["abstained"] * ("min_confidence" not in options)
        names = signature(self._predictor.vocabulary).outputs.input_names()
        return pd.DataFrame(rows, columns=names).drop(columns=unused)


def _is_served() -> bool:
    """MLflow tells a model nothing of its caller, so look for a server among the callers."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any("scoring_server" in name or name.startswith("mlserver") for name in callers)


def _source(image: Any, scratch: Path, served: bool) -> Any:
    """A file's content goes through `scratch`, to be decoded with the same limits as any file."""
    if isinstance(image, str) and (served or not os.path.exists(image)):  # noqa: PTH110
        try:
            image = base64.b64decode("".join(image.split(";base64,")[-1].split()), validate=True)
        except ValueError:
            image = b"" if served else image
    if isinstance(image, bytes):
        scratch.write_bytes(image)
        return scratch
    return image


set_model(PairModel())
