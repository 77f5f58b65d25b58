"""Feature extractors: the one place that knows timm, torchvision, transformers and peft."""

# The settings that decide whether a backbone can be built,
SHAPING = (
    *("backbone", "weights", "image_size", "freeze", "tuned_blocks", "adapter"),
    *("scales", "pooled_blocks"),
)
# and those that decide what is cached of its frozen part.
CACHING = *SHAPING, "patch_grid", "augmentation", "precision"
