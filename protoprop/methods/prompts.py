"""Zero-shot scores: the cosine of an image's and a prompt's features (Radford et al. 2021)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from protoprop.backbones.base import Features
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.pairs import Scope, register_constants, worlds

_ROUNDS = 5


class Prompts(nn.Module):
    """Holds its text features, so a stored model needs no text tower.

    pairs: the features of the prompts that passed the tower. places: those pairs in the open world.
    words: those of each attribute and object alone. tokens: their mean token embeddings.
    """

    words: Tensor
    tokens: Tensor
    pairs: Tensor
    places: Tensor
    scale: Tensor
    shift: Tensor
    projection: Tensor | None
    rows: Tensor

    def __init__(self, state: State, vocabulary: Vocabulary, token: slice) -> None:
        """vocabulary: the pairs that the model may know of. token: its columns in `pooled`."""
        super().__init__()
        self._token = token
        self._worlds, self._objects = worlds(vocabulary), len(vocabulary.objects)
        self._attributes, places = len(vocabulary.attributes), state["places"]
        rows = torch.full((self._attributes * self._objects,), -1)
        if len(places) < len(rows):  # which of them the data lists must not show
            known = torch.isin(places, torch.tensor(vocabulary.open_indices()))
            state = state | {"places": places[known], "pairs": state["pairs"][known]}
        for name in "words", "tokens", "pairs", "places", "scale", "shift", "projection":
            self.register_buffer(name, state[name].clone() if name in state else None)
        rows[self.places] = torch.arange(len(self.places))
        self._whole = len(self.places) == len(rows)
        register_constants(self, rows=rows)

    @property
    def dim(self) -> int:
        return self.pairs.shape[1]

    def embed(self, features: Features) -> Tensor:
        """(batch, dim) unit vectors."""
        token = features.pooled[:, self._token]
        return normalize(token if self.projection is None else linear(token, self.projection))

    def logits(self, cosines: Tensor) -> Tensor:
        return cosines * self.scale + self.shift

    def classifier(self, world: Scope) -> Callable[[Tensor], Tensor]:
        index = self._worlds[world]
        rows = self.rows.index_select(0, index.attributes * self._objects + index.objects)
        if world != "open" or self._whole:
            prompts = self.pairs.index_select(0, rows)
            return lambda x: self.logits(x @ prompts.T)
        parts, count = self._parts(), self._attributes
        squares = parts.square().sum(dim=1)
        norms = (
            squares[:count, None] + squares[count:] + 2 * parts[:count] @ parts[count:].T
        ).sqrt()
        columns = torch.where(
            rows < 0, torch.arange(len(rows), device=rows.device), len(rows) + rows
        )

        def classify(x: Tensor) -> Tensor:
            composed = index.add(x @ parts.T) / norms.flatten()
            return self.logits(
                torch.cat([composed, x @ self.pairs.T], dim=1).index_select(1, columns)
            )

        return classify

    def _parts(self) -> Tensor:
        """A vector for each attribute and object, whose sums best fit the pairs that we have.

        Each starts from its own words' features, and stays near them if it is in few pairs.
        """
        ends = self.places // self._objects, self._attributes + self.places % self._objects
        halves = [slice(self._attributes), slice(self._attributes, None)]
        parts, mean = self.words.clone(), self.pairs.mean(dim=0)
        for half, end in zip(halves, ends, strict=True):
            parts[half] -= self.words[end].mean(dim=0)
            slope = (parts[end] * (self.pairs - mean)).sum() / parts[end].square().sum().clamp_min(
                1e-9
            )
            parts[half] = slope * parts[half] + mean / 2
        start = parts.clone()
        for _ in range(_ROUNDS):
            for half, end, other in zip(halves, ends, ends[::-1], strict=True):
                sums = start.index_add(0, end, self.pairs - parts[other])
                parts[half] = (sums / (1 + end.bincount(minlength=len(parts)))[:, None])[half]
        return parts
