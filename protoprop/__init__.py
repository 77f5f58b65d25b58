"""ProtoProp: independent prototype propagation for compositional zero-shot learning.

This package trains, evaluates and applies one model. The package `search` tunes its settings.

Example:
    Name the attribute and the object in a photograph, with the final model of a search::

        import protoprop

        model = protoprop.load("runs/custom")
        predictions = model.predict(["photo.jpg"])
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from protoprop.evaluation.metrics import Metrics, evaluate
    from protoprop.methods.base import Model
    from protoprop.methods.protoprop.model import ProtoProp
    from protoprop.model.predictor import Predictor, load
    from protoprop.settings import DataConfig, Settings, option
    from protoprop.support.errors import InputError

__version__ = "0.4.0"
__all__ = [
    "DataConfig",
    "InputError",
    "Metrics",
    "Model",
    "Predictor",
    "ProtoProp",
    "Settings",
    "evaluate",
    "load",
    "option",
]

# These are imported on first use, so that commands which need no torch do not wait for it.
_NAMES_BY_MODULE = {
    "settings": ("DataConfig", "Settings", "option"),
    "support.errors": ("InputError",),
    "evaluation.metrics": ("Metrics", "evaluate"),
    "methods.base": ("Model",),
    "methods.protoprop.model": ("ProtoProp",),
    "model.predictor": ("Predictor", "load"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"protoprop.{module}"), name)
    raise AttributeError(f"module 'protoprop' has no attribute {name!r}")
