"""UT-Zappos at full size on a GPU: the authors' configuration, with and without HSIC, and others.

    python benchmarks/gpu.py --data data/ut-zap50k --weights weights --out runs/gpu

It needs `protoprop/` and its model libraries, but no network, Ray, Optuna, MLflow or pydantic.
--weights holds microsoft/resnet-18 and facebook/dinov2-small as `resnet-18/` and `dinov2-small/`.
The row `csp` runs only if --rows names it, and needs google/siglip-base-patch16-224 as `siglip/`.

A call trains for --minutes, saves its place in --out, and exits with 3 if work is left: repeat it
until it exits with 0. Calls with other --rows or --seeds may run beside it. Each training is judged
at its best validation HM, meets the test set once, and adds a line to `results.jsonl` in --out.
"""

import argparse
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
from protoprop.model.assembly import Trained, benchmark_model
from protoprop.model.card import Member, Recipe
from protoprop.support.files import atomic_write
from protoprop.support.hashing import checksum
from protoprop.training.loop import Trainer

UNFINISHED = 3
_STEPS_BETWEEN_LOOKS = 20  # at the clock, for which the host waits for the GPU

_COMMON = {"batch_size": 128, "eval_every": 1, "known_pairs": "listed"}
# spaces/utzappos-authors.yaml, which cannot be read without pydantic.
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
# The priors of spaces/utzappos-laptop.yaml, with adapters at a rate that was not tuned.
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
# The model of that name in spaces/utzappos-language.yaml.
_CSP = {"model": "csp", "backbone": "siglip", "epochs": 20, "lr": 5e-4, "weight_decay": 1e-5}
# name: data.crop, settings
ROWS: dict[str, tuple[Any, dict[str, Any]]] = {
    "authors": ("center", _COMMON | _AUTHORS | {"lambda_hsic": 10}),
    "authors-no-hsic": ("center", _COMMON | _AUTHORS | {"lambda_hsic": 0}),
    "vit-lora": ("whole", _COMMON | _LORA),
    "csp": ("whole", _COMMON | _CSP),
}


def train(recipe: Recipe, dataset: Dataset, file: Path, deadline: float) -> dict[str, Any] | None:
    """Goes on from `file`. Returns the result, or None if the deadline came first."""
    trainer = Trainer(recipe.settings, dataset, recipe.data, recipe.seed)
    state: dict[str, Any] = {"curve": [], "val": None, "seconds": 0.0}
    if file.exists():
        state = torch.load(file, weights_only=True)
        trainer.restore(state["checkpoint"])
    started = time.monotonic()
    while not trainer.done:
        ahead = (trainer.step + _STEPS_BETWEEN_LOOKS) / trainer.steps_per_epoch
        if ahead < trainer.plan[trainer.validations]:
            trainer.train_to(ahead)
        else:
            result = trainer.advance()
            state["curve"].append([result.epoch, result.metrics.auc, result.metrics.hm])
            if not state["val"] or result.metrics.hm > state["val"]["hm"]:
                best = {"epoch": result.epoch, "val": result.metrics.as_dict()}
                state |= best | {"weights": trainer.weights()}
        if time.monotonic() > deadline:
            break
    state["seconds"] += time.monotonic() - started
    with atomic_write(file) as scratch:
        torch.save(state | {"checkpoint": trainer.checkpoint()}, scratch)
    if not trainer.done:
        print(f"stopped at epoch {trainer.step / trainer.steps_per_epoch:.2f}", file=sys.stderr)
        return None
    model = benchmark_model(
        Trained(Member(recipe, recipe.settings.epochs), state["weights"]), dataset
    )
    test = model.evaluate(dataset.test)
    return {key: state[key] for key in ("epoch", "val", "curve", "seconds")} | {
        "test": test.as_dict(model.fitted_biases("closed")),
        "hardware": hardware(trainer.device),
    }


def run(args: argparse.Namespace) -> int:
    deadline, results = time.monotonic() + 60 * args.minutes, args.out / "results.jsonl"
    lines = results.read_text(encoding="utf-8").splitlines() if results.exists() else []
    done, dataset = {json.loads(line)["id"] for line in lines}, open_dataset(DataConfig(args.data))
    data, worked = fingerprint(dataset), False
    for seed, row in ((seed, row) for seed in args.seeds for row in args.rows):
        crop, values = ROWS[row]
        values = values | args.set
        job = {"row": row, "seed": seed, "crop": crop, "data": data, "settings": values}
        if (name := f"{row}-{seed}-{checksum(job)}") in done:
            continue
        if worked and time.monotonic() > deadline:
            return UNFINISHED
        if not (folder := args.weights.absolute() / values["backbone"]).is_dir():
            raise InputError(f"{folder}: no such folder. Save that model there, or drop {row}.")
        local = Settings.from_dict(values | {"backbone": str(folder)})
        recipe, file = (
            Recipe(local, DataConfig(args.data, crop=crop), seed),
            args.out / f"{name}.pt",
        )
        print(f"{row}, seed {seed}", file=sys.stderr)
        if (result := train(recipe, dataset, file, deadline)) is None:
            return UNFINISHED
        print(line := json.dumps({"id": name} | job | result), flush=True)
        with results.open("a", encoding="utf-8") as output:
            output.write(line + "\n")
        file.unlink()
        worked = True
    return 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=8, help="default: 8")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[r for r in ROWS if r != "csp"])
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
