"""The one evaluation loop, for validation, the final test and prediction alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from protoprop.data.dataset import Split
from protoprop.data.vocabulary import ColumnLabels, Vocabulary
from protoprop.evaluation.metrics import Metrics, MetricsAccumulator, block_rows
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


def column_labels_in(
    vocabulary: Vocabulary, labels: NDArray[np.int64], world: World
) -> list[ColumnLabels]:
    places = vocabulary.open_labels(labels) if world == "open" else labels
    return list(in_world(vocabulary, world).cells(places))


def scores_by_column(
    blocks: Iterable[Tensor], columns: Sequence[ColumnLabels]
) -> Iterator[list[Tensor]]:
    """From each block, each group's scores of its pairs, for its images that are on a side."""
    start, sided = 0, [torch.from_numpy(cells.seen_or_unseen) for cells in columns]
    for block in blocks:
        rows = slice(start, start := start + len(block))
        parts = zip((block[:, cells.column.pairs] for cells in columns), sided, strict=True)
        yield [own if kept[rows].all() else own[kept[rows].to(own.device)] for own, kept in parts]


def measure(
    blocks: Iterable[Tensor], vocabulary: Vocabulary, split: Split, world: World, topk: int
) -> Metrics:
    """The mean over the groups that have images of both seen and unseen pairs."""
    every = column_labels_in(vocabulary, split.labels, world)
    groups = [
        cells for cells in every if cells.has_seen_and_unseen
    ] or every  # which `MetricsAccumulator` refuses
    tallies = {
        cells.column.name: MetricsAccumulator(
            cells.pairs[cells.seen_or_unseen],
            cells.column.vocabulary.seen,
            None if world == "open" else split.candidate[cells.column.pairs],
            topk,
        )
        for cells in groups
    }
    for parts in scores_by_column(blocks, groups):
        for tally, own in zip(tallies.values(), parts, strict=True):
            tally.add(own)
    return Metrics.mean({name: tally.metrics() for name, tally in tallies.items()})
