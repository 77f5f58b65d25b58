"""What the configurations of a space need: files, and memory."""

from collections.abc import Sequence

from protoprop.methods.plugins.modules import ImportRequirements, import_requirements
from protoprop.settings import CACHEABLE, COUPLED, Settings
from search.cluster.sizing import GIB
from search.space import Parameter, Space, Value

# Of each setting, the values that take most memory, the heaviest first.
_HEAVY = {
    "freeze": ("none", "stage1", "stage2", "stage3"),
    "pooling": ("token_mean_max",),
    "precision": ("float32",),
    "world": ("open",),
    "augmentation": ("crop", "flip_shift", "shift", "flip"),
}
# Adapters are lighter than tuning the backbone, and heavier than leaving it frozen.
_UNORDERED = (*COUPLED, "adapter")

# What ResNet-18 holds of one input pixel in float32, with a backward pass and without.
_TUNED_BYTES, _FROZEN_BYTES = 600, 150
_TEXT_TOWER_BYTES = 4 * GIB  # SigLIP's, with a backward pass


def variants_naming_files(space: Space) -> list[Settings]:
    """Configurations that, between them, name every file and package of the space."""
    return list(space.variants({*_UNORDERED, *_switches(space)}))


def _switches(space: Space) -> set[str]:
    """Those on which a file can depend."""
    named = (p for p in space.parameters.values() if p.name in _UNORDERED)
    return {name for parameter in named for name in parameter.conditions}


def code(variants: Sequence[Settings]) -> ImportRequirements:
    """What these configurations may import only once they train."""
    names = {"timm", "torch_geometric", "torchvision"}
    for settings in variants:
        names |= {"transformers"} if settings.from_repository else set()
        names |= {"peft"} if settings.has_adapters else set()
        names |= settings.plugin.imports if settings.plugin else set()
    return import_requirements(names)


def most_demanding(space: Space) -> list[Settings]:
    """The largest configuration for each combination of the choices that have no order of size.

    Those are also the ones that switch other parameters on, and any that may be left unset. Other
    choices by name, such as a method's own, are varied one at a time.
    """
    switches = {name for parameter in space.searched for name in parameter.conditions}
    unset = {parameter.name for parameter in space.searched if None in parameter.hull.values}
    named = [p.name for p in space.searched if isinstance(p.prior, str) and p.name not in _HEAVY]
    heaviest = {parameter.name: _heaviest(parameter.hull) for parameter in space.searched}
    groups = ({*_UNORDERED, *switches, *unset, name} for name in ("model", *named))
    return list(dict.fromkeys(s for group in groups for s in space.variants(group, heaviest)))


def main_memory(space: Space, on_gpu: bool) -> int:
    """An estimate of a trial's bytes. The decoded images are mapped, so trials share them."""
    if on_gpu:
        return 2 * GIB
    return GIB + max(
        s.batch_size * space.data.sized_for(s).image_size ** 2 * _bytes_a_pixel(s)
        + _TEXT_TOWER_BYTES * (s.method.trains_through_text_tower)
        for s in most_demanding(space)
    )


def _bytes_a_pixel(settings: Settings) -> int:
    if not settings.frozen_backbone:
        return _TUNED_BYTES
    return 0 if settings.augmentation in CACHEABLE else _FROZEN_BYTES


def _heaviest(parameter: Parameter) -> Value:
    """Of numbers the largest, as a loss of weight 0 may be skipped; and of switches, on."""
    if span := parameter.range:
        return span.nearest(span.high)
    if numbers := [value for value in parameter.values if isinstance(value, int | float)]:
        return max(numbers)
    return next(filter(parameter.allows, _HEAVY.get(parameter.name, ())), parameter.prior)
