"""Read and compare the configurations of networks, in transformers' format or in timm's."""

import re
from pathlib import Path

from protoprop.backbones.sources import CONFIG, OPEN_CLIP_CONFIG, Config, read_json
from protoprop.support.errors import InputError

# These are the keys that open_clip's configuration of a vision transformer may hold.
_OPEN_CLIP_VIT_DEFAULTS = {
    "layers": 12,
    "width": 768,
    "head_width": 64,
    "mlp_ratio": 4.0,
    "patch_size": 16,
    "image_size": 224,
    "patch_dropout": 0.0,
}
# These keys change what a network computes, though no tensor's shape need show it.
_COMPUTATION_KEYS = re.compile(
    r"^(architecture|model_type|in_chans)$|(^|_)(act|heads|eps|stride|downsample)"
)


def read_config(folder: Path, required: bool = True) -> Config:
    """Read the configuration of the network in a folder.

    Args:
        folder: A folder that transformers, timm or open_clip saved.
        required: Whether it is an error if there is no configuration.

    Returns:
        The content of config.json, or else open_clip's configuration converted to timm's format.
        It is empty if there is neither and none is required.

    Raises:
        InputError: If the configuration is unreadable, unsupported, or missing though required.
    """
    if (folder / OPEN_CLIP_CONFIG).exists() and not (folder / CONFIG).exists():
        return _open_clip_as_timm(folder / OPEN_CLIP_CONFIG)
    if required or (folder / CONFIG).exists():
        return read_json(folder / CONFIG)
    return {}


def is_timm(config: Config) -> bool:
    """Tell whether a configuration is in timm's format.

    Args:
        config: A network's configuration.

    Returns:
        True for timm's format, and False for transformers'.
    """
    return "architecture" in config


def architecture_difference(backbone_config: Config, weights_config: Config) -> str | None:
    """Describe how the network that weights were saved from differs from the backbone's.

    Only what the tensors' names and shapes need not reveal is compared, such as the activation.

    Args:
        backbone_config: The backbone's configuration.
        weights_config: The configuration that was saved with the weights, which may be empty.

    Returns:
        The first difference, as in "its hidden_act is 'relu'". It is None if there is none, or if
        the two configurations are in different libraries' formats.
    """
    if is_timm(backbone_config) != is_timm(weights_config):
        return None  # The names of the tensors will show whether they fit.
    backbone_values = _computation_values(backbone_config)
    for key, value in _computation_values(weights_config).items():
        # transformers may leave out a default, but timm's arguments are departures from them.
        value_if_absent = None if is_timm(backbone_config) else value
        if backbone_values.get(key, value_if_absent) != value:
            return f"its {key} is {value!r}"
    return None


def _computation_values(config: Config) -> Config:
    """Return the part of an image network's configuration that `_COMPUTATION_KEYS` selects."""
    values = {"in_chans": 3} | (config.get("vision_config") or config)
    if is_timm(config):
        # The name is compared without its tag and its image size, to which timm adapts.
        name = re.sub(r"(_\d{3})?(\..*)?$", "", str(config["architecture"]))
        values = {"architecture": name, "in_chans": 3} | (config.get("model_args") or {})
    return {key: value for key, value in values.items() if _COMPUTATION_KEYS.search(key)}


def _open_clip_as_timm(file: Path) -> Config:
    """Convert open_clip's configuration for timm, which has its image towers and loads them."""
    saved = read_json(file)
    try:
        tower = saved["model_cfg"]["vision_cfg"]
        preprocessing = saved["preprocess_cfg"]
        config = {"pretrained_cfg": {"mean": preprocessing["mean"], "std": preprocessing["std"]}}
        timm_name = tower.get("timm_model_name")
        if timm_name:
            pooling = {"global_pool": "map"} if tower.get("timm_pool") == "map" else {}
            return config | {"architecture": timm_name, "model_args": pooling}

        vit = _OPEN_CLIP_VIT_DEFAULTS | tower
        for key, value in vit.items():
            if key not in _OPEN_CLIP_VIT_DEFAULTS or isinstance(value, list):
                raise ValueError(f"{key} is {value}")
        model_args = {
            "depth": vit["layers"],
            "embed_dim": vit["width"],
            "mlp_ratio": vit["mlp_ratio"],
            "num_heads": vit["width"] // vit["head_width"],
            "patch_size": vit["patch_size"],
            "act_layer": "quick_gelu" if saved["model_cfg"].get("quick_gelu") else "gelu",
        }
        return config | {"architecture": "vit_base_patch16_clip_224", "model_args": model_args}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{file}: is not a plain vision transformer or a timm model, with a mean and a std "
            f"({type(error).__name__}: {error}). Use this network's repository from timm."
        ) from None
