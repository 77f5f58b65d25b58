"""The tests that every method must pass. With pytest, in a file beside the method:


class TestMine(MethodSuite):
    model = "own_method.py:MyMethod"
"""

import inspect
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch

from protoprop.data import open_dataset
from protoprop.methods.plugins.check import check_method
from protoprop.methods.plugins.loading import find_plugin
from protoprop.model.assembly import single_model
from protoprop.model.card import Recipe
from protoprop.model.predictor import load
from protoprop.settings import METHODS, DataConfig, Settings
from protoprop.training.loop import Trainer

_DATA = DataConfig(image_size=32, images_per_pair=12)
_TINY = {"backbone": "small", "weights": "none", "backbone_dim": 32, "batch_size": 32, "lr": 2e-3}


class MethodSuite:
    """model: as in a space file. settings: any that it needs, over a tiny network's."""

    model: ClassVar[str]
    settings: ClassVar[dict[str, Any]] = {}

    @pytest.fixture
    def chosen(self, tmp_path: Path) -> Settings:
        folders = Path(inspect.getfile(type(self))).parent, Path()
        plugins = () if self.model in METHODS else (find_plugin(self.model, folders),)
        vocabulary, words = open_dataset(_DATA).vocabulary, tmp_path / "words.txt"
        names = vocabulary.attributes + vocabulary.objects
        rows = zip(names, torch.eye(len(names)).tolist(), strict=True)
        words.write_text("".join(f"{name} {' '.join(map(str, row))}\n" for name, row in rows))
        values = _TINY | {"model": self.model, "word_vectors": str(words)} | self.settings
        return Settings.extended(plugins).from_dict(values)

    def trainer(self, settings: Settings, seed: int = 0) -> Trainer:
        return Trainer(settings, open_dataset(_DATA), _DATA, seed, device=torch.device("cpu"))

    def test_its_shapes_losses_and_declared_settings_are_right(self, chosen: Settings) -> None:
        check_method(chosen, _DATA.image_size, open_dataset(_DATA).vocabulary)

    def test_training_lowers_its_loss(self, chosen: Settings) -> None:
        trainer = self.trainer(chosen)
        first, *_, last = (trainer.train_to(epoch)["loss"] for epoch in (1, 2, 3))
        assert last < first

    def test_a_resumed_training_equals_an_uninterrupted_one(self, chosen: Settings) -> None:
        whole = self.trainer(chosen)
        whole.train_to(0.6)
        checkpoint, expected = whole.checkpoint(), whole.train_to(1.4)
        resumed = self.trainer(chosen)
        resumed.restore(checkpoint)
        assert resumed.train_to(1.4) == expected, "keep all state in parameters and buffers"
        assert resumed.weights() == whole.weights()

    def test_it_trains_on_cached_frozen_features(self, chosen: Settings) -> None:
        trainer = self.trainer(replace(chosen, freeze="all"))
        assert trainer.train_inputs.precomputed
        assert 0 <= trainer.advance().metrics.hm <= 1

    def test_its_stored_model_scores_as_it_did(self, chosen: Settings, tmp_path: Path) -> None:
        trainer = self.trainer(chosen)
        metrics, dataset = trainer.advance().metrics, trainer.dataset
        single_model(Recipe(chosen, _DATA), dataset, trainer.weights(), {}).save(tmp_path)
        stored = load(tmp_path, "cpu", trust_code=True)
        assert stored.evaluate(dataset.val).as_dict() == pytest.approx(metrics.as_dict(), abs=1e-4)
        (ranked,) = stored.predict(dataset.val.path(0), top=1000, world="open")
        assert sum(pair.probability for pair in ranked) == pytest.approx(1, abs=1e-4)
