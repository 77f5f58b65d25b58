"""Adapters that peft saved are merged into the model that they adapt."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers as hf

from protoprop import InputError, Settings
from protoprop.backbones.sources import model_files
from protoprop.training.named_files import changed_files, fetch_files, file_digests
from tests.protoprop.backbones.repositories import (
    assert_same,
    built,
    normalised,
    ours,
    pictures,
    rewrite,
    save_repository,
    tower_of,
)

IMAGES = pictures(48)
QUERY = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "fc2"]}


def save_adapter(folder, config, family="vit", cls="ViTForImageClassification"):
    """Returns the token that the library gives with it."""
    save_repository(family, folder / "base")
    base = getattr(hf, cls).from_pretrained(folder / "base", use_kernels=False)
    model = peft.get_peft_model(base, config).eval()
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder / "adapter")
    result = tower_of(base)(normalised(IMAGES))
    return result.pooler_output if family == "clip" else result.last_hidden_state[:, 0]


@pytest.mark.parametrize(
    ("config", "model"),
    [
        (peft.LoraConfig(target_modules="all-linear"), ("dinov2", "Dinov2Model")),
        (peft.LoraConfig(**QUERY, modules_to_save=["classifier", "layernorm"]), ()),
        (peft.LoraConfig(**QUERY, use_dora=True, alpha_pattern={"fc2": 1}), ()),
        (peft.LoraConfig(**QUERY), ("clip", "CLIPModel")),
        (peft.IA3Config(target_modules=["k_proj", "fc2"], feedforward_modules=["fc2"]), ()),
    ],
    ids=["tower", "classifier", "dora", "clip", "ia3"],
)
def test_an_adapters_folder_gives_the_features_that_peft_does(tmp_path, config, model):
    expected = save_adapter(tmp_path, config, *model)
    assert_same(ours(IMAGES, backbone=tmp_path / "adapter").pooled, expected)
    assert not torch.allclose(ours(IMAGES, backbone=tmp_path / "base").pooled, expected, atol=0.01)
    plain, tuned = (built(48, backbone=tmp_path / name) for name in ("base", "adapter"))
    assert tuned.state_dict().keys() == plain.state_dict().keys()
    assert all(parameter.requires_grad for parameter in tuned.parameters())


def test_an_adapter_from_before_transformers_renamed_its_layers_is_read(tmp_path):
    expected = save_adapter(tmp_path, peft.LoraConfig(**QUERY))
    state = safetensors.torch.load(
        (file := tmp_path / "adapter/adapter_model.safetensors").read_bytes()
    )
    names = {"layers.": "encoder.layer.", "q_proj": "attention.query", "mlp.fc2": "output.dense"}
    for new, old in names.items():
        state = {key.replace(new, old): tensor for key, tensor in state.items()}
    safetensors.torch.save_file(state, file)
    rewrite(tmp_path / "adapter/adapter_config.json", target_modules=["query", "output.dense"])
    assert_same(ours(IMAGES, backbone=tmp_path / "adapter").pooled, expected)
    rewrite(tmp_path / "adapter/adapter_config.json", alpha_pattern={"query": 1})
    with pytest.raises(InputError, match="alpha_pattern query names no layer"):
        built(48, backbone=tmp_path / "adapter")


def test_an_adapter_and_its_base_are_digested_and_can_be_copied_to_another_machine(
    tmp_path, shapes
):
    expected = save_adapter(tmp_path, peft.LoraConfig(**QUERY))
    settings = Settings(backbone=str(tmp_path / "adapter"))
    before = file_digests([settings], shapes.vocabulary)
    local = fetch_files([settings], shapes.vocabulary).localise(settings)
    for name in "backbone", "weights":
        (tmp_path / name).mkdir()
        for file in model_files(tmp_path / getattr(local, name)):
            shutil.copy(file, tmp_path / name)
    save_repository("vit", tmp_path / "base", seed=1)
    assert len(changed_files(before, file_digests([settings], shapes.vocabulary))) == 1

    shutil.rmtree(tmp_path / "base")
    copies = {name: tmp_path / name for name in ("backbone", "weights")}
    assert_same(ours(IMAGES, **copies).pooled, expected)
    with pytest.raises(InputError, match="Name that model as backbone, and the adapter as weights"):
        built(48, backbone=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("vit", {"num_hidden_layers": 2}, "layers.2.* is left over"),
        ("resnet", {}, "none of its layers"),
    ],
)
def test_an_adapter_of_another_network_is_refused(tmp_path, family, changes, cause):
    save_adapter(tmp_path, peft.LoraConfig(**QUERY))
    save_repository(family, tmp_path / "other", **changes)
    with pytest.raises(InputError, match=cause):
        built(48, backbone=tmp_path / "other", weights=tmp_path / "adapter")
