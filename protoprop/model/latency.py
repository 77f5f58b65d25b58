"""Measure how long a model takes for one image, on one thread of this machine's CPU."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from protoprop.model.predictor import Predictor
from protoprop.model.ranking import rank_answers

Result = TypeVar("Result")
# Each part is run this often, or fewer times once it has taken this long.
_MAX_RUNS = 7
_ENOUGH_SECONDS = 0.25


class Latency(NamedTuple):
    """This is a model's time from a decoded image to its best answer, in milliseconds.

    Args:
        total_ms: The whole time, in which a shared backbone counts once.
        backbone_ms: The time of each member's backbone, including any part that it shares.
    """

    total_ms: float
    backbone_ms: list[float]


@torch.no_grad()
def measure_latency(model: Predictor) -> Latency:
    """Time a model's prediction for one image, on one CPU thread.

    The backbones and the heads are timed separately, and the quickest run of each counts.

    Args:
        model: The model. If it is not on the CPU, a copy is built there.

    Returns:
        The total time, and that of each member's backbone.
    """
    if model.device.type != "cpu":
        model = Predictor(model.card, model.stored.weights, "cpu")
    ensemble = model.ensemble
    image = torch.full((1, 3, model.view.size, model.view.size), 128.0)
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        fixed, fixed_ms = {}, {}
        for owner in dict.fromkeys(ensemble.owners):
            fixed[owner], fixed_ms[owner] = _timed(partial(ensemble.fixed_features, owner, image))
        # A fine-tuned backbone does most of its work after its fixed part.
        features, remaining_ms = [], []
        for member, owner in zip(ensemble.models, ensemble.owners, strict=True):
            member_features, milliseconds = _timed(partial(member.backbone, fixed[owner]))
            features.append(member_features)
            remaining_ms.append(milliseconds)
        logits = model.logits(model.world)
        joint = model.joint(model.world)
        _, heads_ms = _timed(lambda: rank_answers(logits(model.embed(features)), joint, top=1))
    finally:
        torch.set_num_threads(previous_threads)
    total_ms = heads_ms + sum([*fixed_ms.values(), *remaining_ms])
    backbone_ms = [
        fixed_ms[owner] + milliseconds
        for owner, milliseconds in zip(ensemble.owners, remaining_ms, strict=True)
    ]
    return Latency(total_ms, backbone_ms)


def _timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """Call `work` at least twice, and return its result and its shortest time in milliseconds."""
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < _MAX_RUNS and sum(seconds) < _ENOUGH_SECONDS):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return result, 1000 * min(seconds)
