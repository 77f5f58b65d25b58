"""What speaks for an unseen pair before any image does. Calibration finds each term's weight."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from protoprop.data.vocabulary import Group, Vocabulary


def words_of(words: Tensor | None, group: Group) -> Tensor | None:
    """Of a model's vectors, the group's attributes' and then the objects'."""
    if words is None:
        return None
    return torch.cat([words[group.attributes], words[-len(group.vocabulary.objects) :]]).cpu()


def popularity(vocabulary: Vocabulary) -> Tensor:
    """(pairs, 2): the log of how many seen pairs share an unseen pair's attribute, and its object.

    An attribute that goes with many objects is likelier to go with one more. Each log is centred.
    """
    columns = []
    for ends, names in zip(
        vocabulary.pairs.T, (vocabulary.attributes, vocabulary.objects), strict=True
    ):
        logs = np.log(np.bincount(ends[vocabulary.seen], minlength=len(names)).clip(min=1))
        columns.append((logs - logs.mean())[ends] * ~vocabulary.seen)
    return torch.tensor(np.stack(columns, axis=1), dtype=torch.float32)


def feasibility(vocabulary: Vocabulary, words: Tensor | None) -> Tensor:
    """(pairs,) of Mancini et al. (2021), standardised over the unseen pairs, and 0 for the seen.

    It is the mean of two cosines: of the object to the nearest one seen with the attribute, and of
    the attribute to the nearest one seen with the object.
    words: a vector for each attribute, then each object. Without them, two labels are alike if
    they were seen with the same others.
    """
    count, ends = len(vocabulary.attributes), torch.tensor(vocabulary.pairs.T)
    seen, unseen = torch.zeros(count, len(vocabulary.objects)), torch.tensor(~vocabulary.seen)
    seen[ends[0], ends[1]] = (~unseen).float()
    attributes, objects = (seen, seen.T) if words is None else (words[:count], words[count:])
    grid = _nearest(objects, seen) + _nearest(attributes, seen.T).T
    scores, chosen = grid[ends[0], ends[1]], grid[ends[0], ends[1]][unseen]
    if len(chosen) < 2:
        return torch.zeros(len(unseen))
    return (scores - chosen.mean()) / chosen.std().clamp_min(1e-6) * unseen


def _nearest(vectors: Tensor, seen: Tensor) -> Tensor:
    """For each row of `seen`: each vector's cosine to the nearest that the row marks."""
    cosines = normalize(vectors) @ normalize(vectors).T
    least = cosines.amin(dim=0)
    return torch.stack([cosines[row > 0].amax(dim=0) if row.any() else least for row in seen])
