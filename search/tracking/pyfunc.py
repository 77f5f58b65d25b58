"""A run's `best/` as an MLflow model.

MLflow stores this file as the model's code, beside a copy of the `protoprop` package. So the model
holds no pickle, and loads where this project is not installed: import nothing from `search` here.
"""

import base64
import os
import tempfile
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

CONFIG = {"open_paths": False}
_HOW_TO_SEND = (
    "Send a file's bytes or their base64. A path is opened only by a model that was loaded with "
    "model_config={'open_paths': True}."
)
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
        # Only the loader can allow paths. A parameter would let any request do so.
        self._opens_paths = (context.model_config or {}).get("open_paths") is True

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        errors: dict[int, Exception] = {}
        options = {
            name: value for name, value in params.items() if name == "top" or value not in ("", -1)
        }
        with tempfile.TemporaryDirectory() as folder:
            images = [
                _source(image, Path(folder, f"image {n}"), self._opens_paths)
                for n, image in enumerate(model_input.iloc[:, 0])
            ]
            answers = self._predictor.predict(images, **options, on_error=errors.__setitem__)
        said = {n: str(error).replace(folder + os.sep, "") for n, error in errors.items()}
        if said and len(said) == len(answers):
            advice = [] if self._opens_paths else [_HOW_TO_SEND]
            raise protoprop.InputError(" ".join([*said.values(), *advice]))
        rows: list[tuple[Any, ...]] = []
        no_answer = [kind() for kind in columns(self._predictor.vocabulary).values()]
        for n, pairs in enumerate(answers):
            rows += [(n, k, *p.row().values(), False, "") for k, p in enumerate(pairs, 1)]
            rows += [] if pairs else [(n, 0, *no_answer, n not in said, said.get(n, ""))]
        unused = ["error"] * (not said) + ["abstained"] * ("min_confidence" not in options)
        names = signature(self._predictor.vocabulary).outputs.input_names()
        return pd.DataFrame(rows, columns=names).drop(columns=unused)


def _source(image: Any, scratch: Path, opens_paths: bool) -> Any:
    """A file's content goes through `scratch`, to be decoded with the same limits as any file."""
    if isinstance(image, str) and not (opens_paths and os.path.exists(image)):  # noqa: PTH110
        try:
            image = base64.b64decode("".join(image.split(";base64,")[-1].split()), validate=True)
        except ValueError:
            image = image if opens_paths else b""
    if isinstance(image, bytes):
        scratch.write_bytes(image)
        return scratch
    return image


set_model(PairModel())
