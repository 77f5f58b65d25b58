"""The pairs that a model is built on, and which attribute and object make each."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from protoprop.data.vocabulary import Vocabulary

Scope = Literal["closed", "open", "seen"]  # a world, or only the training pairs
# Beyond this, a graph and a softmax over every pair would cost a step more than its images do.
LARGEST_GRID = 4096


def known_vocabulary(listed: Vocabulary, known_pairs: str) -> Vocabulary:
    """Unless it is the data's own list, it tells nothing of validation's and test's pairs."""
    grid = len(listed.attributes) * len(listed.objects)
    if known_pairs == "listed":
        return listed
    if known_pairs == "all" and grid <= LARGEST_GRID:
        return listed if len(listed.pairs) == grid else listed.opened()
    return _trained(listed)


def _trained(listed: Vocabulary) -> Vocabulary:
    return replace(listed, pairs=listed.pairs[listed.seen], seen=listed.seen[listed.seen])


def register_constants(module: nn.Module, **tensors: ArrayLike | Tensor) -> None:
    """As buffers that follow the module to its device, and that no file holds."""
    for name, values in tensors.items():
        module.register_buffer(name, torch.asarray(values, copy=True).contiguous(), False)


class PairIndex(nn.Module):
    """One world's pairs.

    attributes, objects: each pair's. ends: both, as indices into the attributes, then the objects.
    linked: whether both occur in training.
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
        """Each pair's attribute score plus its object score, from (batch, attributes + objects)."""
        attributes, objects = self.ends[:, None].expand(-1, primitive_scores.shape[0], -1)
        return primitive_scores.gather(1, attributes) + primitive_scores.gather(1, objects)


def worlds(vocabulary: Vocabulary) -> Any:
    """Each `Scope` -> its `PairIndex`."""
    scopes = {"closed": vocabulary, "open": vocabulary.opened(), "seen": _trained(vocabulary)}
    return nn.ModuleDict({scope: PairIndex(pairs) for scope, pairs in scopes.items()})
