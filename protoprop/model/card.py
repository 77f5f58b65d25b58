"""Read and write a model's card, `config.yaml`.

The card holds all that is needed, beside the weights, to use a model or to train it again.
"""

import re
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

FORMAT = 4  # `protoprop.compat` upgrades the earlier formats.


@dataclass(frozen=True)
class Recipe:
    """A recipe holds everything that determines the result of one training.

    Args:
        settings: The method and its hyperparameters.
        data: Where the data is, and how it is read and split.
        seed: The random seed.
        threads: The number of CPU threads, or None if it is not fixed. On a CPU it changes the
            rounding, and so the result.
        rungs: Further epochs at which to validate.
        metric: The metric that picks the best of the validations.
    """

    settings: Settings
    data: DataConfig
    seed: int = 0
    threads: int | None = None
    rungs: tuple[float, ...] = ()
    metric: str = "val_hm"

    @property
    def image_size(self) -> int:
        """The height and width of the images that this training's backbone takes, in pixels."""
        return self.data.with_image_size_of(self.settings).image_size


@dataclass(frozen=True)
class Member:
    """This describes one member of an ensemble, without its tensors.

    Args:
        recipe: How it was trained.
        epoch: The epoch at which its weights were taken.
        weight: The factor for its scores in the ensemble.
        trial: The number of the trial that trained it, or None if no search did.
    """

    recipe: Recipe
    epoch: float
    weight: float = 1.0
    trial: int | None = None


@dataclass(frozen=True)
class Card:
    """A card describes a trained model, and is stored as its `config.yaml`.

    Args:
        members: The ensemble's members, whose recipes differ only in settings, seed and threads.
            The first stands for the model.
        vocabulary: The attributes, objects and pairs that it knows.
        view: How an image is framed and sized before each member resizes it to its own size.
        calibration: Its calibration for each world, and then for each attribute column by name.
        world: The world that it predicts in by default.
        result: A record of the training, which includes the data's fingerprint, the epoch, the
            validation metrics and the weights' SHA-256. See docs/run-folder.md.
    """

    members: tuple[Member, ...]
    vocabulary: Vocabulary
    view: View
    calibration: dict[World, dict[str, Calibration]]
    world: World = "closed"
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def recipe(self) -> Recipe:
        """The recipe of the first member."""
        return self.members[0].recipe

    @property
    def depends_on_pair_list(self) -> bool:
        """Whether its open-world scores depend on which unseen pairs its data lists."""
        vocabulary = self.vocabulary
        if len(vocabulary.pairs) >= len(vocabulary.attributes) * len(vocabulary.objects):
            return False
        return any(member.recipe.settings.known_pairs == "listed" for member in self.members)

    def to_yaml(self) -> str:
        """Return the content of `config.yaml`, with its format and its checksum at the top."""
        recipe = self.recipe
        vocabulary = self.vocabulary

        def by_column(values: dict[str, Any]) -> Any:
            """Leave out the level of column names if there is only one attribute column."""
            return values if vocabulary.column_sizes else values[ATTRIBUTE]

        # The file keeps the biases apart from the rest of the calibration.
        biases, other_terms = {}, {}
        for world, calibrations in self.calibration.items():
            terms = {name: asdict(calibration) for name, calibration in calibrations.items()}
            biases[world] = by_column({name: values.pop("bias") for name, values in terms.items()})
            other_terms[world] = by_column(terms)

        pairs = {column.name: _describe_pairs(column.vocabulary) for column in vocabulary.columns}
        labels = {"groups": pairs} if vocabulary.column_sizes else pairs[ATTRIBUTE]
        content = {
            "format": FORMAT,
            **asdict(recipe),
            "rungs": list(recipe.rungs),
            "plugins": [plugin.to_dict() for plugin in recipe.settings.plugins],
            "result": self.result,
            "members": [_describe_member(member, recipe.settings) for member in self.members],
            "world": self.world,
            "bias": biases,
            "calibration": other_terms,
            "preprocessing": asdict(self.view),
            "vocabulary": {"objects": list(vocabulary.objects)} | labels,
        }
        # The checksum goes at the top, where a file that is cut short keeps it.
        content = {"format": FORMAT, "checksum": _checksum(content)} | content
        return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _describe_pairs(vocabulary: Vocabulary) -> dict[str, Any]:
    """List one column's attributes, and each attribute's seen and unseen objects."""
    seen: dict[str, list[str]] = {}
    unseen: dict[str, list[str]] = {}
    for index, is_seen in enumerate(vocabulary.seen.tolist()):
        attribute, obj = vocabulary.pair_name(index)
        objects_by_attribute = seen if is_seen else unseen
        objects_by_attribute.setdefault(attribute, []).append(obj)
    return {"attributes": list(vocabulary.attributes), "seen": seen, "unseen": unseen}


def _describe_member(member: Member, first: Settings) -> dict[str, Any]:
    """Describe a member, with only those settings in which it differs from the first member."""
    recipe = member.recipe
    changes = {
        name: value
        for name, value in asdict(recipe.settings).items()
        if value != getattr(first, name)
    }
    return {
        "trial": member.trial,
        "seed": recipe.seed,
        "threads": recipe.threads,
        "epoch": member.epoch,
        "weight": member.weight,
        "settings": changes,
    }


def _read_member(
    first: Recipe, seed: int, threads: int, settings: dict[str, Any], **member_fields: Any
) -> Member:
    """Rebuild a member from the first member's recipe and the keys of `_describe_member`."""
    member_settings = replace(first.settings, **settings).without_other_plugins()
    recipe = replace(first, settings=member_settings, seed=seed, threads=threads)
    return Member(recipe, **member_fields)


def read_card(path: Path) -> Card:
    """Read a model's `config.yaml` of this or any earlier format, and verify its checksum.

    Args:
        path: The file.

    Returns:
        The card, upgraded to the current format.

    Raises:
        InputError: The file is damaged, was edited, is from a later release or is not a card.
        OSError: The file is missing or cannot be read.
    """
    try:
        stored = yaml.safe_load(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"it has format {stored['format']}, so upgrade protoprop-search")
        vocabulary = _read_vocabulary(**stored["vocabulary"])
        content = upgrade_card(stored)
        recipe = Recipe(
            settings=settings_class(content).from_dict(content["settings"]),
            data=DataConfig.from_dict(content["data"]),
            seed=content["seed"],
            threads=content["threads"],
            rungs=tuple(content["rungs"]),
            metric=content["metric"],
        )
        members = tuple(_read_member(recipe, **member) for member in content["members"])
        calibration = {
            world: _read_calibration(
                content["bias"][world], content["calibration"][world], vocabulary
            )
            for world in get_args(World)
        }
        view = View(**content["preprocessing"])
        stated_checksum = stored.pop("checksum", None)
        if stated_checksum not in (None, _checksum(stored)):
            raise ValueError("it does not fit its checksum, so it is damaged or was edited")
        return Card(members, vocabulary, view, calibration, content["world"], content["result"])
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(
            f"{path}: not a trained model's configuration: {cause}. "
            "Use the file as `protoprop search` or `protoprop train` wrote it."
        ) from None


def _checksum(content: dict[str, Any]) -> str:
    """Return the checksum of a card's content, which leaves out where the data lies."""
    return checksum(content | {"data": content["data"] | {"root": None}})


def settings_class(content: dict[str, Any]) -> type[Settings]:
    """Return the class that can hold a card's settings.

    Args:
        content: The parsed `config.yaml`.

    Returns:
        `Settings`, extended by the settings of any plug-in methods that the card holds.
    """
    plugins = tuple(Plugin.from_dict(plugin) for plugin in content.get("plugins", []))
    return Settings.with_plugins(plugins)


def _read_calibration(
    bias: Any, other_terms: dict[str, Any], vocabulary: Vocabulary
) -> dict[str, Calibration]:
    if not vocabulary.column_sizes:
        return {ATTRIBUTE: Calibration(float(bias), **other_terms)}
    return {
        name: Calibration(float(bias[name]), **other_terms[name])
        for name in vocabulary.column_sizes
    }


def _read_vocabulary(
    objects: list[str], groups: dict[str, Any] | None = None, **only_column: Any
) -> Vocabulary:
    """Rebuild a vocabulary from its keys in the card, where `groups` are the attribute columns."""
    columns = list(groups.values()) if groups else [only_column]
    attributes: list[str] = []
    rows = []
    for column in columns:
        for is_seen, objects_by_attribute in ((True, column["seen"]), (False, column["unseen"])):
            for attribute, paired_objects in objects_by_attribute.items():
                for obj in paired_objects:
                    attribute_index = len(attributes) + column["attributes"].index(attribute)
                    rows.append((attribute_index, objects.index(obj), is_seen))
        attributes += column["attributes"]
    table = np.array(sorted(rows), dtype=np.int64)
    pairs = table[:, :2].copy()
    seen = table[:, 2] == 1
    column_sizes = {name: len(column["attributes"]) for name, column in (groups or {}).items()}
    return Vocabulary(tuple(attributes), tuple(objects), pairs, seen, column_sizes)


class _Dumper(yaml.SafeDumper):
    """This writes text that YAML 1.1 and 1.2 read alike, and each list on one line."""

    def represent_text(self, text: str) -> yaml.Node:
        if "\n" in text:
            style = "|"  # A plug-in's source code stays readable.
        elif re.match(r"[A-Za-z/]", text):
            style = None
        else:
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def represent_row(self, items: list[Any]) -> yaml.Node:
        is_flat = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_row)
