"""Export a trained model as one ONNX file. docs/models.md gives its input, output and metadata."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write_output

FORMAT = 1
_OPSET = 18
_MAX_BYTES = 2**31 - 2**24  # This is protobuf's limit, less room for the graph.


class _Scorer(nn.Module):
    """This is the module that is exported, from images to calibrated logits.

    The classifier is built beforehand, so the file holds its result and not the pairs' graph.
    """

    def __init__(self, predictor: Predictor, world: World, new_share: float | None) -> None:
        super().__init__()
        self.ensemble = predictor.ensemble
        self.embed = predictor.embed
        self.logits = predictor.logits(world, new_share)
        self.joint = predictor.joint(world)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits = self.logits(self.embed(self.ensemble.features(255 * images)))
        if not self.joint.vocabulary.column_sizes:
            return (logits,)
        pairs, probability = self.joint.best(logits, 1)
        return logits, pairs[:, 0], probability[:, 0]


@torch.no_grad()
def export_onnx(
    predictor: Predictor, path: Path, world: World | None = None, new_share: float | None = None
) -> None:
    """Write a model, with all its members and its calibration, as one ONNX file.

    The input `images` is (batch, 3, size, size) RGB from 0 to 1, and the output `scores` is
    (batch, pairs) logits. With several attribute columns, `answer` and `probability` give the best
    whole answer too. The file's metadata names the pairs. The exported model never abstains.

    Args:
        predictor: The model.
        path: The file to write.
        world: The world whose pairs are scored. None takes the model's own.
        new_share: The expected fraction of images of unseen pairs, as in `Predictor.predict`.

    Raises:
        InputError: The `onnx` extra is not installed, the model exceeds 2 GB, or its method cannot
            be traced.
    """
    world = world or predictor.world
    if not find_spec("onnxscript"):
        raise InputError("export needs the onnx extra. In the checkout: pip install '.[onnx]'.")
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    model_bytes = sum(parameter.nbytes for parameter in predictor.ensemble.parameters())
    if model_bytes > _MAX_BYTES:
        raise InputError(
            f"the model takes {model_bytes / 1e9:.1f} GB, and one ONNX file holds 2 at most."
        )
    image_size = predictor.view.size
    scorer = _Scorer(predictor, world, new_share).eval()
    vocabulary = scorer.joint.vocabulary
    example = torch.zeros(2, 3, image_size, image_size, device=predictor.device)
    output_names = ["scores", "answer", "probability"] if vocabulary.column_sizes else ["scores"]
    with _exporting(predictor.card.recipe.settings.model):
        # It is traced here, as the ONNX exporter would fall back on a fixed batch size.
        traced = torch.export.export(
            scorer, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False
        )
        program = torch.onnx.export(
            traced,
            input_names=["images"],
            output_names=output_names,
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    # Each node holds a stack trace, which would reveal local paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props.update(
        format=str(FORMAT),
        pairs=json.dumps([vocabulary.pair_name(pair) for pair in range(len(vocabulary.seen))]),
        seen=json.dumps(vocabulary.seen.tolist()),
        image_size=str(image_size),
        fit=predictor.view.fit,
        white=json.dumps(predictor.view.white or None),
        world=world,
    )
    if vocabulary.column_sizes:
        pair_ranges = {
            column.name: [column.pairs.start, column.pairs.stop] for column in vocabulary.columns
        }
        program.model.metadata_props["groups"] = json.dumps(pair_ranges)
    with atomic_write_output(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())


@contextmanager
def _exporting(method: str) -> Iterator[None]:
    """Silence the exporter's notes on its own internals, and blame a failure on the method."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # The exporter's errors share no base class.
        cause = " ".join(str(error.__cause__ or error).split())[:300]
        raise InputError(
            f"model: {method} cannot be exported to ONNX: {cause} Its embed and classifier must "
            "use standard torch operators, x.shape[0] for len(x), and no branch on a value."
        ) from None
    finally:
        logging.disable(previous_level)
