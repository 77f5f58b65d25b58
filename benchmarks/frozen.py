"""Time trials with a frozen backbone, whose features are computed once.

`ratio` is their trials an hour with ResNet-18 against fine-tuning's. A trial is timed whole:
building the model, five epochs and their validations. The first frozen trial, which fills the
feature cache, is given apart.

`epoch_ratio` is the time of the bare matrix products that an epoch needs, against the epoch's, its
validation included. Sizes are UT-Zappos's, and the settings are the default configuration of
spaces/utzappos-laptop.yaml. Those products are `torch.mm`'s; `epoch_ratio_onednn` gives the large
ones to oneDNN, as we do. They take turns every few steps, and each figure is the median epoch's.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torchvision.models import resnet18

ROOT = Path(__file__).parents[1]
sys.path[0] = str(ROOT)

from benchmarks import synthetic
from benchmarks.step import wall_seconds
from protoprop.settings import DataConfig, Settings
from protoprop.support import linear
from protoprop.support.devices import default_device
from protoprop.training.loop import Trainer
from search.space import load_space

IMAGE_SIZE = 96
TRAIN_IMAGES = 2100
VAL_IMAGES = 600
ZAPPOS_TRAIN_IMAGES = 22_998
ZAPPOS_VAL_IMAGES = 3_214
DINOV2_WIDTH = 384
EPOCHS = 3
STEPS_PER_TURN = 10


def time_trials(folder: Path) -> dict[str, float]:
    """Return the times of two frozen trials and of a fine-tuned one, and the ratio."""
    vocabulary = synthetic.vocabulary(*synthetic.AO_CLEVR)
    dataset = synthetic.dataset(folder, vocabulary, IMAGE_SIZE, TRAIN_IMAGES, VAL_IMAGES)
    weights = folder / "weights"
    safetensors.torch.save_file(resnet18().state_dict(), weights)

    def time_trial(freeze: str, seed: int) -> float:
        started = time.perf_counter()
        settings = Settings.from_dict({"weights": str(weights), "freeze": freeze, "batch_size": 64})
        trainer = Trainer(settings, dataset, DataConfig(image_size=IMAGE_SIZE), seed)
        while not trainer.done:
            trainer.advance()
        return round(time.perf_counter() - started, 2)

    first = time_trial("all", seed=0)
    frozen = time_trial("all", seed=1)
    tuned = time_trial("none", seed=1)
    times = {"first_frozen_s": first, "frozen_s": frozen, "tuned_s": tuned}
    return {"ratio": round(tuned / frozen, 1), **times}


def laptop_trainer(folder: Path) -> Trainer:
    """Return a trainer of spaces/utzappos-laptop.yaml's default configuration, on noise."""
    space = load_space(ROOT / "spaces" / "utzappos-laptop.yaml", data=str(folder))
    settings = space.settings(space.default_params())
    # A shallow DINOv2, on tiny images, fills a cache of the real one's shape in seconds.
    patch_size = 8
    size = patch_size * (settings.patch_grid or 1)
    config = {
        "model_type": "dinov2",
        "hidden_size": DINOV2_WIDTH,
        "patch_size": patch_size,
        "mlp_ratio": 1,
        "num_hidden_layers": settings.pooled_blocks,
    }
    backbone = folder / "dinov2"
    backbone.mkdir()
    (backbone / "config.json").write_text(json.dumps(config))
    (backbone / "preprocessor_config.json").write_text('{"do_normalize": false}')
    settings = replace(settings, backbone=str(backbone), weights="none", image_size=size)
    vocabulary = synthetic.vocabulary(*synthetic.UT_ZAPPOS)
    dataset = synthetic.dataset(folder, vocabulary, size, ZAPPOS_TRAIN_IMAGES, ZAPPOS_VAL_IMAGES)
    return Trainer(settings, dataset, DataConfig())


def bare_products(trainer: Trainer, training: bool, onednn: bool = False) -> Callable[[], None]:
    """Return a function that runs only the matrix products of one batch, on ready tensors.

    Args:
        trainer: The training whose shapes they have.
        training: Whether to include the graph's products and the backward pass.
        onednn: Whether oneDNN computes the large products.

    Returns:
        The function to time.
    """
    settings: Any = trainer.settings  # They include the options of ProtoProp.
    batch = trainer.batch_size
    vocabulary = trainer.dataset.vocabulary
    dim = settings.prototype_dim
    hidden = settings.graph_hidden_dim
    width = settings.backbone_dim
    patches = batch * (settings.patch_grid or 1) ** 2
    primitives = len(vocabulary.attributes) + len(vocabulary.objects)
    # A product's shape is its rows, its inner dimension and its columns.
    first_layers = [
        (batch, trainer.model.backbone.pooled_width, width),
        (patches, DINOV2_WIDTH, dim),
        (patches, DINOV2_WIDTH, dim),
    ]
    later_layers = [(patches, dim, primitives), (batch, width, primitives)]
    if training:
        graph_layers = [(primitives, dim, hidden), (primitives, hidden, width)]
        later_layers += graph_layers
    shapes = first_layers + later_layers
    if training:
        # Every layer needs its weights' gradient. The features are fixed, and so need none.
        shapes += [(inner, rows, columns) for rows, inner, columns in first_layers + later_layers]
        shapes += [(rows, columns, inner) for rows, inner, columns in later_layers]
    noise = partial(torch.randn, device=trainer.device)
    products = [
        (noise(rows, inner), noise(inner, columns), noise(rows, columns))
        for rows, inner, columns in shapes
    ]

    def multiply() -> None:
        for left, right, out in products:
            if onednn and left.numel() * right.shape[1] >= linear.MIN_MULTIPLICATIONS:
                linear.onednn_linear(left, right.T)
            else:
                torch.mm(left, right, out=out)

    return multiply


def time_epoch(folder: Path) -> dict[str, float]:
    """Return the median time of an epoch on cached features, and the bare products' share of it."""
    trainer = laptop_trainer(folder)
    steps = trainer.steps_per_epoch
    device = trainer.device
    uses_onednn = {"epoch_ratio": False}
    if device.type == "cpu":
        uses_onednn["epoch_ratio_onednn"] = True
    bare_training = {}
    bare_validation = {}
    for name, onednn in uses_onednn.items():
        bare_training[name] = bare_products(trainer, training=True, onednn=onednn)
        bare_validation[name] = bare_products(trainer, training=False, onednn=onednn)

    epochs = []
    for _ in range(EPOCHS + 1):
        ours = 0.0
        bare = dict.fromkeys(uses_onednn, 0.0)
        for done in range(0, steps, STEPS_PER_TURN):
            turn = min(STEPS_PER_TURN, steps - done)
            train_one_turn = partial(trainer.train_to, (trainer.step + turn) / steps)
            ours += wall_seconds(train_one_turn, 1, device)
            for name, products in bare_training.items():
                bare[name] += wall_seconds(products, turn, device)
        ours += wall_seconds(trainer.validate, 1, device)
        val_batches = round(ZAPPOS_VAL_IMAGES / trainer.batch_size)
        for name, products in bare_validation.items():
            bare[name] += wall_seconds(products, val_batches, device)
        epochs.append({name: total / ours for name, total in bare.items()} | {"epoch_s": ours})
    del epochs[0]  # The first epoch is a warm-up.
    return {key: round(statistics.median(epoch[key] for epoch in epochs), 3) for key in epochs[0]}


def main() -> None:
    """Time the trials and the epoch, and print the figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epoch", action="store_true", help="skip the trials, which take minutes")
    only_epoch = parser.parse_args().epoch
    with synthetic.scratch_folder() as folder:
        results = {} if only_epoch else time_trials(folder)
        results |= time_epoch(folder)
    print(json.dumps({**results, "hardware": synthetic.hardware(default_device())}))


if __name__ == "__main__":
    main()
