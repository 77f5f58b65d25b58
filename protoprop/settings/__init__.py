"""The configuration of a training: what to train (`Settings`) and on what (`DataConfig`)."""

from protoprop.settings.combined import Settings
from protoprop.settings.data import BUILTIN_ROOT, DataConfig
from protoprop.settings.fields import option
from protoprop.settings.methods import METHOD_SETTINGS, METHODS
from protoprop.settings.shared import CACHEABLE_AUGMENTATIONS, COUPLED_SETTINGS, World

__all__ = [
    "BUILTIN_ROOT",
    "CACHEABLE_AUGMENTATIONS",
    "COUPLED_SETTINGS",
    "METHODS",
    "METHOD_SETTINGS",
    "DataConfig",
    "Settings",
    "World",
    "option",
]
