"""A model's folder: it is never left broken, and it holds all that the model needs."""

import errno
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import protoprop
from protoprop.methods.plugins.loading import find_plugin
from protoprop.model.assembly import single_model
from protoprop.model.card import Recipe
from protoprop.model.known_images import KnownImages
from protoprop.model.ood import OodDetector
from protoprop.model.stored import IMAGES_FILE, model_file
from protoprop.training.loop import Trainer
from tests.protoprop.conftest import DATA, TINY

METHOD = """
import lab.layers
from protoprop import ProtoProp

class Mine(ProtoProp):
    def embed(self, features):
        from lab_gain import GAIN  # imported late
        return GAIN * lab.layers.bend(super().embed(features))
"""


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def two_models(make_trainer, shapes):
    trainers = [make_trainer(seed) for seed in (0, 1)]
    models = [
        single_model(Recipe(t.settings, DATA, t.seed), shapes, t.weights(), {}) for t in trainers
    ]
    return [model.stored.with_image_list(shapes) for model in models]


@pytest.mark.parametrize("renames", range(4))
def test_a_save_that_is_killed_at_any_rename_leaves_one_whole_model(
    two_models, tmp_path, monkeypatch, renames
):
    old, new = two_models
    old.save(tmp_path)
    (tmp_path / "model.onnx").write_text("the user's")
    rename, allowed = Path.replace, iter(range(renames))

    def dying(self, target):
        if next(allowed, None) is None:
            raise Killed
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", dying)
        new.save(tmp_path)
    assert protoprop.load(tmp_path).card.recipe.seed == (renames > 0)
    assert KnownImages.read(model_file(tmp_path, IMAGES_FILE)).images
    old.save(tmp_path)
    assert protoprop.load(tmp_path).card.recipe.seed == 0
    assert len(list(tmp_path.iterdir())) == 4


def test_a_full_disk_leaves_the_earlier_model(two_models, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    two_models[0].save(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        two_models[1].save(tmp_path)
    assert protoprop.load(tmp_path).card.recipe.seed == 0 and len(list(tmp_path.iterdir())) == 3


def test_a_loaded_model_keeps_its_list_of_images_when_it_is_saved_again(two_models, tmp_path):
    two_models[0].save(tmp_path / "first")
    protoprop.load(tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "second" / IMAGES_FILE).read_bytes() == two_models[0].images


def test_a_model_carries_the_modules_that_its_method_imports(shapes, tmp_path, monkeypatch):
    (library := tmp_path / "library" / "lab").mkdir(parents=True)
    (library / "__init__.py").touch()
    (library / "layers.py").write_text("from .parts import bend")
    (library / "parts.py").write_text("from torch import tanh as bend")
    (library.parent / "lab_gain.py").write_text("GAIN = 2")
    (tmp_path / "mine.py").write_text(METHOD)
    monkeypatch.syspath_prepend(library.parent)
    plugin = find_plugin("mine.py:Mine", [tmp_path])
    assert len(plugin.modules) == 4

    def answer(plugin):
        settings = protoprop.Settings.with_plugins((plugin,))(**TINY, model=plugin.name)
        weights = Trainer(settings, shapes, DATA).weights()
        single_model(Recipe(settings, DATA), shapes, weights, {}).save(tmp_path / "model")
        return protoprop.load(tmp_path / "model", trust_code=True).predict(shapes.val.path(0))

    before = answer(plugin)
    (library.parent / "lab_gain.py").write_text("GAIN = -30")
    (library / "parts.py").unlink()
    for name in [name for name in sys.modules if name.split(".")[0] in ("lab", "lab_gain")]:
        monkeypatch.delitem(sys.modules, name)
    # Another comment makes it another plug-in, so nothing that has run is reused.
    assert answer(replace(plugin, source=plugin.source + "# again")) == before


@pytest.mark.parametrize("held_out", [10, 30, 300])
def test_ordinary_images_are_seldom_taken_for_strangers_however_few_were_held_out(held_out):
    generator, rejected = torch.Generator().manual_seed(0), []
    for _ in range(40):
        basis = torch.randn(8, 64, generator=generator)
        mixtures = torch.randn(400 + held_out, 8, generator=generator)
        pooled = 3 + mixtures @ basis + 0.5 * torch.randn(len(mixtures), 64, generator=generator)
        detector = OodDetector.fit(pooled[:100], pooled[400:])
        rejected.append(1 - detector.in_distribution(pooled[100:400]).float().mean())
        assert not detector.in_distribution(5 * torch.randn(20, 64, generator=generator)).any()
    assert torch.stack(rejected).mean() < 0.015
