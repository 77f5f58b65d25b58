"""`additive` and `crm` against their formulas, written out plainly."""

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from protoprop.evaluation import loop as scoring

FROZEN = {"freeze": "all", "pooled_blocks": 2}


def standardised(trainer, inputs):
    model = trainer.model.eval()
    return torch.cat(
        [model.standardised(model.backbone(own)) for own in inputs.ordered_features()]
    ).double()


def open_scores(trainer):
    trainer.validate()
    embeddings = scoring.embed_batches(trainer.model, trainer.val_inputs.ordered_features())
    return torch.cat(list(scoring.model_score_blocks(trainer.model, embeddings, "open"))).double()


def marks(vocabulary, pairs):
    attributes, objects = torch.tensor(pairs).T
    counts = len(vocabulary.attributes), len(vocabulary.objects)
    return torch.cat([one_hot(attributes, counts[0]), one_hot(objects, counts[1])], 1).double()


@pytest.mark.parametrize("patch_features", [False, True], ids=["few features", "few images"])
def test_additive_is_a_discriminant_whose_means_add_up(make_trainer, shapes, patch_features):
    wide = {"patch_features": patch_features, "scales": 3}
    trainer = make_trainer(model="additive", ridge=2.0, prior_weight=0.0, **FROZEN, **wide)
    scores, vocabulary = open_scores(trainer), shapes.vocabulary
    x, new = (standardised(trainer, own) for own in (trainer.train_inputs, trainer.val_inputs))
    assert (len(x) < x.shape[1]) == patch_features
    design = marks(vocabulary, vocabulary.pairs[shapes.train.labels[:, 0, 0]])
    vectors = torch.linalg.pinv(design) @ x
    residuals = x - design @ vectors
    covariance = residuals.T @ residuals / len(x)
    covariance += 2.0 * covariance.trace() / len(x) * torch.eye(x.shape[1])
    means = marks(vocabulary, vocabulary.open_world().pairs) @ vectors
    weights = torch.linalg.solve(covariance, means.T)
    expected = new @ weights - (means.T * weights).sum(dim=0) / 2
    torch.testing.assert_close(4 * scores, expected, atol=0.02, rtol=1e-3)


def test_crm_gives_every_pair_the_constant_of_its_second_step(make_trainer, shapes):
    trainer = make_trainer(model="crm", lr=0.03, prior_weight=0.0, **FROZEN)
    trainer.train_to(2)
    scores, model, opened = open_scores(trainer), trainer.model, shapes.vocabulary.open_world()
    energies, new = (
        scoring.embed_batches(model, own.ordered_features()).double()
        @ marks(opened, opened.pairs).T
        for own in (trainer.train_inputs, trainer.val_inputs)
    )
    counts = np.bincount(shapes.vocabulary.open_labels(shapes.train.labels).ravel())
    log_prior = torch.tensor(counts[counts > 0]).log()
    logits = energies[:, opened.seen] + log_prior - log_prior.mean() + model.offsets.detach()
    constants = (energies.exp() / logits.exp().sum(dim=1, keepdim=True)).mean(dim=0).log()
    torch.testing.assert_close(scores, new - constants, atol=1e-3, rtol=1e-3)


def test_protoprop_with_crms_constants_differs_by_one_number_a_pair(make_trainer):
    plain, helped = (make_trainer(pair_constants=kind) for kind in ("none", "crm"))
    gap = open_scores(helped) - open_scores(plain)
    assert gap.std(dim=0).max() < 1e-4 < gap[0].std()


def test_fine_tuning_starts_from_the_head_of_the_frozen_backbone(make_trainer):
    frozen = make_trainer(model="crm", lr=0.03, epochs=2, freeze="all")
    frozen.train_to(2)
    tuned = make_trainer(model="crm", lr=0.03, epochs=1, head_epochs=2)
    torch.testing.assert_close(open_scores(tuned), open_scores(frozen), atol=1e-3, rtol=1e-3)
    tuned.train_to(0.5)
    resumed = make_trainer(model="crm", lr=0.03, epochs=1, head_epochs=2)
    resumed.restore(tuned.checkpoint())
    for trainer in tuned, resumed:
        trainer.train_to(1)
    assert resumed.weights() == tuned.weights()


@pytest.mark.parametrize("head_epochs", [0, 1])
def test_fine_tuning_from_a_head_keeps_the_batch_statistics_that_it_learnt_on(
    make_trainer, head_epochs
):
    trainer = make_trainer(model="crm", epochs=1, head_epochs=head_epochs)
    layers = trainer.model.backbone.modules()
    norm = next(layer for layer in layers if isinstance(layer, torch.nn.BatchNorm2d))
    mean, scale = norm.running_mean.clone(), norm.weight.detach().clone()
    trainer.train_to(1)
    assert torch.equal(norm.running_mean, mean) == bool(head_epochs)
    assert not torch.equal(norm.weight, scale)
