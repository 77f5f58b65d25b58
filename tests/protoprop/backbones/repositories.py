"""Tiny models of each family, saved as the hub holds them, and the features that we give."""

import json
from string import ascii_lowercase, digits

import pytest
import safetensors.torch
import timm
import tokenizers
import torch
import transformers as hf
from huggingface_hub import try_to_load_from_cache

from protoprop import Settings
from protoprop.backbones.build import build_backbone

MEAN, STD = [0.3, 0.4, 0.5], [0.2, 0.3, 0.1]
_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 48,
    "patch_size": 8,
}
_BOTH = {
    "vision_config": _TOWER,
    "text_config": _TOWER
    | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1},
}
_STAGES = {"hidden_sizes": [8, 8, 16, 32], "depths": [1] * 4}
_SWIN = {
    "image_size": 48,
    "embed_dim": 8,
    "depths": [2, 1, 1],
    "num_heads": [2] * 3,
    "window_size": 2,
}
# Classifiers where the hub has mostly those.
_MODELS = {
    "resnet": ("ResNetForImageClassification", _STAGES | {"embedding_size": 8}),
    "vit": ("ViTForImageClassification", _TOWER),
    "dinov2": ("Dinov2Model", _TOWER),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", _TOWER),
    "siglip": ("SiglipModel", _BOTH),
    "clip": ("CLIPModel", _BOTH),
    "regnet": ("RegNetForImageClassification", _STAGES | {"groups_width": 4}),
    "convnext": ("ConvNextForImageClassification", _STAGES),
    "convnextv2": ("ConvNextV2Model", _STAGES),
    "swin": ("SwinForImageClassification", _SWIN),
    "swinv2": ("Swinv2ForImageClassification", _SWIN),
    "deit": ("DeiTForImageClassificationWithTeacher", _TOWER),
    "beit": ("BeitForImageClassification", _TOWER | {"use_shared_relative_position_bias": True}),
    "ijepa": ("IJepaModel", _TOWER),
    "dinov3_vit": ("DINOv3ViTModel", _TOWER | {"num_register_tokens": 2}),
}
FAMILIES = list(_MODELS)


def published(name):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"`make models` downloads {name}")
    return name


def stirred(model):
    """Or every norm would be the identity, and some blocks would add nothing."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def make_model(family, **changes):
    name, values = _MODELS[family]
    cls = getattr(hf, name)
    return stirred(cls(cls.config_class(**values | changes)))


def tower_of(model):
    is_classifier = "ForImage" in type(model).__name__
    return model.base_model if is_classifier else getattr(model, "vision_model", model)


def save_repository(family, folder, seed=0, **changes):
    """Returns the library's own image tower."""
    torch.manual_seed(seed)
    if family == "timm":
        return save_timm("test_vit", folder, **changes)
    (model := make_model(family, **changes)).save_pretrained(folder)
    hf.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(folder)
    return tower_of(model)


def save_with_text(family, folder, seed=0):
    """Both towers, and a tokenizer of letters. Returns the library's own model and tokenizer."""
    torch.manual_seed(seed)
    letters = {
        letter: n for n, letter in enumerate(["<s>", "</s>", "?", *ascii_lowercase, *digits])
    }
    core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    form = "<s> $A </s>" if family == "clip" else "$A </s>"
    core.post_processor = tokenizers.processors.TemplateProcessing(
        form, None, [("<s>", 0), ("</s>", 1)]
    )
    inputs = ["input_ids", *["attention_mask"] * (family == "clip")]
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="</s>", model_input_names=inputs
    )
    text = _BOTH["text_config"] | {"vocab_size": len(letters), "max_position_embeddings": 40}
    model = make_model(family, text_config=text | {"num_hidden_layers": 1}, projection_dim=24)
    model.logit_scale.data.fill_(2.5)
    for part in model, tokenizer, hf.ViTImageProcessor(image_mean=MEAN, image_std=STD):
        part.save_pretrained(folder)
    return model, tokenizer


def save_small_backbone(path):
    """Random weights for `backbone: small`, whose features can then be cached."""
    torch.manual_seed(0)
    backbone = build_backbone(Settings(backbone="small", weights="none"), 16)
    torch.save(backbone.stages.state_dict(), path)


def save_timm(name, folder, **arguments):
    folder.mkdir(exist_ok=True)
    model = stirred(timm.create_model(name, **arguments))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": name, "model_args": arguments}
    rewrite(folder / "config.json", **config, pretrained_cfg={"mean": MEAN, "std": STD})
    return model


def rewrite(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def pictures(size):
    return torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))


def normalised(images, mean=MEAN, std=STD):
    return (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


def built(size, **settings):
    names = {key: str(settings[key]) for key in ("backbone", "weights") if key in settings}
    return build_backbone(Settings(**{"pooling": "token"} | settings | names), size).eval()


def ours(images, **settings):
    backbone = built(images.shape[-1], **settings)
    return backbone(backbone.fixed_features(255 * images))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
