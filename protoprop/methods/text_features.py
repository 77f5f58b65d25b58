"""A text tower's features for a vocabulary's labels, computed once and kept in the cache."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch

from protoprop.backbones.sources import (
    fetch_text_tower,
    model_and_tokenizer_files,
    require_text_tower,
)
from protoprop.backbones.weights import State
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.pairs import LARGEST_GRID
from protoprop.settings import Settings
from protoprop.support.cache import cache_dir, cached_file, file_stamp
from protoprop.support.errors import InputError
from protoprop.support.hashing import short_hash

if TYPE_CHECKING:
    from protoprop.backbones.text_tower import TextTower

_SUFFIX = ".text"
_FORMAT = 1
# Rounding alone can put this distance between two unit vectors.
_ROUNDING_DISTANCE = 1e-5


def label_phrase(label: str, names: Mapping[str, str]) -> str:
    """Turn a label into the words that stand for it in a prompt.

    A label is split at its underscores, inner capitals, dots and hyphens, but not within a number.
    So `Boots.Mid-Calf` becomes "Boots Mid Calf", and `2.5 mm` stays. `prompt_for` lowers the case.

    Args:
        label: An attribute, an object or the name of an attribute column.
        names: The phrases that the user gave for some labels, which take precedence.

    Returns:
        The phrase.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_|(?<!\d)[.-]|[.-](?!\d)", " ", label)
    return names.get(label) or " ".join(spaced.split()) or label


def attribute_phrases(vocabulary: Vocabulary, names: Mapping[str, str]) -> list[str]:
    """Turn each attribute into the words that stand for it in a prompt.

    Args:
        vocabulary: The data's labels.
        names: The phrases that the user gave for some labels.

    Returns:
        A phrase for each attribute. One that several attribute columns share is followed by its
        column's name, as in "red fill" and "red ground".
    """
    column_names = [
        column.name for column in vocabulary.columns for _ in column.vocabulary.attributes
    ]
    phrases = [label_phrase(label, names) for label in vocabulary.attributes]
    columns_by_phrase: dict[str, set[str]] = defaultdict(set)
    for phrase, column_name in zip(phrases, column_names, strict=True):
        columns_by_phrase[phrase.lower()].add(column_name)

    distinct_phrases = []
    for phrase, column_name in zip(phrases, column_names, strict=True):
        if len(columns_by_phrase[phrase.lower()]) > 1:
            distinct_phrases.append(f"{phrase} {label_phrase(column_name, names)}")
        else:
            distinct_phrases.append(phrase)
    return distinct_phrases


def prompt_for(template: str, attribute: str = "", obj: str = "object") -> str:
    """Fill in a prompt template.

    Args:
        template: A text with the fields `{attribute}` and `{object}`.
        attribute: The attribute's phrase. Leave it out for a prompt of an object alone.
        obj: The object's phrase. Leave it out for a prompt of an attribute alone.

    Returns:
        The prompt, in lower case and with single spaces.
    """
    return " ".join(template.format(attribute=attribute, object=obj).lower().split())


def label_prompts(template: str, attributes: Sequence[str], objects: Sequence[str]) -> list[str]:
    """Write a prompt for each attribute alone and for each object alone.

    Args:
        template: A text with the fields `{attribute}` and `{object}`.
        attributes: The attributes' phrases, as `attribute_phrases` gives them.
        objects: The objects' phrases, as `label_phrase` gives them.

    Returns:
        The attributes' prompts, followed by the objects'.
    """
    attribute_prompts = [prompt_for(template, attribute=attribute) for attribute in attributes]
    object_prompts = [prompt_for(template, obj=obj) for obj in objects]
    return attribute_prompts + object_prompts


@lru_cache(maxsize=1)
def load_text_tower(folder: Path) -> "TextTower":
    """Load a frozen text tower, without changing the state of torch's random generator.

    Args:
        folder: The local folder of a SigLIP or CLIP model.

    Returns:
        The tower. The last one stays in memory until `load_text_tower.cache_clear()`.
    """
    from protoprop.backbones.text_tower import TextTower

    with torch.random.fork_rng(devices=[]):
        return TextTower(folder)


def check_text_settings(settings: Settings) -> None:
    """Check that the settings name a text tower that the method can use.

    Args:
        settings: The settings of a training that uses text features.

    Raises:
        InputError: There is no text tower, or the method needs the backbone's own and has another.
    """
    require_text_tower(settings)
    if settings.towers_only and not settings.text_tower_matches_backbone:
        raise InputError(
            f"model: {settings.model} compares images with texts, so it needs both towers of one "
            "model. Name that as backbone, and leave text_encoder and weights as they are."
        )


def load_text_features(settings: Settings, vocabulary: Vocabulary) -> State:
    """Load the labels' text features, and compute them first if the cache lacks them.

    Args:
        settings: The training's settings. If they name a `text_features_file`, that is read.
        vocabulary: The data's labels.

    Returns:
        Tensors by name. "words" has the shape (attributes + objects, dim). If the text tower is
        the backbone's own, the other tensors that `Prompts` holds are there too.
    """
    return safetensors.torch.load_file(
        settings.text_features_file or cache_text_features(settings, vocabulary)
    )


def require_distinct_features(settings: Settings, vocabulary: Vocabulary) -> None:
    """Check that the text tower tells all attributes apart, and all objects.

    A tokenizer may drop punctuation, as in `A+` and `A-`, or not know a script.

    Args:
        settings: The settings of a training that uses text features.
        vocabulary: The data's labels.

    Raises:
        InputError: Two labels get the same text features.
    """
    label_features = load_text_features(settings, vocabulary)["words"]
    attribute_count = len(vocabulary.attributes)
    for labels, features in (
        (vocabulary.attributes, label_features[:attribute_count]),
        (vocabulary.objects, label_features[attribute_count:]),
    ):
        distances = torch.cdist(features.double(), features.double())
        duplicates = (distances < _ROUNDING_DISTANCE).triu(1).nonzero().tolist()
        if duplicates:
            first, second = (labels[index] for index in duplicates[0])
            raise InputError(
                f"the text tower cannot tell {first!r} and {second!r} apart. "
                f"Say them in other words, as in --set 'data.names={{{first}: its words}}'."
            )


def cache_text_features(settings: Settings, vocabulary: Vocabulary) -> Path:
    """Compute the labels' text features and write them to the cache, unless it has them already.

    This may download the text tower.

    Args:
        settings: The settings of a training that uses text features.
        vocabulary: The data's labels.

    Returns:
        The cached file, in the safetensors format.

    Raises:
        InputError: The settings name no text tower that the method can use.
    """
    check_text_settings(settings)
    folder = fetch_text_tower(settings)
    template = settings.prompt
    attributes = attribute_phrases(vocabulary, vocabulary.label_phrases)
    objects = [label_phrase(label, vocabulary.label_phrases) for label in vocabulary.objects]
    pair_indices: list[int] = []
    if settings.text_tower_matches_backbone:
        grid_size = len(attributes) * len(objects)
        if grid_size <= LARGEST_GRID:
            pair_indices = list(range(grid_size))
        else:  # `Prompts` approximates the features of the other pairs.
            pair_indices = vocabulary.open_indices().tolist()
    stamps = [file_stamp(file) for file in model_and_tokenizer_files(folder)]
    key = _FORMAT, str(folder), stamps, template, attributes, objects, pair_indices
    target = cache_dir() / "text" / (short_hash(*key) + _SUFFIX)

    def encode() -> bytes:
        state = _encode_labels(folder, template, attributes, objects, pair_indices)
        return safetensors.torch.save(state)

    return cached_file(target, encode)


def _encode_labels(
    folder: Path, template: str, attributes: list[str], objects: list[str], pair_indices: list[int]
) -> State:
    """Run the text tower on each label, and on the pairs with these open-world indices."""
    tower = load_text_tower(folder).cpu()  # The driver must not take a GPU.
    state = {"words": tower.encode(label_prompts(template, attributes, objects))}
    if pair_indices:
        prompts = []
        for pair in pair_indices:
            attribute, obj = divmod(pair, len(objects))
            prompts.append(prompt_for(template, attributes[attribute], objects[obj]))
        pair_features = tower.encode(prompts)
        tokens = torch.stack([tower.mean_embedding(name.lower()) for name in attributes + objects])
        state |= tower.link
        state |= {"pairs": pair_features, "places": torch.tensor(pair_indices), "tokens": tokens}
    load_text_tower.cache_clear()  # The driver must not keep the tower in memory.
    return state
