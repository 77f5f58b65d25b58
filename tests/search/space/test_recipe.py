"""What a space leaves to the machine and to the images."""

import pytest

from search.space import Space, load_space
from search.state.compat import stored_space
from tests.protoprop.data import builders

NO_GPU = "resources.gpus_per_trial=0"
TWO_RECIPES = {
    "parameters": {"backbone": {"value": "resnet18"}},
    "without_gpu": {
        "data": {"image_size": "auto"},
        "parameters": {"backbone": {"value": "facebook/dinov2-small"}, "freeze": {"value": "all"}},
    },
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(builders.table_dataset(tmp_path_factory.mktemp("data"), per_pair=2, size=100))


def priors(space):
    return space.settings(space.default_params())


def test_custom_is_one_space_on_every_machine(data):
    laptop, cluster = (load_space("custom", data=data, on_cluster=on) for on in (False, True))
    assert (laptop.parameters, laptop.portfolio) == (cluster.parameters, cluster.portfolio)
    assert priors(cluster).frozen_backbone and priors(cluster).precision == "auto"
    assert (laptop.data.decode_size, priors(laptop).batch_size) == (112, 16)
    assert Space.model_validate(laptop.to_dict()).to_dict() == laptop.to_dict()
    again = load_space("custom", data=data, on_cluster=True, defaults=laptop.defaults)
    assert again.to_dict() == laptop.to_dict()


def test_naming_a_setting_of_custom_changes_that_setting(data):
    notes = []
    flags = ["data.image_size=56", "batch_size=8", "tuned_blocks=2"]
    space = load_space("custom", flags, data=data, notify=notes.append)
    own = priors(space)
    assert (space.data.with_image_size_of(own).image_size, own.batch_size, own.tuned_blocks) == (
        56,
        8,
        2,
    )
    assert (own.backbone, own.backbone_lr) == ("facebook/dinov2-small", 1e-4)
    assert "image_size is not searched" in notes[0]


def test_a_run_keeps_its_recipe_on_another_machine(data):
    laptop, cluster = (load_space(TWO_RECIPES, [NO_GPU], data=data, on_cluster=on) for on in (0, 1))
    assert priors(cluster).backbone == "resnet18" and cluster.recipe is None
    assert priors(laptop).frozen_backbone and laptop.data.image_size == 112
    for began, on_cluster in (laptop, True), (cluster, False):
        again = load_space(
            TWO_RECIPES, [NO_GPU], data=data, on_cluster=on_cluster, defaults=began.defaults
        )
        assert again.to_dict() == began.to_dict()


def test_a_run_from_before_recipes_goes_on_with_the_fine_tuned_network(data):
    record = load_space(TWO_RECIPES, data=data, on_cluster=True).to_dict()
    del record["recipe"], record["defaults"]["recipe"]
    again = load_space(TWO_RECIPES, [NO_GPU], data=data, defaults=stored_space(record).defaults)
    assert priors(again).backbone == "resnet18"


def test_a_network_of_ones_own_choice_is_trained_as_the_file_says_and_with_a_note(data):
    notes, flags = [], [NO_GPU, "backbone=small", "weights=none"]
    space = load_space(TWO_RECIPES, flags, data=data, notify=notes.append)
    assert space.recipe is None and not priors(space).frozen_backbone
    assert "without_gpu is not used" in notes[0]
