"""What earlier releases stored, and how to bring it up to date when it is opened.

Each `upgrade_` function takes a file's content as plain data, in any released format, and returns
it with every key of today's. The readers then know one format only.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# What a stored run or model was trained with where it names no value, under "settings" and "data".
# These are the defaults of formats 1 and 2, and never change. A later setting or data key gets a
# line in the file only if its default differs from how things were before it came.
RELEASED_DEFAULTS: dict[str, dict[str, Any]] = json.loads(
    Path(__file__).with_name("released.json").read_bytes()
)

# Shared settings that came after plug-ins could be stored, which may have taken their names.
SETTINGS_NEWER_THAN_PLUGINS = (
    "drop_last",
    "feasibility",
    "head_epochs",
    "pooled_last",
    "prompt",
    "text_encoder",
)

# What formats 1 and 2 assumed without `data.columns` and `data.encoding`. They did not record it,
# so a reader tries each until the data's fingerprint fits.
IMPLIED_COLUMNS = {"split": ""}, {"train": "0", "val": "1", "test": "2"}
IMPLIED_ENCODINGS = "cp1252", "cp1251", "gb18030", "cp932", "cp949", "cp950", "cp437", "cp866"
OLD_SPLIT_WARNING = (
    "This is the split that the run began with, which did not look for copies of a photograph. "
    "They may inflate validation scores. A test leaves them out, and a new search keeps them apart."
)


def upgrade_card(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a model's `config.yaml`.

    Format 3 had no `expected_share`, whose default means the same, and no modules in `plugins`.
    Format 2 had no `members`, `world` or `calibration` either, and format 1 no `plugins`.

    Args:
        content: The file's content, which is not changed.

    Returns:
        The content with every key of the current format, except any checksums that it lacked.

    Raises:
        KeyError: It lacks a key that every format has.
    """
    settings = RELEASED_DEFAULTS["settings"] | content["settings"]
    data = RELEASED_DEFAULTS["data"] | content["data"]
    only_member = {
        "seed": content["seed"],
        "threads": content["threads"],
        "epoch": content["result"].get("epoch", settings["epochs"]),
        "settings": {},
    }
    return content | {
        "settings": settings,
        "data": data,
        "plugins": content.get("plugins", []),
        "members": content.get("members") or [only_member],
        "world": content.get("world", "closed"),
        "calibration": {"closed": {}, "open": {}} | content.get("calibration", {}),
    }


def upgrade_plugin(content: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a stored plug-in, which before format 4 carried no modules."""
    return {"modules": {}, **content}


def upgrade_image_list(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a model's `images.json.gz`.

    Format 1 was a refit's. It had only each training image's digest and signature, and no rule.

    Args:
        content: The file's content.

    Returns:
        The content with a rule for duplicates, and with each image's split and label.
    """
    if content["format"] > 1:
        return content
    images = [[digest, signature, "train", ""] for digest, signature in content["images"]]
    return content | {"rule": "alike", "images": images}


def upgrade_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a training's checkpoint, which in format 1 had no moving average of the weights."""
    return state | {"optimizer": {"average": []} | state["optimizer"]}
