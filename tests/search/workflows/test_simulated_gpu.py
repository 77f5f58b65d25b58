"""Every command that computes, on a simulated GPU: CUDA's rules are enforced, by a CPU."""

import json
import os

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

import protoprop
from protoprop.data import load_image, open_dataset
from tests.protoprop.backbones.repositories import save_small_backbone
from tests.search.commands import ROOT, sets

pytestmark = pytest.mark.slow


def test_search_test_predict_refit_and_export_agree_with_a_cpu(on_ray):
    log = on_ray.folder / "devices"
    del on_ray.env["CUDA_VISIBLE_DEVICES"]
    on_ray.env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests' / 'simulated_gpu'}"
    on_ray.env |= {"SIMGPU_LOG": str(log), "RAY_OVERRIDE_RESOURCES": '{"GPU": 1, "CPU": 2}'}
    save_small_backbone(on_ray.folder / "small.pt")
    recipe = sets(
        *("weights=small.pt", "freeze=all", "augmentation=[none, flip]"),
        *("epochs=2", "finalists.top=1", "finalists.seeds=1", "validation.folds=1"),
        *("resources.gpus_per_trial=0.5", "resources.concurrency=2"),
    )
    assert "2 at a time" in on_ray.search("--trials", 3, "--test", *recipe)
    run = on_ray.read()
    assert {trial.device for trial in run.trials} == {"Simulated GPU"}

    test = open_dataset(run.space.data).test
    images = [test.path(row) for row in range(8)]
    on_cpu = [first for (first,) in protoprop.load(on_ray.run, "cpu").predict(images)]
    expected = pytest.approx([first.probability for first in on_cpu], abs=1e-3)
    tested = pq.read_table(on_ray.run / "test" / "predictions.parquet")
    assert tested["probability"].to_pylist()[:8] == expected
    answers = json.loads(on_ray.command("predict", on_ray.run, *images, "--json"))
    assert [answer["predictions"][0]["probability"] for answer in answers] == expected

    on_ray.command("refit", on_ray.run)
    assert protoprop.load(on_ray.run / "refit").card.result["refit"]
    assert set(log.read_text().split()) == {"cuda"}

    del on_ray.env["SIMGPU_LOG"]  # the export traces on a CPU, and the log would fix its batch size
    on_ray.command("export", on_ray.run, "--onnx", "model.onnx")
    session = onnxruntime.InferenceSession(on_ray.folder / "model.onnx")
    view = protoprop.load(on_ray.run).view
    pixels = np.stack([load_image(image, view) for image in images]).transpose(0, 3, 1, 2)
    (scores,) = session.run(None, {"images": pixels.astype(np.float32) / 255})
    assert softmax(scores, axis=1).max(axis=1).tolist() == expected
