"""What earlier releases stored, and how to bring it up to date when it is opened.

Each `upgrade_` function takes a file's content as plain data, in any released format, and returns
it with every key of the current format. The code that reads the file then needs to know only that.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# These are the values that a stored run or model was trained with where it names none, under the
# keys "settings" and "data". They are the defaults of formats 1 and 2, and never change. A later
# setting or data key gets a line in the file only if its default changes the earlier behaviour.
RELEASED_DEFAULTS: dict[str, dict[str, Any]] = json.loads(
    Path(__file__).with_name("released.json").read_bytes()
)

# These shared settings were added after plug-ins could be stored, so a stored plug-in may have a
# setting of the same name.
SETTINGS_NEWER_THAN_PLUGINS = (
    "drop_last",
    "feasibility",
    "head_epochs",
    "pooled_last",
    "prompt",
    "text_encoder",
)

# Without `data.columns` and `data.encoding`, formats 1 and 2 assumed one of these. They did not
# record which, so each is tried until the data's fingerprint matches the stored one.
IMPLIED_COLUMNS = {"split": ""}, {"train": "0", "val": "1", "test": "2"}
IMPLIED_ENCODINGS = "cp1252", "cp1251", "gb18030", "cp932", "cp949", "cp950", "cp437", "cp866"
OLD_SPLIT_WARNING = (
    "This is the split that the run began with, which did not look for near-duplicate images. "
    "They may inflate validation scores. A test leaves them out, and a new search keeps each "
    "image in one split with its near-duplicates."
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
        KeyError: If the content lacks a key that every format has.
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
    """Upgrade a stored plug-in, which before format 4 carried no modules.

    Args:
        content: The plug-in as a run or model stored it.

    Returns:
        A copy that has the key `modules`.
    """
    return {"modules": {}, **content}


def upgrade_image_list(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a model's `images.json.gz`.

    In format 1, only a refitted model had this file. It held each training image's digest and
    perceptual signature, and no rule for near-duplicates.

    Args:
        content: The file's content.

    Returns:
        The content with a rule for near-duplicates, and with each image's split and label.
    """
    if content["format"] > 1:
        return content
    images = [[digest, signature, "train", ""] for digest, signature in content["images"]]
    return content | {"rule": "alike", "images": images}


def upgrade_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a training's checkpoint, which in format 1 had no moving average of the weights.

    Args:
        state: The checkpoint's content, which is not changed.

    Returns:
        The content with the optimiser's key `average`, which is empty if it was missing.
    """
    return state | {"optimizer": {"average": []} | state["optimizer"]}
