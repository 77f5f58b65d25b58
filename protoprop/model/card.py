"""`config.yaml`: all that is needed, beside its weights, to use a model or to train it again."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import yaml

from protoprop.compat import upgrade_card
from protoprop.data import View
from protoprop.data.vocabulary import ATTRIBUTE, Vocabulary
from protoprop.evaluation.calibration import Calibration
from protoprop.settings import DataConfig, Settings, World
from protoprop.settings.plugins import Plugin
from protoprop.support.errors import InputError
from protoprop.support.hashing import checksum

FORMAT = 4  # `protoprop.compat` upgrades the earlier ones


@dataclass(frozen=True)
class Recipe:
    """What decides a training.

    threads: on a CPU they change the rounding, and so the result.
    rungs: further epochs to validate at. metric: what picks the best of the validations.
    """

    settings: Settings
    data: DataConfig
    seed: int = 0
    threads: int | None = None
    rungs: tuple[float, ...] = ()
    metric: str = "val_hm"

    @property
    def image_size(self) -> int:
        return self.data.sized_for(self.settings).image_size


@dataclass(frozen=True)
class Member:
    """One training in a model. epoch: at which it was taken. weight: of its scores."""

    recipe: Recipe
    epoch: float
    weight: float = 1.0
    trial: int | None = None


@dataclass(frozen=True)
class Card:
    """A trained model's description.

    members: they differ only in settings, seed and threads. The first stands for the model.
    view: how an image is framed and sized before each member resizes it to its own size.
    calibration: for each group.
    world: the one that it predicts in, unless it is told another.
    result: the data's fingerprint, the epoch, the validation metrics and the weights' SHA-256.
    """

    members: tuple[Member, ...]
    vocabulary: Vocabulary
    view: View
    calibration: dict[World, dict[str, Calibration]]
    world: World = "closed"
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def recipe(self) -> Recipe:
        return self.members[0].recipe

    @property
    def depends_on_pair_list(self) -> bool:
        """Whether its open-world scores depend on which unseen pairs its data lists."""
        words = self.vocabulary
        partial = len(words.pairs) < len(words.attributes) * len(words.objects)
        return partial and any(m.recipe.settings.known_pairs == "listed" for m in self.members)

    def to_yaml(self) -> str:
        recipe, words = self.recipe, self.vocabulary

        def by_group(values: dict[str, Any]) -> Any:
            return values if words.column_sizes else values[ATTRIBUTE]

        def fitted(part: Callable[[dict[str, float]], Any]) -> dict[World, Any]:
            return {
                world: by_group({name: part(asdict(own)) for name, own in groups.items()})
                for world, groups in self.calibration.items()
            }

        pairs = by_group({group.name: _pairs(group.vocabulary) for group in words.columns})
        content = {
            "format": FORMAT,
            **asdict(recipe),
            "rungs": list(recipe.rungs),
            "plugins": [plugin.to_dict() for plugin in recipe.settings.plugins],
            "result": self.result,
            "members": [_describe(member, recipe.settings) for member in self.members],
            "world": self.world,
            "bias": fitted(lambda own: own["bias"]),
            "calibration": fitted(lambda own: {k: v for k, v in own.items() if k != "bias"}),
            "preprocessing": asdict(self.view),
            "vocabulary": {"objects": list(words.objects)}
            | ({"groups": pairs} if words.column_sizes else pairs),
        }
        # At the top, where a file that is cut short keeps it.
        content = {"format": FORMAT, "checksum": _checksum(content)} | content
        return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _pairs(vocabulary: Vocabulary) -> dict[str, Any]:
    pairs: dict[bool, dict[str, list[str]]] = {True: {}, False: {}}
    for index, seen in enumerate(vocabulary.seen.tolist()):
        attribute, obj = vocabulary.pair_name(index)
        pairs[seen].setdefault(attribute, []).append(obj)
    return {"attributes": list(vocabulary.attributes), "seen": pairs[True], "unseen": pairs[False]}


def _describe(member: Member, first: Settings) -> dict[str, Any]:
    own = member.recipe
    changes = {k: v for k, v in asdict(own.settings).items() if v != getattr(first, k)}
    numbers = {"trial": member.trial, "seed": own.seed, "threads": own.threads}
    return numbers | {"epoch": member.epoch, "weight": member.weight, "settings": changes}


def _member(
    first: Recipe, seed: int, threads: int, settings: dict[str, Any], **rest: Any
) -> Member:
    own = replace(first.settings, **settings).alone()
    return Member(replace(first, settings=own, seed=seed, threads=threads), **rest)


def read_card(path: Path) -> Card:
    try:
        stored = yaml.safe_load(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"it has format {stored['format']}, so upgrade protoprop-search")
        vocabulary = _vocabulary(**stored["vocabulary"])
        content = upgrade_card(stored)
        recipe = Recipe(
            settings_class(content).from_dict(content["settings"]),
            DataConfig.from_dict(content["data"]),
            content["seed"],
            content["threads"],
            tuple(content["rungs"]),
            content["metric"],
        )
        members = tuple(_member(recipe, **member) for member in content["members"])
        calibration = {
            world: _calibration(content["bias"][world], content["calibration"][world], vocabulary)
            for world in get_args(World)
        }
        view = View(**content["preprocessing"])
        stated = stored.pop("checksum", None)
        if stated not in (None, _checksum(stored)):
            raise ValueError("it does not fit its checksum, so it is damaged or was edited")
        return Card(members, vocabulary, view, calibration, content["world"], content["result"])
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(
            f"{path}: not a trained model's configuration: {cause}. "
            "Use the file as `protoprop search` or `protoprop train` wrote it."
        ) from None


def _checksum(content: dict[str, Any]) -> str:
    """It leaves out where the data lies."""
    return checksum(content | {"data": content["data"] | {"root": None}})


def settings_class(content: dict[str, Any]) -> type[Settings]:
    return Settings.extended(tuple(map(Plugin.from_dict, content.get("plugins", []))))


def _calibration(bias: Any, rest: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Calibration]:
    if not vocabulary.column_sizes:
        return {ATTRIBUTE: Calibration(float(bias), **rest)}
    return {name: Calibration(float(bias[name]), **rest[name]) for name in vocabulary.column_sizes}


def _vocabulary(objects: list[str], groups: dict[str, Any] | None = None, **one: Any) -> Vocabulary:
    attributes: list[str] = []
    rows = []
    for own in groups.values() if groups else [one]:
        rows += [
            (len(attributes) + own["attributes"].index(attribute), objects.index(obj), seen)
            for seen, pairs in ((True, own["seen"]), (False, own["unseen"]))
            for attribute, names in pairs.items()
            for obj in names
        ]
        attributes += own["attributes"]
    table = np.array(sorted(rows), dtype=np.int64)
    sizes = {name: len(own["attributes"]) for name, own in (groups or {}).items()}
    return Vocabulary(
        tuple(attributes), tuple(objects), table[:, :2].copy(), table[:, 2] == 1, sizes
    )


class _Dumper(yaml.SafeDumper):
    """Writes text that YAML 1.1 and 1.2 read alike, and each list on one line."""

    def represent_text(self, text: str) -> yaml.Node:
        plain = re.match(r"[A-Za-z/]", text)
        style = "|" if "\n" in text else None if plain else '"'  # code stays readable
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def represent_row(self, items: list[Any]) -> yaml.Node:
        flat = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_row)
