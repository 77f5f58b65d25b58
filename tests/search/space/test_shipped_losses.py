"""No configuration of a shipped space can lower its loss for ever."""

import itertools
import math
from dataclasses import replace

import pytest

from protoprop.data import open_dataset
from protoprop.settings import DataConfig
from protoprop.training.loop import Trainer
from search.space import load_space
from search.space.loading import SHIPPED
from tests.protoprop.data.builders import table_dataset

WEIGHTS = "lambda_clst", "lambda_sep"


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
@pytest.mark.parametrize("on_cluster", [False, True], ids=["laptop", "cluster"])
def test_sep_outweighs_clst_only_where_both_have_a_floor(name, on_cluster, tmp_path):
    data = str(table_dataset(tmp_path / "data", per_pair=1))
    space = load_space(name, ["word_vectors=words.vec"], data=data, on_cluster=on_cluster)
    for settings in space.variants(WEIGHTS):
        assert settings.cluster_metric == "score" or settings.lambda_sep <= settings.lambda_clst


@pytest.mark.parametrize(("clst", "sep"), list(itertools.product([0, 0.1], repeat=2))[1:])
def test_the_demos_corners_keep_a_positive_loss_and_an_object_head(
    clst, sep, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    space, data = load_space("aoclevr"), DataConfig(image_size=16, images_per_pair=20)
    corner = {"lambda_clst": clst, "lambda_sep": sep, "lr": 5e-3, "weight_decay": 0}
    settings = replace(
        space.settings(space.default_params() | corner), epochs=20, augmentation="none"
    )
    trainer = Trainer(settings, open_dataset(data), data)
    trainer.train_to(19)
    losses = trainer.train_to(20)
    assert min(losses.values()) >= 0
    assert losses["loss_object"] < 0.7 * math.log(3)  # chance among three shapes
