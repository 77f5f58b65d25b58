"""A search over several backbones: what `best/` costs to use, its limits, and a budget in time."""

import json
import re
import time
from contextlib import closing

import pytest

import protoprop
from tests.protoprop.backbones.repositories import save_repository
from tests.search.commands import Workspace, results, sets

SPACE = """\
name: tiny
data: {{root: "builtin:shapes", decode_size: 32, images_per_pair: 16}}
run_cap: 5
finalists: {{top: 0}}
resources: {{gpus_per_trial: 0, cpus_per_trial: 1}}
parameters:
  model: {{values: [additive, crm], prior: additive}}
  backbone: {{values: [{dinov2}, {resnet}, nobody/nothing], prior: {dinov2}}}
  image_size: {{values: [32, 48], prior: 32}}
  freeze: {{value: all}}
  pooled_blocks: {{value: 2}}
  patch_features: {{value: true}}
  patch_grid: {{value: 2}}
  batch_size: {{value: 32}}
  lr: {{value: 0.02}}
portfolio:
  - {{backbone: {resnet}}}
  - {{backbone: nobody/nothing}}
  - {{backbone: {resnet}, image_size: 48}}
  - {{model: crm, base: best}}
"""


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) / family for family in ("dinov2", "resnet")}
    for family, folder in folders.items():
        save_repository(family, folder)
    return SPACE.format(**folders)


def prepared(workspace, space):
    (workspace.folder / "space.yaml").write_text(space)
    workspace.env["HF_HUB_OFFLINE"] = "1"
    return workspace


@pytest.fixture(scope="module")
def shop(tmp_path_factory, space):
    with closing(Workspace(tmp_path_factory.mktemp("shop"))) as workspace:
        workspace.output = prepared(workspace, space).search()
        yield workspace


def model_of(workspace):
    return json.loads((workspace.run / "summary.json").read_text())["model"]


def test_the_terminal_the_summary_and_the_report_say_what_the_model_costs(shop):
    model, card = model_of(shop), protoprop.load(shop.run).card
    assert model["size_mb"] == (shop.run / "best" / "model.safetensors").stat().st_size / 1e6
    assert [(m["backbone"], m["image_size"], m["method"]) for m in model["members"]] == [
        (m.recipe.settings.backbone, m.recipe.image_size, m.recipe.settings.model)
        for m in card.members
    ]
    assert len(card.members) > 1 and model["latency_ms"] > 0
    assert sum(member["weight"] for member in model["members"]) == pytest.approx(1)
    (said,) = re.findall(r"\d+ members, .* MB, .* ms an image", shop.output)
    page = (shop.run / "report.html").read_text()
    assert said in page and "Accuracy against latency" in page


def test_a_backbone_that_cannot_be_downloaded_is_left_out_with_a_notice(shop):
    assert "nobody/nothing is left out" in shop.output
    run = shop.read()
    assert [trial.role for trial in run.trials[:4]] == ["search", *["portfolio"] * 3]
    assert all(trial.state == "complete" for trial in run.trials)


def test_a_limit_assembles_the_model_again_and_trains_nothing(shop, copy, space):
    before, workspace = model_of(shop), prepared(copy, space)
    workspace.search("--max-size-mb", 5000)
    assert workspace.read().final_model.made_from == shop.read().final_model.made_from
    workspace.search("--max-size-mb", limit := 0.95 * before["size_mb"])
    smaller = model_of(workspace)
    assert smaller["size_mb"] <= limit and results(workspace.read()) == results(shop.read())
    weights = (workspace.run / "best" / "model.safetensors").read_bytes()
    assert "higher --max-size-mb" in workspace.search("--max-latency-ms", 1e-3, status=2)
    assert (workspace.run / "best" / "model.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_at_the_deadline_a_trial_on_ray_is_stopped_and_its_best_is_delivered(on_ray):
    endless = sets("epochs=100000", "eval_every=5", "early_terminate.type=none")
    started = time.time()
    output = on_ray.search("--budget", "40s", *endless)
    run = on_ray.read()
    assert "The budget was too short" in output and protoprop.load(on_ray.run).card.members
    assert run.launches[0].started > started - 1 and run.trials[0].state == "pruned"
    assert run.trials[0].checkpoint and not on_ray.leftovers()
