"""A run's final model, `best/`, as an MLflow model.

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
_MLFLOW_TYPES = {str: "string", float: "double", bool: "boolean", int: "long"}
# A parameter needs a default of its own type, so "" and -1 stand for "not given".
_PARAMETERS = [
    ParamSpec("top", "long", 1),
    ParamSpec("world", "string", ""),
    ParamSpec("new_share", "double", -1.0),
    ParamSpec("min_confidence", "double", -1.0),
]


def signature(vocabulary: Vocabulary) -> ModelSignature:
    """Describe the model's input, output and parameters to MLflow.

    Args:
        vocabulary: The model's labels, whose attribute columns name some of the output's.

    Returns:
        The signature, in which the output columns `abstained` and `error` are optional.
    """
    required = {"image": int, "rank": int} | columns(vocabulary)
    outputs: list[Any] = [ColSpec(_MLFLOW_TYPES[kind], name) for name, kind in required.items()]
    outputs.append(ColSpec("boolean", "abstained", required=False))
    outputs.append(ColSpec("string", "error", required=False))
    return ModelSignature(Schema([ColSpec(AnyType())]), Schema(outputs), ParamSchema(_PARAMETERS))


class PairModel(PythonModel):
    """The MLflow model that predicts the attribute and the object of images.

    docs/mlflow.md shows how to load and serve it.
    """

    def load_context(self, context: PythonModelContext) -> None:
        """Load the final model. MLflow calls this once, before any prediction.

        Args:
            context: Has the model's folder as the artifact `best`, and `open_paths` in its config.
        """
        # Whoever loads an MLflow model already runs the code that it holds.
        self._predictor = protoprop.load(context.artifacts["best"], trust_code=True)
        # Only the loader can allow paths. A parameter would let any request do so.
        self._opens_paths = (context.model_config or {}).get("open_paths") is True

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Predict the most probable pairs for each image.

        Args:
            context: Not used.
            model_input: A table whose first column has the images, as the bytes of image files or
                their base64. Paths are opened only if the model was loaded with `open_paths`.
            params: `top`, `world`, `new_share` and `min_confidence`, as `Predictor.predict` takes
                them. MLflow fills in the signature's defaults.

        Returns:
            A table with `top` rows for each image. An image that is unreadable, or on which the
            model abstains, has one row of rank 0. The column `error` is there only if an image was
            unreadable, and `abstained` only if `min_confidence` was given.

        Raises:
            InputError: None of the images can be read.
        """
        errors: dict[int, Exception] = {}
        options = {
            name: value for name, value in params.items() if name == "top" or value not in ("", -1)
        }
        with tempfile.TemporaryDirectory() as folder:
            images = [
                _image_source(image, Path(folder, f"image {index}"), self._opens_paths)
                for index, image in enumerate(model_input.iloc[:, 0])
            ]
            answers = self._predictor.predict(images, **options, on_error=errors.__setitem__)
        messages = {
            index: str(error).replace(folder + os.sep, "") for index, error in errors.items()
        }
        if messages and len(messages) == len(answers):
            advice = [] if self._opens_paths else [_HOW_TO_SEND]
            raise protoprop.InputError(" ".join([*messages.values(), *advice]))

        rows: list[tuple[Any, ...]] = []
        empty_values = [kind() for kind in columns(self._predictor.vocabulary).values()]
        for index, predictions in enumerate(answers):
            for rank, prediction in enumerate(predictions, 1):
                rows.append((index, rank, *prediction.row().values(), False, ""))
            if not predictions:
                abstained = index not in messages
                rows.append((index, 0, *empty_values, abstained, messages.get(index, "")))
        unused_columns = []
        if not messages:
            unused_columns.append("error")
        if "min_confidence" not in options:
            unused_columns.append("abstained")
        names = signature(self._predictor.vocabulary).outputs.input_names()
        return pd.DataFrame(rows, columns=names).drop(columns=unused_columns)


def _image_source(image: Any, scratch: Path, opens_paths: bool) -> Any:
    """Return one input in a form that the predictor opens.

    Bytes and base64 go through the file `scratch`, to be decoded with the same limits as any file.
    Other text is a path if `opens_paths` allows that, and otherwise becomes an empty file.
    """
    if isinstance(image, str) and not (opens_paths and os.path.exists(image)):  # noqa: PTH110
        encoded = "".join(image.split(";base64,")[-1].split())
        try:
            image = base64.b64decode(encoded, validate=True)
        except ValueError:
            if not opens_paths:
                image = b""
    if isinstance(image, bytes):
        scratch.write_bytes(image)
        return scratch
    return image


set_model(PairModel())
