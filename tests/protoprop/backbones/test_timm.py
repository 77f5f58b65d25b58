"""timm's models, and open_clip's through them, give their own library's features."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from protoprop import InputError
from protoprop.backbones.build import restore_backbone, stored_state
from tests.protoprop.backbones.repositories import (
    MEAN,
    STD,
    assert_same,
    built,
    normalised,
    ours,
    pictures,
    rewrite,
    save_timm,
    stirred,
)


@pytest.mark.parametrize(
    "part", [{}, {"freeze": "all"}, {"adapter": "lora", "tuned_blocks": 1}], ids=str
)
def test_a_repositorys_features_are_timms_under_its_own_normalisation(tmp_path, part):
    reference, images = save_timm("test_vit", tmp_path), pictures(160)
    tokens = reference.forward_features(normalised(images))
    for source in {"backbone": tmp_path}, {"backbone": "test_vit", "weights": tmp_path}:
        (patches,), token = ours(images, **source, **part)
        assert_same(torch.cat([token[:, None], patches.flatten(2).mT], 1), tokens)


def test_the_normalisation_follows_the_weights_however_they_are_named(tmp_path):
    reference, images = save_timm("resnet18", net := tmp_path / "net"), pictures(32)
    expected = reference.forward_features(normalised(images))
    for folder in "flat", "bare":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.safetensors").symlink_to(net / "model.safetensors")
    rewrite(tmp_path / "flat" / "config.json", architecture="resnet18", mean=MEAN, std=STD)
    for source in [
        {"backbone": "resnet18", "weights": net},
        {"backbone": "resnet18", "weights": net / "model.safetensors"},
        {"backbone": tmp_path / "flat"},
        {"backbone": net, "weights": tmp_path / "bare"},
    ]:
        torch.testing.assert_close(ours(images, **source).maps[0], expected, rtol=1e-3, atol=1)


@pytest.mark.parametrize("pool", ["avg", "map"])
def test_register_tokens_are_no_part_of_the_token(tmp_path, pool):
    shape = {"img_size": 32, "reg_tokens": 2, "class_token": False, "fc_norm": False}
    reference, images = save_timm("test_vit", tmp_path, global_pool=pool, **shape), pictures(32)
    tokens = reference.forward_features(normalised(images))
    backbone = built(32, backbone=tmp_path)
    state = stored_state(backbone)
    earlier = {key: value for key, value in state.items() if "patches_only" not in key}
    for stored, expected in [
        (state, reference.forward_head(tokens, pre_logits=True)),
        (earlier, reference.attn_pool(tokens) if pool == "map" else tokens[:, 0]),  # as trained
    ]:
        restored = restore_backbone(backbone.settings, 32, stored).eval()
        assert_same(restored(restored.fixed_features(255 * images)).pooled, expected)
    owner = built(32, backbone=tmp_path, pooling="mean", freeze="all").eval()
    member = owner.with_shared_features(replace(backbone.settings, freeze="all"))
    expected = reference.forward_head(tokens, pre_logits=True)
    assert_same(member(owner.fixed_features(255 * images)).pooled, expected)


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        ("test_resnet", {"layers": (1, 2, 1, 1)}, "their layer2.1.* is left over"),
        ("test_vit", {"depth": 7}, "their blocks.6.* is left over"),
        ("test_vit", {"depth": 5}, "they have no blocks.5"),
        ("test_vit", {"reg_tokens": 4, "no_embed_class": True}, "do not fit"),
        ("test_vit", {"init_values": 0.1}, "ls1.gamma is left over"),
        ("test_vit", {"pre_norm": True}, "they have no patch_embed.proj.bias"),
        ("test_vit", {"qkv_bias": False}, "they have no blocks.0.attn.qkv.bias"),
    ],
    ids=str,
)
def test_weights_of_another_network_are_refused(tmp_path, name, other, cause):
    torch.save(timm.create_model(name, **other).state_dict(), tmp_path / "other.pt")
    with pytest.raises(InputError, match=cause):
        built(160, backbone=name, weights=tmp_path / "other.pt")


def test_a_head_of_ones_own_beside_the_weights_is_passed_over(tmp_path):
    state = timm.create_model("test_resnet", num_classes=0).state_dict()
    torch.save(
        state | {"arcface.weight": torch.ones(2), "fc.1.bias": torch.ones(2)}, tmp_path / "w"
    )
    assert_same(
        built(32, backbone="test_resnet", weights=tmp_path / "w").network.state_dict(), state
    )


def save_open_clip(folder, state, tower, **model):
    state = {f"visual.{key}": value.contiguous() for key, value in state.items()}
    text = {"positional_embedding": torch.ones(8, 16), "ln_final.weight": torch.ones(16)}
    safetensors.torch.save_file(state | text, folder / "open_clip_model.safetensors")
    config = {
        "model_cfg": {"vision_cfg": tower, **model},
        "preprocess_cfg": {"mean": MEAN, "std": STD},
    }
    (folder / "open_clip_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("quick", [False, True])
def test_open_clips_vision_transformer_computes_what_torchs_layers_do(tmp_path, quick):
    act = (lambda x: x * torch.sigmoid(1.702 * x)) if quick else "gelu"
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0, act, batch_first=True, norm_first=True)
    stem = {"conv1": nn.Conv2d(3, 16, 8, 8, bias=False), "ln_pre": nn.LayerNorm(16)}
    parts = stirred(nn.ModuleDict(stem | {"layer": layer, "ln_post": nn.LayerNorm(16)}))
    state = {"class_embedding": torch.randn(16), "positional_embedding": torch.randn(17, 16)}
    images = pictures(32)
    patches = parts.conv1(normalised(images)).flatten(2).mT
    tokens = torch.cat([state["class_embedding"].expand(2, 1, 16), patches], 1)
    expected = parts.ln_post(layer(parts.ln_pre(tokens + state["positional_embedding"])))[:, 0]

    names = {"layer.": "transformer.resblocks.0.", "self_attn": "attn", "norm": "ln_"}
    for key, value in parts.state_dict().items():
        for old, new in (names | {"linear1": "mlp.c_fc", "linear2": "mlp.c_proj"}).items():
            key = key.replace(old, new)
        state[key] = value
    tower = {"layers": 1, "width": 16, "head_width": 8, "patch_size": 8, "mlp_ratio": 2}
    save_open_clip(tmp_path, state | {"proj": torch.randn(16, 4)}, tower, quick_gelu=quick)
    assert_same(ours(images, backbone=tmp_path).pooled, expected)


def test_open_clips_timm_towers_are_timms(tmp_path):
    trunk, images = stirred(timm.create_model("test_convnext", num_classes=0)), pictures(64)
    state = trunk.state_dict(prefix="trunk.") | {"head.proj.weight": torch.ones(4, 64)}
    save_open_clip(tmp_path, state, {"timm_model_name": "test_convnext"})
    assert_same(ours(images, backbone=tmp_path).maps[0], trunk.forward_features(normalised(images)))


@pytest.mark.parametrize("tower", [{"layers": [3, 4, 6, 3]}, {"no_ln_pre": True}], ids=str)
def test_open_clips_other_towers_are_refused_by_name(tmp_path, tower):
    save_open_clip(tmp_path, {}, tower)
    with pytest.raises(InputError, match=f"{next(iter(tower))} is "):
        built(32, backbone=tmp_path)
