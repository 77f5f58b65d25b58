"""A trained model outside its run: scored by name on labelled images, and run by onnxruntime."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from protoprop import InputError, Predictor, Settings
from protoprop.data import View, load_image
from protoprop.data.readers.layouts import read_labels
from protoprop.methods.baselines.independent import Independent
from protoprop.model.assembly import single_model
from protoprop.model.assessment import assess
from protoprop.model.card import Recipe
from protoprop.model.onnx_export import export_onnx
from protoprop.settings import METHODS
from protoprop.training.loop import Trainer
from tests.protoprop.backbones.repositories import save_repository
from tests.protoprop.conftest import DATA, TINY

slow = pytest.mark.slow


def trained(dataset, data=DATA, **settings):
    trainer = Trainer(Settings(**TINY | settings), dataset, data, device=torch.device("cpu"))
    trainer.train_to(2)
    result = {"val": trainer.validate().as_dict()}
    return single_model(Recipe(trainer.settings, data), dataset, trainer.weights(), result)


def validation_labels():
    labels = read_labels(DATA)
    return replace(labels, rows=[row for row in labels.rows if row.split == "val"], listed={})


def check_export(model, split, path, world="closed"):
    export_onnx(model, path, world)
    session = onnxruntime.InferenceSession(path)
    about = session.get_modelmeta().custom_metadata_map
    view, pairs = View(int(about["image_size"]), about["fit"]), json.loads(about["pairs"])
    files = [split.path(index) for index in range(len(split))]
    images = np.stack([load_image(file, view) for file in files]).transpose(0, 3, 1, 2) / 255
    parts = np.split(images.astype(np.float32), [1])
    scores = np.concatenate([session.run(None, {"images": part})[0] for part in parts])
    probabilities = torch.tensor(scores).softmax(dim=1).amax(dim=1).tolist()
    expected = [first for (first,) in model.predict(files, world=world)]
    assert probabilities == pytest.approx([first.probability for first in expected], abs=1e-3)
    for row, first in zip(scores, expected, strict=True):
        # The bias is 1e-4 short of a validation image's margin, which rounding can cross.
        assert row[pairs.index(list(first[:2]))] >= row.max() - 2e-4
    return [tuple(pairs[best]) for best in scores.argmax(axis=1)], [e[:2] for e in expected]


@pytest.mark.parametrize(
    "backbone",
    [
        "small",
        pytest.param("resnet", marks=slow),
        pytest.param("dinov2", marks=slow),
    ],
)
def test_evaluate_and_onnx_agree_with_the_trained_model(backbone, shapes, tmp_path):
    settings = {"backbone": backbone}
    if backbone != "small":
        save_repository(backbone, folder := tmp_path / backbone)
        settings = {"backbone": str(folder), "weights": "torchvision", "tuned_blocks": 1}
    pooling = {"patch_grid": 3, "pooling": "token_mean_max", "pooled_blocks": 2}
    model = trained(shapes, head_weight=0.3, **pooling, **settings)
    stored, found = model.card.result["val"], assess(model, validation_labels()).as_dict()
    assert {name: found[name] for name in stored} == pytest.approx(stored, abs=1e-4)
    exported, predicted = check_export(model, shapes.val, path := tmp_path / "model.onnx")
    # So short a training leaves ties, which check_export has shown to be all that differs.
    assert np.mean([a == b for a, b in zip(exported, predicted, strict=True)]) > 0.99
    assert b"protoprop/" not in path.read_bytes()


@slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_exports_its_open_world(name, shapes, tmp_path, word_file, siglip):
    narrow = {"baseline_dim": 16, "baseline_hidden_dim": 32, "tmn_modules": 4, "tmn_layers": 3}
    towers = siglip if name in ("zero_shot", "csp") else {}
    model = trained(shapes, model=name, word_vectors=word_file, **narrow, **towers)
    check_export(model, shapes.val, tmp_path / "model.onnx", "open")


@slow
def test_images_smaller_than_the_network_takes_are_enlarged_inside_the_file(shapes, tmp_path):
    model = trained(replace(shapes, native_size=32), replace(DATA, image_size=48))
    assert model.view.size == 32
    check_export(model, shapes.val, tmp_path / "model.onnx")


def test_a_method_that_fixes_the_batch_size_is_refused(shapes, tmp_path, monkeypatch):
    model = trained(shapes, model="independent")
    monkeypatch.setattr(Independent, "embed", lambda _, x: x.pooled.view(len(x.pooled), -1)[:, :32])
    with pytest.raises(InputError, match=r"independent cannot be exported.*shape\[0\]"):
        export_onnx(model, tmp_path / "model.onnx")
    assert not list(tmp_path.glob("*onnx*"))


def test_a_pair_missing_from_the_list_is_a_wrong_answer_and_a_candidate_of_the_curve(shapes):
    model, labels = trained(shapes, model="independent"), validation_labels()
    whole = model.vocabulary
    gone = int(np.flatnonzero(~whole.seen & shapes.val.candidate)[0])
    kept = np.arange(len(whole.seen)) != gone
    fewer = replace(whole, pairs=whole.pairs[kept], seen=whole.seen[kept])
    other = Predictor(replace(model.card, vocabulary=fewer), model._weights)
    found, expected = assess(other, labels).as_dict(), assess(model, labels).as_dict()
    assert found["new_pairs"] == [whole.pair_name(gone)]
    metrics = {name: expected[name] for name in ("hm", "auc", "hm_at_val_bias")}
    labels.rows = [row for row in labels.rows if row.pair == whole.pair_name(gone)]
    assert assess(other, labels).as_dict()["accuracy"] == 0
    assert {name: found[name] for name in metrics} == pytest.approx(metrics)

    settings = replace(model.card.recipe.settings, known_pairs="listed")
    member = replace(model.card.members[0], recipe=replace(model.card.recipe, settings=settings))
    card = replace(model.card, members=(member,))
    assert assess(Predictor(card, model._weights), labels, "open").as_dict()["world"] == "open"
    with pytest.raises(InputError, match="would depend on the pairs that its test lists"):
        assess(Predictor(replace(card, vocabulary=fewer), model._weights), labels, "open").as_dict()
