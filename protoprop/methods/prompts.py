"""Zero-shot scores, from the cosine of an image's and a prompt's features (Radford et al. 2021)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from protoprop.backbones.base import Features
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.pairs import Scope, pair_index_by_scope, register_constants

_FITTING_ROUNDS = 5


class Prompts(nn.Module):
    """The zero-shot classifier of a vision-language model, such as CLIP or SigLIP.

    It holds the prompts' text features as buffers, so a stored model needs no text tower. In a
    large open world only some pairs' prompts are encoded by the tower. Any other pair's features
    are approximated as a vector for its attribute plus a vector for its object.

    Args:
        state: The tensors below by name, as `text_features` computes them. They are copied.
        vocabulary: The pairs that the model may know of.
        token_columns: The columns of `Features.pooled` that hold the image tower's own summary of
            the image, which is what texts are compared with.

    Attributes:
        words: The features of a prompt for each attribute and object alone, (primitives, dim).
        tokens: The mean token embedding of each attribute and object, (primitives, token width).
        pairs: The features of the encoded pairs' prompts, (encoded pairs, dim).
        places: Each encoded pair's index in the open world, (encoded pairs,).
        scale: The published model's factor on the cosines.
        shift: The published model's offset to the scaled cosines.
        projection: The matrix that maps an image's token to the texts' space, if the model has one.
        rows: Each open-world pair's row in `pairs`, or -1 if it was not encoded.

    Example:
        In a method for which `has_prompts` is true:

        ```python
        scores = self.prompts.classifier(world)(self.prompts.embed(features))
        ```
    """

    words: Tensor
    tokens: Tensor
    pairs: Tensor
    places: Tensor
    scale: Tensor
    shift: Tensor
    projection: Tensor | None
    rows: Tensor

    def __init__(self, state: State, vocabulary: Vocabulary, token_columns: slice) -> None:
        super().__init__()
        self._token_columns = token_columns
        self._worlds = pair_index_by_scope(vocabulary)
        self._attribute_count = len(vocabulary.attributes)
        self._object_count = len(vocabulary.objects)
        rows = torch.full((self._attribute_count * self._object_count,), -1)
        encoded_pairs = state["places"]
        if len(encoded_pairs) < len(rows):
            # The scores must not reveal which unseen pairs the data lists.
            known = torch.isin(encoded_pairs, torch.tensor(vocabulary.open_indices()))
            state = state | {"places": encoded_pairs[known], "pairs": state["pairs"][known]}
        for name in "words", "tokens", "pairs", "places", "scale", "shift", "projection":
            self.register_buffer(name, state[name].clone() if name in state else None)
        rows[self.places] = torch.arange(len(self.places))
        self._all_pairs_encoded = len(self.places) == len(rows)
        register_constants(self, rows=rows)

    @property
    def dim(self) -> int:
        """The width of the space in which images and texts are compared."""
        return self.pairs.shape[1]

    def embed(self, features: Features) -> Tensor:
        """Map images into the texts' space.

        Args:
            features: The backbone's output for a batch of images.

        Returns:
            Unit vectors of shape (batch, dim).
        """
        token = features.pooled[:, self._token_columns]
        return normalize(token if self.projection is None else linear(token, self.projection))

    def logits(self, cosines: Tensor) -> Tensor:
        """Convert image-text cosines to logits, with the published model's scale and shift.

        Args:
            cosines: A tensor of any shape.

        Returns:
            Logits of the same shape.
        """
        return cosines * self.scale + self.shift

    def classifier(self, world: Scope) -> Callable[[Tensor], Tensor]:
        """Make the function that scores images against the pairs' prompts.

        Args:
            world: The pairs to score.

        Returns:
            A function from the output of `embed` to logits of shape (batch, pairs).
        """
        pairs = self._worlds[world]
        rows = self.rows.index_select(0, pairs.attributes * self._object_count + pairs.objects)
        if world != "open" or self._all_pairs_encoded:
            prompts = self.pairs.index_select(0, rows)
            return lambda embeddings: self.logits(embeddings @ prompts.T)

        # An approximated prompt is a + o. Its cosine is (x·a + x·o) / ‖a + o‖, so the features of
        # all the pairs never have to exist.
        vectors = self._fit_primitive_vectors()
        count = self._attribute_count
        squared_norms = vectors.square().sum(dim=1)
        cross_terms = 2 * vectors[:count] @ vectors[count:].T
        pair_norms = (squared_norms[:count, None] + squared_norms[count:] + cross_terms).sqrt()
        # A pair takes its exact cosine if it was encoded, and otherwise the approximated one.
        columns = torch.where(
            rows < 0, torch.arange(len(rows), device=rows.device), len(rows) + rows
        )

        def classify(embeddings: Tensor) -> Tensor:
            approximated = pairs.add(embeddings @ vectors.T) / pair_norms.flatten()
            exact = embeddings @ self.pairs.T
            return self.logits(torch.cat([approximated, exact], dim=1).index_select(1, columns))

        return classify

    def _fit_primitive_vectors(self) -> Tensor:
        """Return vectors (primitives, dim) whose sums best fit the encoded pairs' features.

        The fit is by alternating least squares. Each vector starts from the features of its label
        alone, and stays near them if the label is in few pairs.
        """
        pair_attributes = self.places // self._object_count
        pair_objects = self._attribute_count + self.places % self._object_count
        attribute_rows = slice(self._attribute_count)
        object_rows = slice(self._attribute_count, None)

        vectors = self.words.clone()
        mean_pair = self.pairs.mean(dim=0)
        for rows, labels in (attribute_rows, pair_attributes), (object_rows, pair_objects):
            vectors[rows] -= self.words[labels].mean(dim=0)
            covariance = (vectors[labels] * (self.pairs - mean_pair)).sum()
            slope = covariance / vectors[labels].square().sum().clamp_min(1e-9)
            vectors[rows] = slope * vectors[rows] + mean_pair / 2

        initial = vectors.clone()
        for _ in range(_FITTING_ROUNDS):
            for rows, labels, partners in (
                (attribute_rows, pair_attributes, pair_objects),
                (object_rows, pair_objects, pair_attributes),
            ):
                sums = initial.index_add(0, labels, self.pairs - vectors[partners])
                counts = 1 + labels.bincount(minlength=len(vectors))
                vectors[rows] = (sums / counts[:, None])[rows]
        return vectors
