"""A pytest suite that every method must pass, whether it is built in or a user's own."""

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
_TINY_NETWORK = {
    "backbone": "small",
    "weights": "none",
    "backbone_dim": 32,
    "batch_size": 32,
    "lr": 2e-3,
}


class MethodSuite:
    """The tests of one method, which a subclass names.

    They train a tiny network on the built-in shapes, on the CPU, and download nothing.

    Attributes:
        model: The method, as a space file names it. A user's file is looked for beside the test's
            file, and then in the working directory.
        settings: Any settings that the method needs. They override those of the tiny network.

    Example:
        Put this in a file beside the method, and run pytest::

            from protoprop.testing import MethodSuite


            class TestMine(MethodSuite):
                model = "own_method.py:MyMethod"
                settings = {"compose": "product"}
    """

    model: ClassVar[str]
    settings: ClassVar[dict[str, Any]] = {}

    @pytest.fixture
    def method_settings(self, tmp_path: Path) -> Settings:
        """Return the complete settings under which the method is tested.

        Args:
            tmp_path: A folder, to which a file of one-hot word vectors is written.

        Returns:
            The tiny network's settings, with the subclass's `model` and `settings`.
        """
        folders = Path(inspect.getfile(type(self))).parent, Path()
        plugins = () if self.model in METHODS else (find_plugin(self.model, folders),)

        vocabulary = open_dataset(_DATA).vocabulary
        names = vocabulary.attributes + vocabulary.objects
        vectors = torch.eye(len(names)).tolist()
        lines = [
            f"{name} {' '.join(map(str, vector))}\n"
            for name, vector in zip(names, vectors, strict=True)
        ]
        vectors_file = tmp_path / "words.txt"
        vectors_file.write_text("".join(lines))

        values = _TINY_NETWORK | {"model": self.model, "word_vectors": str(vectors_file)}
        return Settings.with_plugins(plugins).from_dict(values | self.settings)

    def trainer(self, settings: Settings, seed: int = 0) -> Trainer:
        """Make a trainer for the suite's data, on the CPU.

        Args:
            settings: What to train.
            seed: The training's random seed.

        Returns:
            A trainer that has taken no step yet.
        """
        return Trainer(settings, open_dataset(_DATA), _DATA, seed, device=torch.device("cpu"))

    def test_its_shapes_losses_and_declared_settings_are_right(
        self, method_settings: Settings
    ) -> None:
        """Run the checks on random images that a search runs before its first trial.

        Args:
            method_settings: The settings under test.
        """
        check_method(method_settings, _DATA.image_size, open_dataset(_DATA).vocabulary)

    def test_training_lowers_its_loss(self, method_settings: Settings) -> None:
        """Check that the loss is lower after three epochs than after one.

        Args:
            method_settings: The settings under test.
        """
        if not method_settings.takes_steps:
            pytest.skip("the method takes no steps, so it has no loss")
        trainer = self.trainer(method_settings)
        losses = [trainer.train_to(epoch)["loss"] for epoch in (1, 2, 3)]
        assert losses[-1] < losses[0]

    def test_a_resumed_training_equals_an_uninterrupted_one(
        self, method_settings: Settings
    ) -> None:
        """Check that resuming in the middle of an epoch gives the same losses and weights.

        Args:
            method_settings: The settings under test.
        """
        uninterrupted = self.trainer(method_settings)
        uninterrupted.train_to(0.6)
        checkpoint = uninterrupted.checkpoint()
        expected = uninterrupted.train_to(1.4)

        resumed = self.trainer(method_settings)
        resumed.restore(checkpoint)
        assert resumed.train_to(1.4) == expected, "keep all state in parameters and buffers"
        assert resumed.weights() == uninterrupted.weights()

    def test_it_trains_on_cached_frozen_features(self, method_settings: Settings) -> None:
        """Check that the method trains and validates on a frozen backbone's cached features.

        Args:
            method_settings: The settings under test.
        """
        trainer = self.trainer(replace(method_settings, freeze="all"))
        assert trainer.train_inputs.precomputed
        assert 0 <= trainer.advance().metrics.hm <= 1

    def test_its_stored_model_scores_as_it_did(
        self, method_settings: Settings, tmp_path: Path
    ) -> None:
        """Check that a saved and loaded model has the same metrics, and valid probabilities.

        Args:
            method_settings: The settings under test.
            tmp_path: The folder in which the model is saved.
        """
        trainer = self.trainer(method_settings)
        metrics = trainer.advance().metrics
        dataset = trainer.dataset
        single_model(Recipe(method_settings, _DATA), dataset, trainer.weights(), {}).save(tmp_path)

        stored = load(tmp_path, "cpu", trust_code=True)
        assert stored.evaluate(dataset.val).as_dict() == pytest.approx(metrics.as_dict(), abs=1e-4)
        (ranked,) = stored.predict(dataset.val.path(0), top=1000, world="open")
        assert sum(pair.probability for pair in ranked) == pytest.approx(1, abs=1e-4)
