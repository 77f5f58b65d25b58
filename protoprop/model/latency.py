"""How long a model takes for one image, on one thread of this machine's CPU."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from protoprop.model.predictor import Predictor
from protoprop.model.ranking import ranked

Result = TypeVar("Result")
# Each part is run this often, or fewer times once it has taken this long.
_RUNS, _ENOUGH_SECONDS = 7, 0.25


class Latency(NamedTuple):
    """A model's time from a decoded image to its best answer.

    Args:
        total_ms: All of it.
        backbone_ms: For each member its backbone's part, which members may share.
    """

    total_ms: float
    backbone_ms: list[float]


@torch.no_grad()
def measure_latency(model: Predictor) -> Latency:
    """Time each backbone's pass and then the heads, and return the quickest run of each."""
    if model.device.type != "cpu":
        model = Predictor(model.card, model.stored.weights, "cpu")
    ensemble, threads = model.ensemble, torch.get_num_threads()
    image = torch.full((1, 3, model.view.size, model.view.size), 128.0)
    torch.set_num_threads(1)
    try:
        passes = {
            owner: _timed(partial(ensemble.fixed_features, owner, image))
            for owner in dict.fromkeys(ensemble.owners)
        }
        # A tuned backbone does most of its work after its fixed part.
        parts = list(zip(ensemble.models, ensemble.owners, strict=True))
        rest = [_timed(partial(member.backbone, passes[owner][0])) for member, owner in parts]
        features = [own for own, _ in rest]
        logits, joint = model.logits(model.world), model.joint(model.world)
        _, heads_ms = _timed(lambda: ranked(logits(model.embed(features)), joint, 1))
    finally:
        torch.set_num_threads(threads)
    total = heads_ms + sum(ms for _, ms in (*passes.values(), *rest))
    each = [passes[owner][1] + ms for owner, (_, ms) in zip(ensemble.owners, rest, strict=True)]
    return Latency(total, each)


def _timed(work: Callable[[], Result]) -> tuple[Result, float]:
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < _RUNS and sum(seconds) < _ENOUGH_SECONDS):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return result, 1000 * min(seconds)
