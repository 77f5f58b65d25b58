"""The one evaluation loop, for validation, the final test and prediction alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from protoprop.data.dataset import Split, Vocabulary
from protoprop.evaluation.metrics import Metrics, block_rows, evaluate_blocks
from protoprop.methods.base import Model
from protoprop.settings import World


def in_world(vocabulary: Vocabulary, world: World) -> Vocabulary:
    return vocabulary.opened() if world == "open" else vocabulary


@torch.no_grad()
def embed(model: Model, batches: Iterable[list[Tensor]]) -> Tensor:
    """(images, dim), from batches of the backbone's fixed features."""
    model.eval()
    parts = [model.embed(model.backbone(features)) for features in batches]
    return torch.cat(parts) if parts else torch.empty(0, model.settings.backbone_dim)


@torch.no_grad()
def in_blocks(
    score: Callable[[Sequence[Tensor]], Tensor], embeddings: Sequence[Tensor], pairs: int
) -> Iterator[Tensor]:
    """The images × pairs scores, a block of rows at a time. embeddings: one tensor a member."""
    # Too few rows would stream a large matrix of prototypes through memory for next to nothing.
    parts = (own.split(max(block_rows(pairs, own.device), 16)) for own in embeddings)
    yield from map(score, zip(*parts, strict=True))


@torch.no_grad()
def score_blocks(model: Model, embeddings: Tensor, world: World) -> Iterator[Tensor]:
    classify, pairs = (
        model.eval().listed_classifier(world),
        in_world(model.listed_vocabulary, world),
    )
    return in_blocks(lambda own: classify(own[0]), [embeddings], len(pairs.seen))


def measure(
    blocks: Iterable[Tensor], vocabulary: Vocabulary, split: Split, world: World, topk: int
) -> Metrics:
    seen = in_world(vocabulary, world).seen
    if world == "open":
        return evaluate_blocks(blocks, vocabulary.open_indices()[split.labels], seen, None, topk)
    return evaluate_blocks(blocks, split.labels, seen, split.candidate, topk)
