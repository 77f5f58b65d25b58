"""What the configurations of a space need: files, packages and memory."""

from collections.abc import Sequence

from protoprop.methods.plugins.modules import ImportRequirements, import_requirements
from protoprop.settings import CACHEABLE_AUGMENTATIONS, COUPLED_SETTINGS, Settings
from search.cluster.sizing import GIB
from search.space import Parameter, Space, Value

# These are the values of each setting that take most memory, the heaviest first.
_HEAVY_VALUES = {
    "freeze": ("none", "stage1", "stage2", "stage3"),
    "pooling": ("token_mean_max",),
    "precision": ("float32",),
    "world": ("open",),
    "augmentation": ("crop", "flip_shift", "shift", "flip"),
}
# The values of these settings have no order of size, so each must be considered. Adapters are
# lighter than fine-tuning the backbone, and heavier than leaving it frozen.
_UNORDERED = (*COUPLED_SETTINGS, "adapter")

# ResNet-18 holds this much for one input pixel in float32, with a backward pass and without.
_TUNED_BYTES_PER_PIXEL = 600
_FROZEN_BYTES_PER_PIXEL = 150
# This is what SigLIP's text tower takes, with a backward pass.
_TEXT_TOWER_BYTES = 4 * GIB


def variants_naming_files(space: Space) -> list[Settings]:
    """Return configurations that, between them, name every file and package that a space can need.

    Args:
        space: The search space.

    Returns:
        One for each combination of method, backbone, weights, word vectors and the like. The other
        settings are those of the default configuration.
    """
    return list(space.variants({*_UNORDERED, *_file_conditions(space)}))


def _file_conditions(space: Space) -> set[str]:
    """Return the names of the parameters on which a parameter that names a file is conditional."""
    names: set[str] = set()
    for parameter in space.parameters.values():
        if parameter.name in _UNORDERED:
            names.update(parameter.conditions)
    return names


def required_imports(configurations: Sequence[Settings]) -> ImportRequirements:
    """Return the modules that some configurations may import only once they train.

    Args:
        configurations: The configurations, whose methods may be a user's own.

    Returns:
        The installed modules, which a node must have too, and the paths of the others, which are
        copied to it.
    """
    names = {"timm", "torch_geometric", "torchvision"}
    for settings in configurations:
        if settings.backbone_is_repository:
            names.add("transformers")
        if settings.has_adapters:
            names.add("peft")
        if settings.plugin:
            names |= settings.plugin.imports
    return import_requirements(names)


def largest_configurations(space: Space) -> list[Settings]:
    """Return the configurations of a space that are likely to take most memory.

    Each setting whose values have an order of size takes its heaviest. The others are tried in all
    combinations: method, backbone and the like, parameters that switch others on, and any that may
    be left unset. The remaining choices by name, such as a method's own, are varied one at a time.

    Args:
        space: The search space.

    Returns:
        The configurations, without repeats.
    """
    searched = space.searched
    conditions = {name for parameter in searched for name in parameter.conditions}
    optional = {parameter.name for parameter in searched if None in parameter.merged_cases.values}
    named_choices = [
        parameter.name
        for parameter in searched
        if isinstance(parameter.prior, str) and parameter.name not in _HEAVY_VALUES
    ]
    heaviest = {parameter.name: _heaviest_value(parameter.merged_cases) for parameter in searched}
    configurations: list[Settings] = []
    for name in ("model", *named_choices):
        configurations += space.variants({*_UNORDERED, *conditions, *optional, name}, heaviest)
    return list(dict.fromkeys(configurations))


def estimate_main_memory(space: Space, on_gpu: bool) -> int:
    """Estimate the main memory that the largest trial of a space takes.

    The decoded images are not counted, as they are memory-mapped and trials share them.

    Args:
        space: The search space.
        on_gpu: Whether trials train on a GPU, in which case the estimate is a constant.

    Returns:
        The estimate in bytes.
    """
    if on_gpu:
        return 2 * GIB
    return GIB + max(_training_bytes(space, settings) for settings in largest_configurations(space))


def _training_bytes(space: Space, settings: Settings) -> int:
    """Estimate the memory for one batch's activations, and for a text tower that trains."""
    pixels = settings.batch_size * space.data.with_image_size_of(settings).image_size ** 2
    total = pixels * _bytes_per_pixel(settings)
    if settings.method.trains_through_text_tower:
        total += _TEXT_TOWER_BYTES
    return total


def _bytes_per_pixel(settings: Settings) -> int:
    if not settings.frozen_backbone:
        return _TUNED_BYTES_PER_PIXEL
    return 0 if settings.augmentation in CACHEABLE_AUGMENTATIONS else _FROZEN_BYTES_PER_PIXEL


def _heaviest_value(parameter: Parameter) -> Value:
    """Return the value that takes most memory, or the default if the values have no order.

    Of numbers that is the largest, as a loss of weight 0 may be skipped. Of a switch it is on.
    """
    value_range = parameter.range
    if value_range:
        return value_range.nearest(value_range.high)
    numbers = [value for value in parameter.values if isinstance(value, int | float)]
    if numbers:
        return max(numbers)
    for value in _HEAVY_VALUES.get(parameter.name, ()):
        if parameter.allows(value):
            return value
    return parameter.prior
