"""What a text tower makes of a vocabulary's labels, computed once and kept in the cache."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors.torch
import torch

from protoprop.backbones.sources import fetch_text_tower, require_text_tower, text_files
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
_SAME_FEATURES = 1e-5  # a distance between unit vectors that rounding alone can make


def label_phrase(label: str, names: Mapping[str, str]) -> str:
    """`Boots.Mid-Calf` and `bootsMidCalf` are "boots mid calf"; `2.5 mm` stays."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|_|(?<!\d)[.-]|[.-](?!\d)", " ", label)
    return names.get(label) or " ".join(parts.split()) or label


def attribute_phrases(vocabulary: Vocabulary, names: Mapping[str, str]) -> list[str]:
    """Return each attribute in words. One that several columns have is followed by its column's."""
    columns = [group.name for group in vocabulary.columns for _ in group.vocabulary.attributes]
    phrases = [label_phrase(label, names) for label in vocabulary.attributes]
    homes: dict[str, set[str]] = defaultdict(set)
    for phrase, column in zip(phrases, columns, strict=True):
        homes[phrase.lower()].add(column)
    return [
        f"{phrase} {label_phrase(column, names)}" if len(homes[phrase.lower()]) > 1 else phrase
        for phrase, column in zip(phrases, columns, strict=True)
    ]


def prompt_for(template: str, attribute: str = "", obj: str = "object") -> str:
    return " ".join(template.format(attribute=attribute, object=obj).lower().split())


def label_prompts(template: str, attributes: Sequence[str], objects: Sequence[str]) -> list[str]:
    """For each attribute alone, then each object. They are in words already."""
    return [
        *(prompt_for(template, a) for a in attributes),
        *(prompt_for(template, obj=o) for o in objects),
    ]


@lru_cache(maxsize=1)
def load_text_tower(folder: Path) -> "TextTower":
    from protoprop.backbones.text_tower import TextTower

    with torch.random.fork_rng(devices=[]):
        return TextTower(folder)


def check(settings: Settings) -> None:
    require_text_tower(settings)
    if settings.towers_only and not settings.matching_towers:
        raise InputError(
            f"model: {settings.model} compares images with texts, so it needs both towers of one "
            "model. Name that as backbone, and leave text_encoder and weights as they are."
        )


def load(settings: Settings, vocabulary: Vocabulary) -> State:
    """`words`, a row for each attribute and then each object; with the image tower's own text
    tower, also all that `Prompts` holds."""
    return safetensors.torch.load_file(settings.text_features_file or extract(settings, vocabulary))


def require_distinct(settings: Settings, vocabulary: Vocabulary) -> None:
    """Raise `InputError` if two labels get the same text features.

    A tokenizer may drop punctuation, as in `A+` and `A-`, or not know a script.
    """
    words, count = load(settings, vocabulary)["words"], len(vocabulary.attributes)
    for labels, features in (
        (vocabulary.attributes, words[:count]),
        (vocabulary.objects, words[count:]),
    ):
        distances = torch.cdist(features.double(), features.double())
        for one, other in (distances < _SAME_FEATURES).triu(1).nonzero().tolist():
            raise InputError(
                f"the text tower cannot tell {labels[one]!r} and {labels[other]!r} apart. "
                f"Say them in other words, as in --set 'data.names={{{labels[one]}: its words}}'."
            )


def extract(settings: Settings, vocabulary: Vocabulary) -> Path:
    check(settings)
    folder, template = fetch_text_tower(settings), settings.prompt
    attributes = attribute_phrases(vocabulary, vocabulary.label_phrases)
    objects = [label_phrase(label, vocabulary.label_phrases) for label in vocabulary.objects]
    places: list[int] = []
    if settings.matching_towers:  # `Prompts` composes the pairs that get no pass of the tower
        grid = len(attributes) * len(objects)
        places = list(range(grid)) if grid <= LARGEST_GRID else vocabulary.open_indices().tolist()
    stamps = [*map(file_stamp, text_files(folder))]
    key = _FORMAT, str(folder), stamps, template, attributes, objects, places
    target = cache_dir() / "text" / (short_hash(*key) + _SUFFIX)

    def encode() -> bytes:
        return safetensors.torch.save(_encoded(folder, template, attributes, objects, places))

    return cached_file(target, encode)


def _encoded(
    folder: Path, template: str, attributes: list[str], objects: list[str], places: list[int]
) -> State:
    tower = load_text_tower(folder).cpu()  # a driver takes no GPU
    state = {"words": tower.encode(label_prompts(template, attributes, objects))}
    if places:
        ends = (divmod(place, len(objects)) for place in places)
        pairs = tower.encode([prompt_for(template, attributes[a], objects[o]) for a, o in ends])
        tokens = torch.stack([tower.mean_embedding(name.lower()) for name in attributes + objects])
        state |= tower.link | {"pairs": pairs, "places": torch.tensor(places), "tokens": tokens}
    load_text_tower.cache_clear()  # a driver must not keep it in memory
    return state
