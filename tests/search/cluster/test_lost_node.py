"""A real search, submitted as a Ray job, on a head and workers that share no folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import protoprop
from search.state import journal
from tests.protoprop.backbones.repositories import save_repository
from tests.search.cluster.conftest import IN_A_LAB
from tests.search.cluster.lab import CHECKOUT, HOME, wait_for
from tests.search.cluster.searching import IMPATIENT, assert_no_credentials

pytestmark = IN_A_LAB

SPACE = f"""
name: lab
data: {{root: "builtin:shapes", image_size: 32, images_per_pair: 4}}
run_cap: 1
finalists: {{top: 0}}
checkpoints: {{every_seconds: 0}}
parameters:
  model: {{value: "mine.py:Mine"}}
  backbone: {{value: {HOME}/tower}}
  freeze: {{value: all}}
  epochs: {{value: 6}}
  eval_every: {{value: 1}}
  batch_size: {{value: 32}}
  lr: {{min: 1e-3, max: 4e-3}}
"""
# An epoch is one step. On the first worker, it waits for the power cut after three.
METHOD = """
import lab_layers

class Mine(MyMethod):
    def losses(self, features, targets):
        lab_layers.step()
        return super().losses(features, targets)
"""
LAYERS = """
import itertools, socket, time

def step(steps=itertools.count()):
    if next(steps) == 3 and socket.gethostname() == "one":
        time.sleep(3600)
"""
LOAD = """
import importlib.util, mlflow
assert not any(map(importlib.util.find_spec, ["protoprop", "lab_layers"]))
photo = open("photo.png", "rb").read()
print(mlflow.pyfunc.load_model("model").predict([photo]).to_json(orient="records"))
"""
GPU_WORKER = "--num-cpus 1 --num-gpus 1"


def write_project(home):
    for package in "protoprop", "search", "spaces":
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / package, home / "project" / package, ignore=ignored)
    example = (CHECKOUT / "examples" / "own_method.py").read_text()
    (home / "project" / "mine.py").write_text(example + METHOD)
    (home / "project" / "lab.yaml").write_text(SPACE)
    (home / "library").mkdir()
    (home / "library" / "lab_layers.py").write_text(LAYERS)
    save_repository("dinov2", home / "tower")


def test_a_job_outlives_its_only_worker_and_its_model_loads_without_us(lab, monkeypatch):
    head = lab.machine("head", **IMPATIENT)
    one, two, laptop = map(lab.machine, ("one", "two", "laptop"))
    head.start_ray("--num-cpus 0")
    one.start_ray(GPU_WORKER)
    write_project(head.home)
    job, log = head.start(
        "PYTHONUNBUFFERED=1 ray job submit --address http://127.0.0.1:8265 --working-dir project "
        f"-- env PYTHONPATH={HOME}/library python search/run.py --space lab.yaml"
    )
    folder = head.home / "protoprop-search" / "runs" / "lab"

    def held():
        assert job.poll() is None, log.read_text()
        trials = journal.read_run(folder).trials if journal.exists(folder) else []
        return next((t for t in trials if t.checkpoint and len(t.evaluations) == 3), None)

    before = wait_for(held, "the third epoch's checkpoint")
    one.power_off()
    wait_for(lambda: held() and "No node is left" in log.read_text(), "the notice")
    two.start_ray(GPU_WORKER)
    assert job.wait() == 0, log.read_text()

    run, output = journal.read_run(folder), log.read_text()
    (after,) = run.trials
    assert (after.state, after.workers_lost) == ("complete", 1)
    assert two.name in after.node or two.address in after.node
    assert after.evaluations[:3] == before.evaluations
    assert [evaluation.epoch for evaluation in after.evaluations] == list(range(1, 7))
    assert f"{one.address}) declares 1 GPU, but torch finds no CUDA" in output
    (copy,) = two.home.glob(f".cache/protoprop/staged-v1/{run.fingerprint}")
    assert sorted(path.name for path in copy.iterdir()) == ["train", "val"]
    assert_no_credentials(folder, output)

    shutil.copytree(next(folder.parents[1].rglob("MLmodel")).parent, laptop.home / "model")
    photo = shutil.copy(copy / "val" / "0" / "0", laptop.home / "photo.png")
    # The libraries alone: a path in a .pth file brings none of that folder's own .pth files.
    (laptop.make_venv("fresh") / "libraries.pth").write_text(str(Path(torch.__file__).parents[1]))
    (laptop.home / "load.py").write_text(LOAD)
    (theirs,) = json.loads(laptop.run("fresh/bin/python load.py").splitlines()[-1])
    monkeypatch.syspath_prepend(head.home / "library")
    ((ours,),) = protoprop.load(folder, trust_code=True).predict(photo)
    assert {key: theirs[key] for key in ours._asdict()} == pytest.approx(ours._asdict(), abs=1e-5)
