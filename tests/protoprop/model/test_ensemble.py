from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

import protoprop
from protoprop.evaluation.ensemble_selection import mean_auc
from protoprop.model.assembly import Candidate, TrainedModel, assemble, single_model
from protoprop.model.card import Member, Recipe
from protoprop.model.stored import WEIGHTS_FILE
from protoprop.support.linear import Linear
from protoprop.training.loop import Trainer
from tests.protoprop.backbones.repositories import save_repository, save_timm
from tests.protoprop.conftest import DATA
from tests.protoprop.model.test_export import check_export


@pytest.fixture(scope="module")
def train(make_trainer):
    def trained(seed, epochs=3, **settings):
        trainer = make_trainer(seed, **settings)
        trainer.train_to(epochs)
        return TrainedModel(Member(Recipe(trainer.settings, DATA, seed), epochs), trainer.weights())

    return trained


@pytest.fixture(scope="module")
def frozen(train, tmp_path_factory):
    save_repository("dinov2", folder := tmp_path_factory.mktemp("repository") / "dinov2")
    shared = {"backbone": str(folder), "weights": "torchvision", "freeze": "all", "image_mlp": True}
    shared["pooled_blocks"] = 2
    return [
        train(0, **shared),
        train(1, pooling="token_mean_max", **shared),
        train(2, model="independent", **shared),
    ]


def test_a_frozen_backbone_is_stored_and_run_once(frozen, shapes, tmp_path):
    assemble([Candidate(frozen)], shapes, {}).save(tmp_path)
    names = safetensors.torch.load_file(tmp_path / WEIGHTS_FILE)
    assert {name.partition("backbone.")[0] for name in names if "backbone." in name} == {""}
    model, passes = protoprop.load(tmp_path), []
    model.model.backbone.network.register_forward_hook(lambda *_: passes.append(1))
    model.predict(shapes.val.path(0))
    assert len(passes) == 1 and len(model.card.members) == 3

    each = [
        single_model(one.member.recipe, shapes, one.weights, {}).scores(shapes.val)
        for one in frozen
    ]
    mean = sum(torch.cat(list(blocks)) for blocks in each) / 3
    torch.testing.assert_close(torch.cat(list(model.scores(shapes.val))), mean)


@pytest.mark.parametrize("network", ["resnet", "siglip", "timm"])
def test_members_share_each_kind_of_backbone_that_custom_searches(train, shapes, tmp_path, network):
    folder = tmp_path / "network"
    if network == "timm":
        save_timm("mobilenetv3_small_050", folder)
    else:
        save_repository(network, folder)
    shared = {"backbone": str(folder), "weights": "torchvision", "freeze": "all"}
    shared |= {"pooled_blocks": 2, "pooling": "token_mean_max"}
    members = [train(0, model="additive", **shared), train(1, model="crm", pooled_last=1, **shared)]
    assemble([Candidate(members)], shapes, {}).save(tmp_path / "best")
    model = protoprop.load(tmp_path / "best")
    assert model.ensemble.owners == [0, 0]
    answers = model.predict(map(shapes.val.path, range(len(shapes.val))))
    expected = [best.probability for (best,) in answers]
    assert model.top_answers(shapes.val).probability == pytest.approx(expected, abs=1e-3)


def test_members_on_two_frozen_backbones_score_a_split_from_both_caches(frozen, train, shapes):
    folder = Path(frozen[0].member.recipe.settings.backbone).with_name("vit")
    save_repository("vit", folder)
    other = train(3, backbone=str(folder), weights="torchvision", freeze="all")
    model, images = assemble([Candidate([frozen[0], other])], shapes, {}), []
    for member in model.ensemble.models:
        member.backbone.blocks[0].register_forward_hook(lambda _, x, __: images.append(len(x[0])))
    guessed = model.top_answers(replace(shapes.val)).probability
    assert not images
    answers = model.predict(map(shapes.val.path, range(len(shapes.val))))
    assert guessed == pytest.approx([best.probability for (best,) in answers], abs=1e-4)


@pytest.mark.slow
def test_an_ensembles_onnx_file_holds_its_backbone_once(frozen, shapes, tmp_path):
    for count in 1, 3:
        model = assemble([Candidate(frozen[:count])], shapes, {})
        check_export(model, shapes.val, tmp_path / f"{count}.onnx")
    kinds = ([n.op_type for n in onnx.load(tmp_path / f"{n}.onnx").graph.node] for n in (1, 3))
    assert [ops.count("Conv") for ops in kinds] == [1, 1]


def test_a_finalist_joins_only_where_held_out_pairs_gain(train, shapes):
    good, better, blind = train(0, 6, lr=1e-2), train(1, 12, lr=1e-2), train(2, 0.1, lr=1e-9)
    other_size = train(3, 0.1, image_size=16)
    candidates = [Candidate([model]) for model in (good, other_size, better)]

    def seeds(candidates, most=None):
        return [m.recipe.seed for m in assemble(candidates, shapes, {}, most).card.members]

    assert 1 in seeds(candidates) and 3 not in seeds(candidates) and seeds(candidates, 1) == [0]
    assert seeds([candidates[2], Candidate([replace(better)])]) == [1], "a copy adds nothing"
    assert 1 in seeds([Candidate([blind]), candidates[2]])


@pytest.fixture(scope="module")
def of_two_sizes(frozen, shapes):
    """One backbone at two sizes, and a tuned one, on the same decoded images."""
    data, base = replace(DATA, decode_size=32), frozen[0].member.recipe.settings
    base = replace(base, feasibility="none")
    each = (
        replace(base, model="additive", image_size=32),
        replace(base, model="crm", image_size=48, pooled_last=1),
        replace(base, model="crm", image_size=16, tuned_blocks=1, head_epochs=1),
    )
    models = []
    for settings in each:
        (trainer := Trainer(settings, shapes, data)).train_to(1)
        member = Member(Recipe(settings, data), 1)
        models.append(TrainedModel(member, trainer.weights(), trainer.validation_scores()))
    return models


def test_members_of_several_sizes_store_their_backbone_once(of_two_sizes, shapes, tmp_path):
    assemble([Candidate(of_two_sizes)], shapes, {}).save(tmp_path)
    names = safetensors.torch.load_file(tmp_path / WEIGHTS_FILE)
    holders = {name.partition("backbone.")[0] for name in names if "backbone." in name}
    assert holders == {"", "member2:"}
    model = protoprop.load(tmp_path)
    answers = model.predict(map(shapes.val.path, range(len(shapes.val))))
    expected = [best.probability for (best,) in answers]
    assert model.top_answers(shapes.val).probability == pytest.approx(expected, abs=1e-4)
    chosen_by = mean_auc(Candidate(of_two_sizes).validation("open"))
    assert model.evaluate(shapes.val, "open").auc_exact == pytest.approx(chosen_by, abs=1e-3)


@pytest.mark.slow
def test_the_onnx_file_of_several_sizes_gives_predicts_answers(of_two_sizes, shapes, tmp_path):
    check_export(assemble([Candidate(of_two_sizes)], shapes, {}), shapes.val, tmp_path / "m.onnx")


def test_the_pairs_that_the_test_lists_change_nothing_in_the_open_world(frozen, shapes):
    words, kept = shapes.vocabulary, shapes.val.candidate
    fewer = replace(words, pairs=words.pairs[kept], seen=words.seen[kept])
    train, val = (
        replace(split, labels=(kept.cumsum() - 1)[split.labels], candidate=split.candidate[kept])
        for split in (shapes.train, shapes.val)
    )
    first, second = (
        assemble([Candidate([model]) for model in frozen], data, {}).card
        for data in (shapes, replace(shapes, vocabulary=fewer, train=train, val=val))
    )
    assert not kept.all()
    assert (first.members, first.calibration["open"]) == (
        second.members,
        second.calibration["open"],
    )


def test_it_abstains_when_unsure_and_on_images_unlike_any_in_training(frozen, shapes):
    model = assemble([Candidate(frozen)], shapes, {})
    stripes = np.zeros((32, 32, 3), np.uint8)
    stripes[::2, :, 1] = stripes[:, ::3, 0] = 255
    images = [*map(shapes.val.path, range(0, len(shapes.val), 20)), stripes]
    plain = model.predict(images)
    answered = [bool(pairs) for pairs in model.predict(images, min_confidence=0)]
    assert all(plain) and sum(answered) >= len(images) - 3 and not answered[-1]
    least = np.median([pairs[0].probability for pairs in plain])
    for before, known, answer in zip(
        plain, answered, model.answers(images, min_confidence=least), strict=True
    ):
        assert answer.abstained == (before[0].probability < least or not known)


def test_our_linear_layer_gives_torchs_values_and_gradients():
    torch.manual_seed(0)
    layer, rows = Linear(300, 200), torch.randn(4, 30, 300, requires_grad=True)
    results = [
        (out, *torch.autograd.grad(out.square().mean(), [rows, *layer.parameters()]))
        for out in (layer(rows), torch.nn.Linear.forward(layer, rows))
    ]
    torch.testing.assert_close(*results)
