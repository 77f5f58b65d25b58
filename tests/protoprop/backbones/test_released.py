"""Models on each kind of backbone, as release ef932ef stored them."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import protoprop
from protoprop.backbones.build import build_backbone
from protoprop.methods.registry import build_model
from protoprop.model.serialisation import combine_members, fetch_frozen_backbone, to_bytes

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-2-backbones.tar.xz"
FROZEN = ["resnet", "vit", "dinov2", "registers", "siglip", "clip", "timm_vit", "timm_resnet"]
TUNED = ["resnet-part", "clip-part", "siglip-part", "vit-whole", "dinov2-lora", "timm_vit-part"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"), filter="data")
    return folder


@pytest.fixture
def stored(unpacked, name):
    expected = json.loads((unpacked / "expected.json").read_text())[name]
    return protoprop.load(unpacked / "models" / name, "cpu"), expected


@pytest.mark.parametrize("name", FROZEN + TUNED)
def test_it_predicts_as_it_did(unpacked, stored):
    model, expected = stored
    answers = model.predict(sorted((unpacked / "images").iterdir()), top=4)
    for found, before in zip(answers, expected["predictions"], strict=True):
        assert [list(answer[:2]) for answer in found] == [answer[:2] for answer in before]
        assert [a.probability for a in found] == pytest.approx([a[2] for a in before], abs=1e-5)


@pytest.mark.parametrize("name", FROZEN)
def test_a_trials_file_finds_the_backbone_that_it_left_out(unpacked, stored, name, monkeypatch):
    monkeypatch.chdir(unpacked)
    model, expected = stored
    settings, folder = model.card.recipe.settings, unpacked / "models" / name
    assert build_backbone(settings, 32).fixed_digest == expected["digest"]
    backbones = {expected["digest"]: fetch_frozen_backbone(settings, 32, expected["digest"])}
    whole = combine_members([(settings, (folder / "trial.safetensors").read_bytes())], backbones)
    del whole["backbone_digest"]  # which a model's file has had since format 4
    assert to_bytes(whole) == (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", TUNED)
def test_a_checkpoint_meets_the_parameters_that_it_tuned(unpacked, stored, name, monkeypatch):
    pytest.importorskip("transformers", "5.27", reason="a checkpoint has its names for layers")
    monkeypatch.chdir(unpacked)
    predictor, expected = stored
    model = build_model(predictor.card.recipe.settings, predictor.vocabulary, 32)
    tuned = [key for key, p in model.backbone.named_parameters() if p.requires_grad]
    assert (tuned, model.backbone.fixed_digest) == (expected["tuned"], expected["digest"])
    saved = torch.load(unpacked / "models" / name / "checkpoint.pt", weights_only=True)["model"]
    assert saved.keys() <= model.state_dict().keys()
