"""Backbones that are a Hugging Face name or a folder give their own library's features."""

import copy
import inspect
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from torch.testing import assert_close
from torchvision.models import resnet18

import protoprop
from protoprop import InputError
from protoprop.backbones import transformers_models
from protoprop.backbones.build import restore_backbone, stored_state
from protoprop.model.assembly import TrainedModel, fetch_frozen_backbones, single_model
from protoprop.model.card import Member, Recipe
from tests.protoprop.backbones.repositories import (
    FAMILIES,
    assert_same,
    built,
    make_model,
    normalised,
    ours,
    pictures,
    published,
    rewrite,
    save_repository,
    save_timm,
)
from tests.protoprop.conftest import DATA

PARTS = [{}, {"freeze": "all"}, {"tuned_blocks": 1}, {"adapter": "lora", "tuned_blocks": 1}]


def test_every_family_that_is_accepted_is_tested():
    assert set(FAMILIES) == set(transformers_models.FAMILIES)


@pytest.mark.parametrize("size", [48, 32])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_features_are_its_librarys_wherever_it_is_cut(tmp_path, family, size):
    reference, images = save_repository(family, tmp_path), pictures(size)
    resizes = "interpolate_pos_encoding" in inspect.signature(reference.forward).parameters
    options = {"interpolate_pos_encoding": True} if resizes and size != 48 else {}
    theirs = reference(normalised(images), **options)
    hidden = theirs.last_hidden_state
    is_first = family in ("vit", "deit", "beit")
    pooled = (
        hidden[:, 0] if is_first else hidden.mean(1) if family == "ijepa" else theirs.pooler_output
    )
    if hidden.ndim == 3:
        side = size // (16 if "swin" in family else 8)
        hidden = hidden[:, -(side**2) :].mT.unflatten(2, (side, side))
    for part in PARTS if size == 48 else PARTS[2:3]:
        backbone = built(size, backbone=tmp_path, scales=2, **part)
        assert backbone.has_fixed_part == bool(part)
        features = backbone(backbone.fixed_features(255 * images))
        assert_same((features.maps[-1], features.pooled), (hidden, pooled.flatten(1)))
    again = restore_backbone(backbone.settings, size, stored_state(backbone)).eval()
    assert_same(again(again.fixed_features(255 * images)), features)


@pytest.mark.parametrize("family", ["vit", "dinov2", "dinov2_with_registers", "clip", "siglip"])
def test_a_tuned_transformer_has_its_librarys_gradient_in_bfloat16(tmp_path, family):
    save_repository(family, tmp_path)
    backbone = built(48, backbone=tmp_path, tuned_blocks=1)
    tuned = [weight for weight in backbone.network.parameters() if weight.requires_grad]

    def gradient_and_kernels():
        with torch.profiler.profile() as profile, torch.autocast("cpu", torch.bfloat16):
            features = backbone(backbone.fixed_features(255 * pictures(48)))
        loss = features.maps[-1].float().sin().sum()
        gradients = torch.autograd.grad(loss, tuned, materialize_grads=True)
        kernels = [event.name for event in profile.events()]
        return torch.cat([part.flatten() for part in gradients]), kernels

    our_gradient, our_kernels = gradient_and_kernels()
    backbone.network.set_attn_implementation("sdpa")
    their_gradient, their_kernels = gradient_and_kernels()
    fused = "aten::scaled_dot_product_attention"
    assert our_kernels.count(fused) < their_kernels.count(fused)
    assert (our_gradient - their_gradient).norm() < 0.03 * their_gradient.norm()


def test_a_tuned_part_is_compiled_once_and_runs_on_any_device(tmp_path):
    save_repository("vit", tmp_path)
    backbone, graphs = built(48, backbone=tmp_path, tuned_blocks=1), []
    compiled = torch.compile(backbone, backend=lambda graph, _: graphs.append(graph) or graph)
    fixed = backbone.fixed_features(255 * pictures(48))
    assert_same(compiled(fixed), backbone(fixed))
    count = len(graphs)
    assert_same(compiled([2 * fixed[0]]), backbone([2 * fixed[0]]))
    assert len(graphs) == count > 0
    assert backbone.to("meta")([fixed[0].to("meta")]).pooled.shape == (2, 32)


@pytest.mark.parametrize("scales", [1, 2])
@pytest.mark.parametrize("family", ["resnet", "timm"])
def test_training_changes_nothing_before_the_cut(tmp_path, family, scales):
    save_timm("test_resnet", tmp_path) if family == "timm" else save_repository(family, tmp_path)
    backbone, images = built(48, backbone=tmp_path, tuned_blocks=1, scales=scales), pictures(48)
    fixed, before = backbone.fixed_features(255 * images), copy.deepcopy(backbone.state_dict())
    assert backbone.has_fixed_part
    assert_close(backbone.train().fixed_features(255 * images), fixed)
    backbone(fixed)
    changed = [key for key, now in backbone.state_dict().items() if not now.equal(before[key])]
    assert changed and all("stages.3" in key or "layer4" in key for key in changed)


@pytest.mark.parametrize("family", ["resnet", "swin", "vit", "siglip", "clip", "dinov3_vit"])
def test_pooled_blocks_are_the_librarys_hidden_states_evenly_spaced(tmp_path, family):
    reference, images = save_repository(family, tmp_path), pictures(48)
    hidden = reference(normalised(images), output_hidden_states=True).hidden_states[2]
    if family in ("resnet", "swin"):
        expected = hidden.mean(dim=(2, 3) if family == "resnet" else 1)
    else:
        name = {"vit": "layernorm", "dinov3_vit": "norm"}.get(family, "post_layernorm")
        hidden = getattr(reference, name)(hidden)
        expected = hidden.mean(dim=1) if family == "siglip" else hidden[:, 0]
    last = ours(images, backbone=tmp_path)
    for part in PARTS[:3]:
        features = ours(images, backbone=tmp_path, pooled_blocks=2, **part)
        assert_same(features, (last.maps, torch.cat([expected, last.pooled], 1)))


@pytest.mark.parametrize(
    "processor",
    [
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1},
        {"do_normalize": False},
        {"image_processor_type": "CLIPImageProcessor"},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 48},
    ],
    ids=str,
)
def test_pixels_are_scaled_as_the_image_processor_scales_them(tmp_path, processor):
    reference, pixels = save_repository("vit", tmp_path), (255 * pictures(48)).byte()
    (file := tmp_path / "preprocessor_config.json").unlink()
    rewrite(file, **processor)
    own = hf.AutoImageProcessor.from_pretrained(tmp_path)
    inputs = own(pixels, do_resize=False, do_center_crop=False, return_tensors="pt")
    expected = reference(inputs.pixel_values.float()).last_hidden_state[:, 0]
    assert_same(ours(pixels / 255, backbone=tmp_path).pooled, expected)


@pytest.mark.parametrize("family", ["vit", "timm"])
def test_a_network_of_one_channel_sees_the_image_as_pillow_makes_it_grey(tmp_path, family):
    one = {"in_chans": 1, "img_size": 48} if family == "timm" else {"num_channels": 1}
    reference, pixels = save_repository(family, tmp_path, **one), (255 * pictures(48)).byte()
    grey = [Image.fromarray(image.permute(1, 2, 0).numpy()).convert("F") for image in pixels]
    inputs = normalised(torch.tensor(np.stack(grey))[:, None] / 255, [0.4], [0.2])
    tokens = reference.forward_features(inputs) if family == "timm" else reference(inputs)[0]
    backbone = built(48, backbone=tmp_path, tuned_blocks=1)
    for each in backbone, restore_backbone(backbone.settings, 48, stored_state(backbone)).eval():
        assert_same(each(each.fixed_features(pixels.float())).pooled, tokens[:, 0])


@pytest.mark.parametrize("form", ["shards", "pickle", "another name", "half precision"])
def test_a_folder_is_read_as_people_save_it(tmp_path, form):
    save_repository("vit", tmp_path)
    (file := tmp_path / "model.safetensors").unlink()
    model, images = make_model("vit").half().float(), pictures(48)
    expected = model.vit(normalised(images)).last_hidden_state[:, 0]
    if form == "shards":
        model.save_pretrained(tmp_path, max_shard_size="40KB")
        assert not file.exists()
    elif form == "half precision":
        model.half().save_pretrained(tmp_path)
    else:
        torch.save({"lr": 0.1}, tmp_path / "training_args.bin")
        name = "pytorch_model.bin" if form == "pickle" else "best.pth"
        torch.save(model.state_dict(), tmp_path / name)
    assert_same(ours(images, backbone=tmp_path).pooled, expected)


def test_microsofts_resnet18_is_torchvisions_holding_its_weights():
    name = published("microsoft/resnet-18")
    renames = {
        r"embedder\.embedder\.convolution": "conv1",
        r"embedder\.embedder\.normalization": "bn1",
        r"encoder\.stages\.(\d)\.layers": lambda m: f"layer{int(m[1]) + 1}",
        r"layer\.(\d)\.convolution": lambda m: f"conv{int(m[1]) + 1}",
        r"layer\.(\d)\.normalization": lambda m: f"bn{int(m[1]) + 1}",
        r"shortcut\.convolution": "downsample.0",
        r"shortcut\.normalization": "downsample.1",
        r"classifier\.1": "fc",
        r"^resnet\.": "",
    }
    state = safetensors.torch.load_file(try_to_load_from_cache(name, "model.safetensors"))
    for old, new in renames.items():
        state = {re.sub(old, new, key): tensor for key, tensor in state.items()}
    reference, images = resnet18().eval(), pictures(96)
    reference.load_state_dict(state)
    reference.fc = torch.nn.Identity()
    expected = reference(normalised(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    assert_close(ours(images, backbone=name).pooled, expected, atol=1e-4, rtol=1e-4)


def test_the_published_dinov2_gives_its_librarys_features():
    name, images = published("facebook/dinov2-small"), pictures(70)
    options = {"do_resize": False, "do_center_crop": False, "do_rescale": False}
    inputs = hf.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt", **options)
    expected = hf.AutoModel.from_pretrained(name, use_kernels=False)(**inputs).pooler_output
    assert_close(ours(images, backbone=name, freeze="all").pooled, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "part"),
    [
        *(("resnet", part) for part in (*PARTS[2:], {"adapter": "ia3"})),
        *(("dinov2", part) for part in (PARTS[1], PARTS[3])),
        *(("timm", part) for part in (PARTS[0], PARTS[3])),
        ("siglip", {"adapter": "ia3"}),
        ("swin", PARTS[2]),
        ("beit", PARTS[2]),
    ],
    ids=str,
)
def test_a_stored_model_scores_as_in_training_without_its_repository(
    make_trainer, shapes, tmp_path, family, part
):
    save_repository(family, folder := tmp_path / "repository")
    trainer = make_trainer(
        backbone=str(folder), weights="torchvision", pooling="token_mean_max", lr=0.01, **part
    )
    before = {name: p.clone() for name, p in trainer.model.backbone.named_parameters()}
    trainer.train_to(0.4)
    for name, p in trainer.model.backbone.named_parameters():
        assert p.requires_grad or torch.equal(p, before[name])
    moved = [n for n, p in trainer.model.backbone.named_parameters() if not p.equal(before[n])]
    assert bool(moved) == (part != {"freeze": "all"})
    assert trainer.train_inputs.precomputed == ("freeze" in part or "tuned_blocks" in part)

    recipe = Recipe(trainer.settings, DATA)
    single_model(recipe, shapes, trainer.weights(), {}).save(tmp_path / "best")
    shutil.rmtree(folder)
    stored, trained = protoprop.load(tmp_path / "best", "cpu").model, trainer.model.eval()
    images = 255 * pictures(32)
    scores = (
        m.classifier()(m.embed(m.backbone(m.backbone.fixed_features(images))))
        for m in (stored, trained)
    )
    assert_close(*scores, atol=1e-3, rtol=1e-3)


def test_a_stored_model_has_the_hubs_names_which_outlive_the_librarys(make_trainer, tmp_path):
    save_repository("dinov2", tmp_path)
    trainer = make_trainer(backbone=str(tmp_path), weights="torchvision", adapter="lora")
    stored = safetensors.torch.load(trainer.weights())
    names = {k.removeprefix("backbone.network.") for k in stored if ".network." in k}
    assert names == set(safetensors.torch.load_file(tmp_path / "model.safetensors"))


def test_a_frozen_backbone_is_left_out_of_trial_files_and_never_swapped_for_another(
    make_trainer, shapes, tmp_path
):
    save_repository("dinov2", folder := tmp_path / "repository")
    trainer = make_trainer(backbone=str(folder), weights="torchvision", freeze="all")
    weights, recipe = trainer.weights(), Recipe(trainer.settings, DATA)
    assert b"backbone.network" not in weights + trainer.checkpoint()
    first = single_model(recipe, shapes, weights, {})
    first.save(tmp_path / "best")

    save_repository("dinov2", folder, seed=1)
    with pytest.raises(InputError, match="not those that this model was trained on"):
        single_model(recipe, shapes, weights, {})
    trained = TrainedModel(Member(recipe, 0), weights)
    kept = fetch_frozen_backbones([trained], tmp_path / "best" / "model.safetensors")
    assert (
        single_model(recipe, shapes, weights, {}, kept).card.calibration == first.card.calibration
    )


def configured(**changes):
    return lambda folder: rewrite(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "there is no folder"),
        (lambda f: (f / "config.json").write_text("{"), "config.json: cannot be read"),
        (lambda f: (f / "model.safetensors").unlink(), "holds no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "Git LFS"),
        (lambda f: (f / "preprocessor_config.json").unlink(), "how its images are normalised"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "both a model and an adapter"),
        (configured(model_type="vit_mae"), "'vit_mae', which is not supported"),
        (configured(num_hidden_layers=4, out_indices=[4], out_features=None), "they have no"),
        (
            configured(num_hidden_layers=2, out_indices=[2], out_features=None),
            r"layer.2.* left over",
        ),
        (configured(model_type="dinov2"), "register_tokens is left over"),
        (configured(hidden_size=64), "has another shape"),
        (lambda f: save_repository("vit", f, num_channels=4), "images of 4 channels"),
    ],
)
def test_a_repository_that_cannot_give_its_features_is_refused_by_name(tmp_path, spoil, cause):
    save_repository("dinov2_with_registers", folder := tmp_path / "repository")
    spoil(folder)
    with pytest.raises(InputError, match=cause):
        built(32, backbone=folder)


@pytest.mark.parametrize(
    ("family", "other", "cause"),
    [
        ("dinov3_vit", {"num_hidden_layers": 4}, "layer.3.* is left over"),
        ("vit", {"num_hidden_layers": 4}, "layers.3.* is left over"),
        ("swin", {"depths": [2, 1, 2]}, "blocks.1.* is left over"),
        ("resnet", {"depths": [1, 2, 1, 1]}, "stages.1.layers.1.* is left over"),
        ("vit", {"num_attention_heads": 4}, "its num_attention_heads is 4"),
        ("timm", {"act_layer": "relu"}, "its act_layer is 'relu'"),
    ],
)
def test_weights_of_another_network_are_refused(tmp_path, family, other, cause):
    save_repository(family, tmp_path / "ours")
    save_repository(family, tmp_path / "theirs", **other)
    with pytest.raises(InputError, match=cause):
        built(32, backbone=tmp_path / "ours", weights=tmp_path / "theirs")


def test_a_name_that_cannot_be_had_is_an_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="nobody/nothing: cannot be downloaded"):
        built(32, backbone="nobody/nothing")


def test_a_patch_size_may_be_a_pair(tmp_path):
    save_repository("vit", tmp_path)
    expected = ours(pictures(32), backbone=tmp_path).pooled
    rewrite(tmp_path / "config.json", patch_size=[8, 8])
    assert_same(ours(pictures(32), backbone=tmp_path).pooled, expected)
    rewrite(tmp_path / "config.json", patch_size=[8, 4])
    with pytest.raises(InputError, match="only square ones work"):
        built(32, backbone=tmp_path)
