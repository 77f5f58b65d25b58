import pytest

from search.space import Space, load_space
from search.state.migration import stored_space
from tests.protoprop.data import builders

NO_GPU = "resources.gpus_per_trial=0"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(builders.table_dataset(tmp_path_factory.mktemp("data"), per_pair=2, size=100))


def priors(space):
    return space.settings(space.priors())


def test_with_no_gpu_custom_freezes_a_backbone_near_the_images_size(data):
    space = load_space("custom", [NO_GPU], data=data)
    assert priors(space).frozen_backbone and priors(space).from_repository
    assert (space.data.image_size, priors(space).batch_size) == (112, 16)
    assert Space.model_validate(space.to_dict()).to_dict() == space.to_dict()
    given = load_space("custom", [NO_GPU, "data.image_size=56", "batch_size=8"], data=data)
    assert (given.data.image_size, priors(given).batch_size) == (56, 8)


def test_a_run_keeps_its_recipe_on_another_machine(data):
    laptop, cluster = (load_space("custom", [NO_GPU], data=data, on_cluster=on) for on in (0, 1))
    assert priors(cluster).backbone == "resnet18" and cluster.recipe is None
    for began, on_cluster in (laptop, True), (cluster, False):
        again = load_space(
            "custom", [NO_GPU], data=data, on_cluster=on_cluster, defaults=began.defaults
        )
        assert again.to_dict() == began.to_dict()


def test_a_run_from_before_recipes_goes_on_with_the_fine_tuned_network(data):
    record = load_space("custom", data=data, on_cluster=True).to_dict()
    del record["recipe"], record["defaults"]["recipe"]
    again = load_space("custom", [NO_GPU], data=data, defaults=stored_space(record).defaults)
    assert priors(again).backbone == "resnet18"


def test_a_network_of_ones_own_choice_is_trained_as_the_file_says(data):
    space = load_space("custom", [NO_GPU, "backbone=small", "weights=none"], data=data)
    assert space.recipe is None and not priors(space).frozen_backbone
