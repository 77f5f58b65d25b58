"""Train on all of UT-Zappos on a GPU: the authors' configuration, with and without HSIC, and more.

    python benchmarks/gpu.py --data data/ut-zap50k --weights weights --out runs/gpu

It needs `protoprop/` and its model libraries, but no network, Ray, Optuna, MLflow or pydantic.
--weights holds microsoft/resnet-18 and facebook/dinov2-small as `resnet-18/` and `dinov2-small/`.
The row `csp` runs only if --rows names it, and needs google/siglip-base-patch16-224 as `siglip/`.

A call trains for --minutes, saves its state in --out, and exits with 3 if work is left: repeat it
until it exits with 0. Calls with other --rows or --seeds may run beside it. Each training is judged
at its best validation HM, is tested once, and adds a line to `results.jsonl` in --out.
"""

import argparse
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks.synthetic import hardware
from protoprop import DataConfig, InputError, Settings
from protoprop.data import Dataset, fingerprint, open_dataset
from protoprop.model.assembly import TrainedModel, benchmark_model
from protoprop.model.card import Member, Recipe
from protoprop.support.files import atomic_write
from protoprop.support.hashing import checksum
from protoprop.training.loop import Trainer

UNFINISHED = 3
_STEPS_BETWEEN_CLOCK_CHECKS = 20  # Each check makes the host wait for the GPU.

_COMMON = {"batch_size": 128, "eval_every": 1, "known_pairs": "listed"}
# This repeats spaces/utzappos-authors.yaml, which cannot be read without pydantic.
_AUTHORS = {
    "backbone": "resnet-18",
    "epochs": 35,
    "drop_last": False,
    "augmentation": "crop",
    "precision": "float32",
    "lr": 5e-5,
    "class_score": "pooled",
    "cluster_metric": "score",
    "hsic_bandwidth": "median_squared",
    "graph_bias": True,
}
# This is the default configuration of spaces/utzappos-laptop.yaml, with adapters at a learning rate
# that was not tuned.
_LORA = {
    "backbone": "dinov2-small",
    "freeze": "all",
    "adapter": "lora",
    "pooling": "token_mean_max",
    "pooled_blocks": 3,
    "patch_grid": 3,
    "image_mlp": True,
    "feature_dropout": 0.3,
    "mlp_dropout": 0.3,
    "prototype_dim": 64,
    "graph_hidden_dim": 256,
    "temperature": 0.3,
    "head_weight": 0.3,
    "lambda_hsic": 0,
    "softmax_pairs": "seen",
    "optimizer": "adamw",
    "lr": 3e-3,
    "backbone_lr": 3e-4,
    "weight_decay": 0.01,
    "schedule": "cosine",
    "ema_decay": 0.997,
    "epochs": 10,
    "augmentation": "flip_shift",
}
# This is the model of that name in spaces/utzappos-language.yaml.
_CSP = {"model": "csp", "backbone": "siglip", "epochs": 20, "lr": 5e-4, "weight_decay": 1e-5}
# Each row has a value of `data.crop`, and its settings.
ROWS: dict[str, tuple[Any, dict[str, Any]]] = {
    "authors": ("center", _COMMON | _AUTHORS | {"lambda_hsic": 10}),
    "authors-no-hsic": ("center", _COMMON | _AUTHORS | {"lambda_hsic": 0}),
    "vit-lora": ("whole", _COMMON | _LORA),
    "csp": ("whole", _COMMON | _CSP),
}


def train(recipe: Recipe, dataset: Dataset, file: Path, deadline: float) -> dict[str, Any] | None:
    """Start or resume a training, and test its best model if it finishes in time.

    Args:
        recipe: The settings, the data's keys and the seed.
        dataset: The data set.
        file: The file that holds the training's state between calls.
        deadline: The value of `time.monotonic()` at which to stop.

    Returns:
        The result, or None if the deadline came first.
    """
    trainer = Trainer(recipe.settings, dataset, recipe.data, recipe.seed)
    state: dict[str, Any] = {"curve": [], "val": None, "seconds": 0.0}
    if file.exists():
        state = torch.load(file, weights_only=True)
        trainer.restore(state["checkpoint"])
    started = time.monotonic()
    while not trainer.done:
        next_check = (trainer.step + _STEPS_BETWEEN_CLOCK_CHECKS) / trainer.steps_per_epoch
        if next_check < trainer.plan[trainer.validations]:
            trainer.train_to(next_check)
        else:
            result = trainer.advance()
            state["curve"].append([result.epoch, result.metrics.auc, result.metrics.hm])
            if not state["val"] or result.metrics.hm > state["val"]["hm"]:
                state["epoch"] = result.epoch
                state["val"] = result.metrics.as_dict()
                state["weights"] = trainer.weights()
        if time.monotonic() > deadline:
            break
    state["seconds"] += time.monotonic() - started
    with atomic_write(file) as scratch:
        torch.save(state | {"checkpoint": trainer.checkpoint()}, scratch)
    if not trainer.done:
        print(f"stopped at epoch {trainer.step / trainer.steps_per_epoch:.2f}", file=sys.stderr)
        return None
    best = TrainedModel(Member(recipe, recipe.settings.epochs), state["weights"])
    model = benchmark_model(best, dataset)
    test = model.evaluate(dataset.test)
    return {key: state[key] for key in ("epoch", "val", "curve", "seconds")} | {
        "test": test.as_dict(model.fitted_biases("closed")),
        "hardware": hardware(trainer.device),
    }


def run(args: argparse.Namespace) -> int:
    """Train the rows and seeds that have no result yet, and return 0 or else `UNFINISHED`."""
    deadline = time.monotonic() + 60 * args.minutes
    results = args.out / "results.jsonl"
    lines = results.read_text(encoding="utf-8").splitlines() if results.exists() else []
    finished_ids = {json.loads(line)["id"] for line in lines}
    dataset = open_dataset(DataConfig(args.data))
    data_id = fingerprint(dataset)
    has_finished_one = False
    for seed, row in itertools.product(args.seeds, args.rows):
        crop, values = ROWS[row]
        values = values | args.set
        job = {"row": row, "seed": seed, "crop": crop, "data": data_id, "settings": values}
        job_id = f"{row}-{seed}-{checksum(job)}"
        if job_id in finished_ids:
            continue
        if has_finished_one and time.monotonic() > deadline:
            return UNFINISHED
        folder = args.weights.absolute() / values["backbone"]
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder. Save that model there, or drop {row}.")

        settings = Settings.from_dict(values | {"backbone": str(folder)})
        recipe = Recipe(settings, DataConfig(args.data, crop=crop), seed)
        state_file = args.out / f"{job_id}.pt"
        print(f"{row}, seed {seed}", file=sys.stderr)
        result = train(recipe, dataset, state_file, deadline)
        if result is None:
            return UNFINISHED

        line = json.dumps({"id": job_id} | job | result)
        print(line, flush=True)
        with results.open("a", encoding="utf-8") as output:
            output.write(line + "\n")
        state_file.unlink()
        has_finished_one = True
    return 0


def main(arguments: list[str] | None = None) -> int:
    """Run with these arguments, or else the command line's, and return the exit status."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=8, help="default: 8")
    default_rows = [row for row in ROWS if row != "csp"]
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=default_rows)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--set", type=json.loads, default={}, help='for every row, as in {"epochs": 1}'
    )
    try:
        return run(parser.parse_args(arguments))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    sys.exit(main())
