"""The one evaluation loop, which validation, the final test and prediction share.

Images are embedded once. Their scores are then computed and consumed a block of rows at a time, so
that the whole images × pairs matrix never has to exist.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from protoprop.data.dataset import Split
from protoprop.data.vocabulary import ColumnLabels, Vocabulary
from protoprop.evaluation.metrics import Metrics, MetricsAccumulator, rows_per_block
from protoprop.methods.base import Model
from protoprop.settings import World

# With fewer rows, a large matrix of prototypes would stream through memory for next to nothing.
_MIN_BLOCK_ROWS = 16


def vocabulary_in_world(vocabulary: Vocabulary, world: World) -> Vocabulary:
    """Return the vocabulary whose pairs are those of a world.

    Args:
        vocabulary: The pairs that the data lists.
        world: "closed" or "open".

    Returns:
        The same vocabulary for the closed world, or one with every attribute × object.
    """
    return vocabulary.open_world() if world == "open" else vocabulary


@torch.no_grad()
def embed_batches(model: Model, batches: Iterable[list[Tensor]]) -> Tensor:
    """Compute the embeddings of many images, without gradients.

    Args:
        model: The model, which is put into evaluation mode and left so.
        batches: The output of the backbone's frozen part, `fixed_features`, for each batch.

    Returns:
        The embeddings of all the batches, of shape (images, ...).
    """
    model.eval()
    embeddings = [model.embed(model.backbone(features)) for features in batches]
    return torch.cat(embeddings) if embeddings else torch.empty(0, model.settings.backbone_dim)


@torch.no_grad()
def score_in_blocks(
    score: Callable[[Sequence[Tensor]], Tensor], embeddings: Sequence[Tensor], pairs: int
) -> Iterator[Tensor]:
    """Apply an ensemble's scoring function to a block of images at a time, without gradients.

    Args:
        score: A function from each member's embeddings of some images to their scores.
        embeddings: Each member's embeddings of all the images, of shape (images, ...).
        pairs: The number of scores for each image, which decides the size of a block.

    Yields:
        Consecutive blocks of scores, of shape (some images, pairs).
    """
    blocks_by_member = []
    for member_embeddings in embeddings:
        block_size = max(rows_per_block(pairs, member_embeddings.device), _MIN_BLOCK_ROWS)
        blocks_by_member.append(member_embeddings.split(block_size))
    yield from map(score, zip(*blocks_by_member, strict=True))


@torch.no_grad()
def model_score_blocks(model: Model, embeddings: Tensor, world: World) -> Iterator[Tensor]:
    """Score one model's embeddings against the pairs of a world, a block of images at a time.

    Args:
        model: The model, which is put into evaluation mode and left so.
        embeddings: Its embeddings, of shape (images, ...).
        world: "closed" for the pairs that the data lists, or "open" for all pairs.

    Returns:
        A lazy iterator over consecutive blocks of scores, of shape (some images, pairs).
    """
    classify = model.eval().listed_classifier(world)
    pair_count = len(vocabulary_in_world(model.listed_vocabulary, world).seen)
    return score_in_blocks(lambda members: classify(members[0]), [embeddings], pair_count)


def column_labels_in(
    vocabulary: Vocabulary, labels: NDArray[np.int64], world: World
) -> list[ColumnLabels]:
    """Split a split's labels by attribute column, and index them into the pairs of a world.

    Args:
        vocabulary: The pairs that the data lists.
        labels: The labels as `Split.labels` holds them.
        world: "closed" or "open".

    Returns:
        The labels of each attribute column.
    """
    world_labels = vocabulary.open_labels(labels) if world == "open" else labels
    return list(vocabulary_in_world(vocabulary, world).labels_by_column(world_labels))


def scores_by_column(
    blocks: Iterable[Tensor], columns: Sequence[ColumnLabels]
) -> Iterator[list[Tensor]]:
    """Split each block of scores by attribute column, and drop the images that cannot be scored.

    A column scores an image only if its pairs there are all seen or all unseen. So it drops blank
    cells, and cells that mix the two.

    Args:
        blocks: Consecutive blocks of scores, of shape (some images, pairs).
        columns: The labels of all the images, in each column that is wanted.

    Yields:
        For each block, a tensor for each column, of shape (its scored images, its pairs).
    """
    scored_masks = [torch.from_numpy(labels.seen_or_unseen) for labels in columns]
    start = 0
    for block in blocks:
        rows = slice(start, start + len(block))
        start = rows.stop
        column_scores = []
        for labels, is_scored in zip(columns, scored_masks, strict=True):
            scores = block[:, labels.column.pairs]
            if not is_scored[rows].all():
                scores = scores[is_scored[rows].to(scores.device)]
            column_scores.append(scores)
        yield column_scores


def metrics_from_blocks(
    blocks: Iterable[Tensor], vocabulary: Vocabulary, split: Split, world: World, topk: int
) -> Metrics:
    """Compute the metrics of a split from its scores.

    Args:
        blocks: Consecutive blocks of the split's scores, of shape (some images, the world's pairs).
        vocabulary: The pairs that the data lists.
        split: The images' labels. In the closed world, only its `candidate` pairs compete.
        world: "closed" or "open".
        topk: An image counts as correct if its true pair is among this many best.

    Returns:
        The mean over the attribute columns that have images of both seen and unseen pairs, with
        each of those columns' own metrics in `by_column`.

    Raises:
        InputError: No column has images of both seen and unseen pairs.
        NaNScoreError: The scores hold NaN.
    """
    all_columns = column_labels_in(vocabulary, split.labels, world)
    columns = [labels for labels in all_columns if labels.has_seen_and_unseen]
    if not columns:
        columns = all_columns  # `MetricsAccumulator` then raises the error.
    accumulators = {
        labels.column.name: MetricsAccumulator(
            labels=labels.pairs[labels.seen_or_unseen],
            seen=labels.column.vocabulary.seen,
            candidate=None if world == "open" else split.candidate[labels.column.pairs],
            topk=topk,
        )
        for labels in columns
    }
    for column_scores in scores_by_column(blocks, columns):
        for accumulator, scores in zip(accumulators.values(), column_scores, strict=True):
            accumulator.add(scores)
    return Metrics.mean({name: accumulator.metrics() for name, accumulator in accumulators.items()})
