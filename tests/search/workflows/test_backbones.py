"""Whole searches on a backbone from the hub."""

import json

import pytest

from protoprop import load
from protoprop.data import open_dataset
from search.state.ranking import winner
from tests.protoprop.backbones.repositories import published
from tests.search.commands import finish, mlflow_runs, sets

ELSEWHERE = """
import sys, mlflow
model = mlflow.pyfunc.load_model(sys.argv[1], model_config={"open_paths": True})
print(model.predict(sys.argv[2:]).to_json(orient="records"))
"""


@pytest.mark.slow
def test_a_search_on_dinov2_ends_in_a_model_that_needs_no_hub(workspace):
    chosen = f"backbone={published('facebook/dinov2-small')}", "weights=torchvision", "epochs=1"
    chosen += "freeze=all", "image_size=[28, 42]", "lr=1e-3", "lambda_hsic=10"
    chosen += "data.image_size=28", "data.images_per_pair=4", "augmentation=flip"
    assert "not cached" not in workspace.search("--trials", 2, *sets(*chosen))
    run = workspace.read()
    assert [trial.params["image_size"] for trial in run.trials] == [28, 42]
    assert load(run.folder).card.recipe.image_size == winner(run).params["image_size"]

    workspace.env |= {"HF_HOME": str(workspace.folder / "empty"), "HF_HUB_OFFLINE": "1"}
    workspace.env.pop("HF_HUB_CACHE", None)
    photo = open_dataset(run.space.data).val.path(0)
    ((ours,),) = load(run.folder).predict([photo], top=1)
    (parent,), _ = mlflow_runs(workspace.folder)
    loader = workspace.start(parent.data.tags["model_uri"], photo, entry=["-c", ELSEWHERE])
    (theirs,) = json.loads(finish(loader).splitlines()[-1])
    first = ours._asdict()
    assert {key: theirs[key] for key in first} == pytest.approx(first, abs=1e-5)
