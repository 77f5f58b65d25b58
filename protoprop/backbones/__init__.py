"""Backbones turn images into features. Only they use timm, torchvision, transformers and peft."""

# These settings decide whether a backbone can be built.
BACKBONE_SETTINGS = (
    "backbone",
    "weights",
    "image_size",
    "freeze",
    "tuned_blocks",
    "adapter",
    "scales",
    "pooled_blocks",
)
# These settings decide which features of a backbone's frozen part are cached.
FEATURE_CACHE_SETTINGS = (*BACKBONE_SETTINGS, "patch_grid", "augmentation", "precision")
