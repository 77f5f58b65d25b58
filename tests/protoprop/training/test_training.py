import errno
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from torchvision.transforms import RandomResizedCrop

from protoprop.backbones import feature_cache
from protoprop.data.images.transforms import draw_windows, to_images
from protoprop.settings import Settings
from protoprop.training.loop import DivergedError, validation_epochs
from protoprop.training.optimizer import lr_factor


def finish(trainer):
    results = []
    while not trainer.done:
        results.append(trainer.advance())
    return [(result.epoch, result.metrics, result.losses) for result in results]


def test_the_seed_alone_decides_a_training(make_trainer):
    first, again, other = (finish(make_trainer(seed, epochs=1)) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    "extra",
    [
        {},
        {
            "ema_decay": 0.8,
            "image_mlp": True,
            "mlp_dropout": 0.3,
            "adapter": "lora",
            "tuned_blocks": 2,
        },
    ],
    ids=["plain", "recipe"],
)
def test_a_training_resumed_in_mid_epoch_is_bit_identical(make_trainer, extra):
    options = {
        "augmentation": "crop",
        "schedule": "cosine",
        "hsic_warmup": 0.9,
        "rungs": [0.4],
    } | extra
    whole = make_trainer(**options)
    whole.advance()
    checkpoint, rest = whole.checkpoint(), finish(whole)
    resumed = make_trainer(**options)
    resumed.restore(checkpoint)
    resumed.fast_forward(2)
    assert finish(resumed) == rest[1:]
    assert resumed.weights() == whole.weights()


@pytest.fixture(scope="module")
def plain_loss(make_trainer):
    return make_trainer().train_to(1)["loss"]


@pytest.mark.parametrize(
    "variant",
    [
        {"lambda_hsic": 0},
        {"lambda_clst": 0, "lambda_sep": 0},
        {"hsic_kernel": "linear"},
        {"hsic_bandwidth": "median_squared"},
        {"hsic_warmup": 1},
        {"similarity": "cosine"},
        {"similarity": "l2"},
        {"class_score": "pooled"},
        {"cluster_metric": "dot"},
        {"cluster_metric": "score"},
        {"drop_last": False},
        {"graph_activation": "relu"},
        {"graph_primitive_edges": True},
        {"graph_layers": 1},
        {"softmax_pairs": "seen"},
        {"scales": 3},
        {"freeze": "stage2"},
        {"backbone_lr": 1e-4},
        {"backbone_dim": 128},
        {"augmentation": "flip_shift"},
        {"precision": "bfloat16"},
        {"node_features": "words"},
        {"node_features": "words", "prototype_losses": False},
        {"prototype_losses": False},
        {"tuned_blocks": 1},
        {"adapter": "lora"},
        {"pooling": "token_mean_max"},
        {"patch_grid": 1},
        {"pooled_blocks": 2},
        {"image_mlp": True, "feature_dropout": 0.1, "mlp_dropout": 0.1},
        {"prototype_init": 0.05},
        {"graph_bias": True},
        {"graph_dropout": 0.2},
        {"label_smoothing": 0.1},
        {"optimizer": "adamw"},
    ],
    ids=str,
)
def test_each_variant_changes_the_training_and_learns(make_trainer, plain_loss, word_file, variant):
    trainer = make_trainer(word_vectors=word_file, **variant)
    first, last = (trainer.train_to(epoch) for epoch in (1, 2))
    assert first["loss"] != plain_loss
    watched = "loss_composition" if "loss_composition" in first else "loss"
    assert last[watched] < first[watched]


def test_mixed_precision_keeps_hsic_in_float32_and_close_to_the_plain_step(make_trainer):
    mixed, plain = make_trainer(precision="bfloat16"), make_trainer()
    assert mixed.train_to(0.2) == pytest.approx(plain.train_to(0.2), rel=0.03)
    assert mixed.optimizer.totals["loss_hsic"].dtype == torch.float32


@pytest.mark.parametrize("variant", [{"augmentation": "crop"}, {"model": "cge"}], ids=str)
def test_a_step_stays_on_its_device_and_never_reads_a_value(make_trainer, word_file, variant):
    # Tensors on the meta device have no values, and do not mix with the CPU's.
    model = make_trainer(word_vectors=word_file, **variant).model.to("meta")
    pixels = torch.empty(8, 36, 36, 3, dtype=torch.uint8, device="meta")
    backbone = model.backbone
    images = to_images(pixels, 32, torch.empty(8, 4, device="meta"))
    labels = torch.empty(8, dtype=torch.long, device="meta")
    model.objective(backbone(backbone.fixed_features(images)), labels)["loss"].backward()
    assert {p.grad.device.type for p in model.parameters()} == {"meta"}


def test_fused_adam_takes_the_plain_ones_step(make_trainer):
    fused, plain = make_trainer(), make_trainer()
    fused.train_to(0.2)
    for ours, theirs in zip(fused.model.parameters(), plain.model.parameters(), strict=True):
        theirs.grad = ours.grad
    torch.optim.Adam(plain.model.parameters(), 2e-3, weight_decay=5e-5).step()
    assert_close(list(fused.model.parameters()), list(plain.model.parameters()))


@pytest.mark.parametrize(
    ("freeze", "scales", "augmentation"),
    [("all", 1, "flip"), ("stage2", 1, "none"), ("stage3", 3, "flip")],
)
def test_cached_features_train_as_the_images_do(
    make_trainer, monkeypatch, tmp_path, freeze, scales, augmentation
):
    options = {"freeze": freeze, "scales": scales, "augmentation": augmentation}
    cached = make_trainer(**options)
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path))
    monkeypatch.setattr(feature_cache, "_DISK_SHARE", 0)
    plain = make_trainer(**options)
    before = {k: v.clone() for k, v in plain.model.backbone.stages[0].state_dict().items()}
    assert cached.train_inputs.precomputed and not cached.train_inputs.uncached_reason
    assert "free disk" in plain.train_inputs.uncached_reason
    assert cached.train_to(0.4) == pytest.approx(plain.train_to(0.4), rel=1e-3)
    assert_close(dict(plain.model.backbone.stages[0].state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_disk_that_fills_costs_only_the_feature_cache(make_trainer, monkeypatch, tmp_path, split):
    expected = make_trainer(freeze="all").advance().losses
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path))

    def until_full(jobs, title):
        yield jobs[0]
        if split in title:
            raise OSError(errno.ENOSPC, "No space left on device")
        yield from jobs[1:]

    monkeypatch.setattr(feature_cache, "with_progress", until_full)
    trainer = make_trainer(freeze="all")
    assert re.search("not cached.* too full .*PROTOPROP_CACHE", trainer.train_inputs.advice)
    assert not list(tmp_path.rglob("*.partial"))
    assert trainer.advance().losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("damaged", [0, 1])
def test_interrupted_features_go_on_from_their_last_sound_batch(
    make_trainer, monkeypatch, tmp_path, damaged
):
    monkeypatch.setattr(feature_cache, "eval_batch_size", lambda *_: 16)
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path / "whole"))
    expected, wanted = make_trainer(freeze="all").train_to(1), []
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path / "interrupted"))

    def three_at_first(jobs, title):
        wanted.extend([len(jobs)] * ("train" in title))
        for done, job in enumerate(jobs):
            if done == 3 and "train" in title and len(wanted) == 1:
                raise KeyboardInterrupt
            yield job

    monkeypatch.setattr(feature_cache, "with_progress", three_at_first)
    with pytest.raises(KeyboardInterrupt):
        make_trainer(freeze="all")
    with next(tmp_path.rglob("0.*.partial")).open("r+b") as file:
        file.write(b"lost" * damaged)
    computed, to_images = [], feature_cache.to_images
    monkeypatch.setattr(feature_cache, "to_images", lambda *a: computed.append(1) or to_images(*a))
    assert make_trainer(freeze="all").train_to(1) == expected
    assert len(computed) == wanted[0] - 3 + damaged and not list(tmp_path.rglob("*.partial"))


def test_one_cache_serves_every_pooling_with_and_without_flips(make_trainer, monkeypatch, tmp_path):
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path))
    first = make_trainer(freeze="all").train_to(1)
    make_trainer(freeze="all", augmentation="flip", pooling="token_mean_max")
    assert make_trainer(freeze="all").train_to(1) == first
    assert len(list(tmp_path.glob("features/*/*"))) == 2  # training and validation
    assert (
        "shift varies"
        in make_trainer(freeze="all", augmentation="shift").train_inputs.uncached_reason
    )


def test_the_average_is_what_is_stored_and_validated_and_leaves_training_alone(make_trainer):
    averaged, plain = make_trainer(ema_decay=0.5), make_trainer()
    history = []
    for step in 1, 2, 3:
        plain.train_to(step / plain.steps_per_epoch)
        history.append(safetensors.torch.load(plain.weights()))
    averaged.train_to(3 / plain.steps_per_epoch)
    for name, tensor in safetensors.torch.load(averaged.weights()).items():
        if tensor.is_floating_point():
            assert_close(
                tensor, (history[0][name] + 2 * history[1][name] + 4 * history[2][name]) / 7
            )
    assert averaged.validate() != plain.validate()
    assert averaged.train_to(1) == plain.train_to(1)


def test_a_non_finite_loss_ends_the_training_at_once(make_trainer):
    trainer = make_trainer(lr=1e30)
    with pytest.raises(DivergedError):
        trainer.advance()
    assert trainer.step <= 3


def test_large_data_is_validated_at_fractions_of_an_epoch_and_at_every_rung():
    assert validation_epochs(Settings(epochs=1), 80958, 4678, [0.1, 3]) == [0.1, 0.25, 0.5, 0.75, 1]
    assert validation_epochs(Settings(epochs=2.5), 2100, 600, [1.0]) == [1, 2, 2.5]


def test_schedules_warm_up_and_decay(make_trainer):
    settings = Settings(schedule="cosine", warmup=0.1)
    rates = [lr_factor(settings, step, 100) for step in (0, 9, 55, 99)]
    assert rates == pytest.approx([0.1, 1, 0.5, 0], abs=1e-3)
    model = make_trainer(hsic_warmup=0.5, lambda_hsic=4).model
    for step, weight in (0, 0), (25, 2), (80, 4):
        model.before_step(step, 100)
        assert model.hsic_weight == weight / 2


def test_windows_flip_and_shift_as_indexing_does():
    pixels = torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8)
    plain = pixels.permute(0, 3, 1, 2).float()
    images = to_images(pixels, 8, torch.tensor([[-1, 1, 0, 0], [1, 1, 0, 0.5]]))
    assert_close(images[0], plain[0].flip(-1))
    assert_close(images[1], plain[1][:, [2, 3, 4, 5, 6, 7, 7, 7]])
    assert_close(to_images(pixels, 16, torch.tensor([[1.0, 1, 0, 0]] * 2)), to_images(pixels, 16))


@pytest.mark.parametrize("width", [300, 400, 3000])
def test_random_crops_are_distributed_as_torchvisions(width):
    torch.manual_seed(0)
    image = torch.empty(1, 300, width)
    theirs = [RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(1000)]
    aspects = np.full(5000, width / 300, dtype=np.float32)
    ours = np.abs(draw_windows("crop", aspects, 256, np.random.default_rng(0)))
    assert (ours[:, :2] + ours[:, 2:] <= 1 + 1e-6).all()
    assert ours[:, [1, 0]].mean(0) * (300, width) == pytest.approx(np.mean(theirs, 0)[2:], rel=0.03)


@pytest.mark.parametrize(("batch_size", "steps"), [(32, 6), (167, 1), (168, 1)])
def test_an_epoch_can_end_with_a_partial_batch_of_two_images_or_more(
    make_trainer, batch_size, steps
):
    trainer, sizes = make_trainer(batch_size=batch_size, drop_last=False), []
    trainer.model.backbone.register_forward_hook(lambda *call: sizes.append(len(call[2].pooled)))
    trainer.train_to(2)
    assert len(sizes) == 2 * steps and sum(sizes) == 2 * (167 if batch_size == 167 else 168)


@pytest.mark.parametrize("similarity", ["dot", "cosine", "l2"])
def test_the_authors_costs_act_under_every_similarity(make_trainer, similarity):
    losses = make_trainer(cluster_metric="score", similarity=similarity).train_to(0.4)
    assert losses["loss_clst"] > 0 and losses["loss_sep"] > 0
