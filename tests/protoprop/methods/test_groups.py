"""What the methods make of several groups, blank cells and cells with several values."""

import pytest
import torch
from torch.testing import assert_close

from protoprop import InputError, Settings
from protoprop.data import open_dataset
from protoprop.evaluation.joint import JointDistribution
from protoprop.methods.protoprop.losses import column_label_kernel, hsic_with_labels, label_kernel
from protoprop.methods.registry import random_batch
from protoprop.methods.targets import ColumnTargets
from protoprop.settings import DataConfig
from protoprop.training.loop import Trainer
from tests.protoprop.conftest import TINY
from tests.protoprop.data import builders


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    root = str(builders.grouped_dataset(tmp_path_factory.mktemp("groups")))

    def make(columns=builders.GROUPS, **settings):
        data = DataConfig(root, 16, columns=columns, separator=";")
        return Trainer(
            Settings(**TINY | settings), open_dataset(data), data, device=torch.device("cpu")
        )

    return make


def test_several_values_take_their_summed_probability_and_a_blank_takes_none():
    logits, classes = torch.randn(3, 4), torch.tensor([[0, 2], [3, 9], [9, 9]])
    cell, p = ColumnTargets(classes, classes, classes < 9), logits.softmax(dim=1)
    assert_close(cell.loss(logits, classes, 0), -((p[0, 0] + p[0, 2]).log() + p[1, 3].log()) / 2)
    plain, labels = ColumnTargets(classes, classes), torch.tensor([[0], [3], [1]])
    assert_close(
        ColumnTargets(labels, labels, labels < 9).loss(logits, labels, 0.2),
        plain.loss(logits, labels, 0.2),
    )


def test_the_pair_loss_is_the_likelihood_of_the_whole_answer_if_groups_agree_on_the_object(make):
    trainer = make()
    labels = trainer.dataset.train.labels
    labels = torch.tensor(labels[(labels[..., 0] >= 0).all(1) & (labels[..., 1] < 0).all(1)])
    scores = torch.randn(len(labels), 12).repeat(1, 2)
    joint = JointDistribution(trainer.model.vocabulary)
    logits = joint.count_objects_once(scores)
    right = logits.gather(1, labels[..., 0]).sum(dim=1)
    assert_close(2 * trainer.model.pair_loss(scores, trainer.model.targets(labels)), -right.mean())


def test_hsic_with_blanks_is_that_of_the_other_images():
    pooled, labels, known = torch.randn(20, 6), torch.arange(20)[:, None] % 3, torch.arange(20) > 4
    others = column_label_kernel(ColumnTargets(labels, labels, known[:, None]), 3)
    expected = hsic_with_labels(pooled[known], label_kernel(labels[known, 0]), "linear", "median")
    assert_close(hsic_with_labels(pooled, others, "linear", "median", known), expected)


@pytest.mark.parametrize("softmax_pairs", ["all", "seen"])
def test_a_group_that_is_blank_in_a_batch_learns_nothing_from_it(make, softmax_pairs):
    model = make(softmax_pairs=softmax_pairs, lambda_composition=1e-30).model
    features, _ = random_batch(model, 16, 32)
    labels = torch.tensor(make().dataset.train.labels[:32])
    labels[:, 1] = ~model.targets(labels).objects[:, None]
    losses = model.objective(features, labels)
    losses["loss"].backward()
    colour, finish = model.attribute_layers[0].project[0].weight.grad.chunk(2)
    assert all(loss.isfinite() for loss in losses.values())
    assert colour.any() and not finish.any()


@pytest.mark.parametrize("model", ["protoprop", "independent"])
def test_every_group_is_learned(make, model):
    trainer = make(model=model, lambda_hsic=1, head_weight=0.3, batch_size=16, lr=5e-3)
    trainer.train_to(12)
    groups = trainer.validate().by_column
    assert list(groups) == ["colour", "finish"] and min(g.best_seen for g in groups.values()) > 0.7


def test_the_graph_has_a_node_for_each_value_with_each_object(make):
    assert make().model.graph.ends.shape == (2, (4 + 4) * 3)


def test_a_method_for_one_group_says_so_and_learns_one_with_several_values(make):
    with pytest.raises(InputError, match=r"attop learns one attribute per image.*colour, finish"):
        make(model="attop")
    trainer = make({"attribute": "colour"}, model="attop", baseline_dim=8)
    assert trainer.train_to(1)["loss"] > trainer.train_to(3)["loss"]
