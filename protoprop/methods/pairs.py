"""The pairs that a model is built on, and the attribute and object that make up each."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from protoprop.data.vocabulary import Vocabulary

# A scope is a set of pairs: one of the two worlds, or only the training pairs.
Scope = Literal["closed", "open", "seen"]
# With more attributes × objects than this, a graph and a softmax over every pair would cost a
# training step more than its images do.
LARGEST_GRID = 4096


def known_vocabulary(listed: Vocabulary, known_pairs: str) -> Vocabulary:
    """Choose the pairs that a model is built and trained on.

    Only "listed" tells the model which unseen pairs validation and the test hold.

    Args:
        listed: The pairs that the data lists, in all three splits.
        known_pairs: "listed" for those pairs, "seen" for the training pairs, or "all" for every
            attribute × object. Beyond `LARGEST_GRID` pairs, "all" acts as "seen".

    Returns:
        A vocabulary with the same attributes and objects, and with the chosen pairs.
    """
    grid_size = len(listed.attributes) * len(listed.objects)
    if known_pairs == "listed":
        return listed
    if known_pairs == "all" and grid_size <= LARGEST_GRID:
        return listed if len(listed.pairs) == grid_size else listed.open_world()
    return _only_seen_pairs(listed)


def _only_seen_pairs(listed: Vocabulary) -> Vocabulary:
    return replace(listed, pairs=listed.pairs[listed.seen], seen=listed.seen[listed.seen])


def register_constants(module: nn.Module, **tensors: ArrayLike | Tensor) -> None:
    """Add buffers that follow a module to its device, but are left out of its `state_dict`.

    Args:
        module: The module that gets the buffers.
        **tensors: Each buffer's values, by its name. They are copied.
    """
    for name, values in tensors.items():
        tensor = torch.asarray(values, copy=True).contiguous()
        module.register_buffer(name, tensor, persistent=False)


class PairIndex(nn.Module):
    """A set of pairs, as index tensors that follow the model to its device.

    Args:
        vocabulary: The pairs to index.

    Attributes:
        attributes: Each pair's attribute, of shape (pairs,).
        objects: Each pair's object, of shape (pairs,).
        ends: Each pair's attribute and object as indices into the primitives (all attributes, then
            all objects), of shape (2, pairs).
        linked: A (pairs,) mask of the pairs whose attribute and object each occur in training.
    """

    attributes: Tensor
    objects: Tensor
    ends: Tensor
    linked: Tensor

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        ends = vocabulary.pairs + np.array([0, len(vocabulary.attributes)])
        linked = np.isin(ends, ends[vocabulary.seen]).all(axis=1)
        attributes, objects = vocabulary.pairs.T
        register_constants(self, attributes=attributes, objects=objects, ends=ends.T, linked=linked)

    def add(self, primitive_scores: Tensor) -> Tensor:
        """Score each pair as its attribute's score plus its object's score.

        Args:
            primitive_scores: Shape (batch, attributes + objects).

        Returns:
            Scores of shape (batch, pairs).
        """
        attributes, objects = self.ends[:, None].expand(-1, primitive_scores.shape[0], -1)
        return primitive_scores.gather(1, attributes) + primitive_scores.gather(1, objects)


def pair_index_by_scope(vocabulary: Vocabulary) -> Any:
    """Index the closed world, the open world and the training pairs.

    Args:
        vocabulary: The closed world.

    Returns:
        An `nn.ModuleDict` from each `Scope` to its `PairIndex`.
    """
    scopes = {
        "closed": vocabulary,
        "open": vocabulary.open_world(),
        "seen": _only_seen_pairs(vocabulary),
    }
    return nn.ModuleDict({scope: PairIndex(pairs) for scope, pairs in scopes.items()})
