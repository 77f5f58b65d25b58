"""Trials with a frozen backbone, whose features are computed once.

`ratio` is their trials an hour with ResNet-18 against fine-tuning's. A trial is timed whole:
building the model, five epochs and their validations. The first frozen trial, which fills the
feature cache, is given apart.

`epoch_ratio` is the time of the bare matrix products that an epoch needs, against the epoch's, its
validation included. Sizes are UT-Zappos's, and settings the priors of spaces/utzappos-laptop.yaml.
Those products are `torch.mm`'s; `epoch_ratio_onednn` gives the large ones to oneDNN, as we do.
They take turns every few steps, and each figure is the median epoch's.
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

sys.path[0] = str(ROOT := Path(__file__).parents[1])

from benchmarks import synthetic
from benchmarks.step import seconds
from protoprop.settings import DataConfig, Settings
from protoprop.support import linear
from protoprop.support.devices import default_device
from protoprop.training.loop import Trainer
from search.space import load_space

SIZE, TRAIN, VAL = 96, 2100, 600
ZAPPOS_TRAIN, ZAPPOS_VAL, DINOV2_WIDTH = 22_998, 3_214, 384
EPOCHS, TURN = 3, 10


def trials(folder: Path) -> dict[str, float]:
    words = synthetic.vocabulary(*synthetic.AO_CLEVR)
    dataset = synthetic.dataset(folder, words, SIZE, TRAIN, VAL)
    safetensors.torch.save_file(resnet18().state_dict(), weights := folder / "weights")

    def trial(freeze: str, seed: int) -> float:
        started = time.perf_counter()
        chosen = {"weights": str(weights), "freeze": freeze, "batch_size": 64}
        trainer = Trainer(Settings.from_dict(chosen), dataset, DataConfig(image_size=SIZE), seed)
        while not trainer.done:
            trainer.advance()
        return round(time.perf_counter() - started, 2)

    first, frozen, tuned = trial("all", 0), trial("all", 1), trial("none", 1)
    times = {"first_frozen_s": first, "frozen_s": frozen, "tuned_s": tuned}
    return {"ratio": round(tuned / frozen, 1), **times}


def laptop_trainer(folder: Path) -> Trainer:
    """A shallow DINOv2, on tiny images, fills a cache of the real one's shape in seconds."""
    space = load_space(ROOT / "spaces" / "utzappos-laptop.yaml", data=str(folder))
    settings, patch = space.settings(space.default_params()), 8
    size = patch * (settings.patch_grid or 1)
    config = {"hidden_size": DINOV2_WIDTH, "patch_size": patch, "mlp_ratio": 1}
    config["num_hidden_layers"] = settings.pooled_blocks
    (backbone := folder / "dinov2").mkdir()
    (backbone / "config.json").write_text(json.dumps({"model_type": "dinov2", **config}))
    (backbone / "preprocessor_config.json").write_text('{"do_normalize": false}')
    settings = replace(settings, backbone=str(backbone), weights="none", image_size=size)
    words = synthetic.vocabulary(*synthetic.UT_ZAPPOS)
    dataset = synthetic.dataset(folder, words, size, ZAPPOS_TRAIN, ZAPPOS_VAL)
    return Trainer(settings, dataset, DataConfig())


def bare_products(trainer: Trainer, training: bool, onednn: bool = False) -> Callable[[], None]:
    """For one batch, on ready tensors. The features are fixed, so they need no gradient."""
    settings: Any = trainer.settings  # with the options of ProtoProp
    batch, words = trainer.batch_size, trainer.dataset.vocabulary
    dim, hidden, width = settings.prototype_dim, settings.graph_hidden_dim, settings.backbone_dim
    patches = batch * (settings.patch_grid or 1) ** 2
    primitives = len(words.attributes) + len(words.objects)
    # (rows, inner, columns)
    of_features = [(batch, trainer.model.backbone.pooled_width, width)]
    of_features += 2 * [(patches, DINOV2_WIDTH, dim)]
    later = [(patches, dim, primitives), (batch, width, primitives)]
    shapes = of_features + later
    if training:
        later += [(primitives, dim, hidden), (primitives, hidden, width)]  # the graph
        shapes = of_features + later
        shapes += [(inner, rows, columns) for rows, inner, columns in of_features + later]
        shapes += [(rows, columns, inner) for rows, inner, columns in later]
    noise = partial(torch.randn, device=trainer.device)
    products = [(noise(m, k), noise(k, n), noise(m, n)) for m, k, n in shapes]

    def multiply() -> None:
        for left, right, out in products:
            if onednn and left.numel() * right.shape[1] >= linear.LEAST_PRODUCTS:
                linear.onednn_linear(left, right.T)
            else:
                torch.mm(left, right, out=out)

    return multiply


def epoch(folder: Path) -> dict[str, float]:
    trainer = laptop_trainer(folder)
    kinds = {"": False, "_onednn": True} if trainer.device.type == "cpu" else {"": False}
    work = {k: [bare_products(trainer, t, on) for t in (True, False)] for k, on in kinds.items()}
    steps, device, rounds = trainer.steps_per_epoch, trainer.device, []
    for _ in range(EPOCHS + 1):
        ours, bare = 0.0, dict.fromkeys(kinds, 0.0)
        for done in range(0, steps, TURN):
            turn = min(TURN, steps - done)
            ours += seconds(partial(trainer.train_to, (trainer.step + turn) / steps), 1, device)
            for kind, (step, _) in work.items():
                bare[kind] += seconds(step, turn, device)
        ours += seconds(trainer.validate, 1, device)
        for kind, (_, forward) in work.items():
            bare[kind] += seconds(forward, round(ZAPPOS_VAL / trainer.batch_size), device)
        rounds.append({f"epoch_ratio{k}": s / ours for k, s in bare.items()} | {"epoch_s": ours})
    del rounds[0]  # the warm-up
    return {key: round(statistics.median(r[key] for r in rounds), 3) for key in rounds[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epoch", action="store_true", help="skip the trials, which take minutes")
    only_epoch = parser.parse_args().epoch
    with synthetic.scratch_folder() as folder:
        results = ({} if only_epoch else trials(folder)) | epoch(folder)
    print(json.dumps({**results, "hardware": synthetic.hardware(default_device())}))


if __name__ == "__main__":
    main()
