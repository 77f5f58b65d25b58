"""Measure the share of the workers' time that goes to training and validating short trials.

Ours is the `search` command with a budget and its default strategy: trials pause and resume at
their first and third validations, and the final selection follows. `whole` is the same with no
rungs. The baselines run the same trainer under the stock Tuner, OptunaSearch and MLflow callback,
as they come and with actors reused. Each CPU is a worker, and time counts from the first trial's
first step to the last validation.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

sys.path[0] = str(Path(__file__).parents[1])

import torch

from benchmarks import synthetic
from protoprop import DataConfig, Settings
from protoprop.data import open_dataset
from protoprop.training.loop import Trainer
from search import cluster
from search.cluster.machine import usable_cpus
from search.state.journal import read_run
from search.state.records import Run
from search.tracking import store, tracking_uri

DATA = DataConfig(image_size=32, images_per_pair=50)
FIXED = {"backbone": "small", "weights": "none", "batch_size": 64}
# These are searched on a log scale. Neither changes what a step costs.
RANGES = {"lr": (1e-4, 2e-3), "lambda_hsic": (1.0, 10.0)}
VALIDATIONS = 5
CPU = torch.device("cpu")


class Stretch(NamedTuple):
    """The training up to a validation and that validation, which ended at the Unix time `end`."""

    end: float
    seconds: float


def settings_lasting(seconds: float) -> dict[str, Any]:
    """Return the fixed settings of a trial that takes about that long on one thread here."""
    settings = Settings.from_dict(FIXED | {"epochs": 6, "eval_every": 1})
    trainer = Trainer(settings, open_dataset(DATA), DATA, device=CPU)
    epoch_seconds = statistics.median(trainer.advance().seconds for _ in trainer.plan)
    interval = round(seconds / epoch_seconds / VALIDATIONS, 2)
    return FIXED | {"epochs": round(interval * VALIDATIONS, 2), "eval_every": interval}


def run_ours(folder: Path, fixed: dict[str, Any], limits: dict[str, Any], workers: int) -> Run:
    """Run the `search` command with these fixed settings and `limits`, further keys of a space."""
    searched = {
        name: {"min": low, "max": high, "distribution": "log_uniform_values"}
        for name, (low, high) in RANGES.items()
    }
    space = {
        "name": "overhead",
        "data": asdict(DATA),
        **limits,
        "resources": {"concurrency": workers, "cpus_per_trial": 1, "gpus_per_trial": 0},
        "parameters": {name: {"value": value} for name, value in fixed.items()} | searched,
    }
    folder.mkdir()
    file = folder / "space.yaml"
    file.write_text(json.dumps(space))
    command = [sys.executable, f"{sys.path[0]}/search/run.py", f"--space={file}"]
    subprocess.run([*command, f"--out={folder / 'run'}"], check=True, stdout=sys.stderr)
    return read_run(folder / "run")


def stretches_of(run: Run) -> list[Stretch]:
    """Return the timing of each validation of a run."""
    return [
        Stretch(evaluation.time, evaluation.seconds)
        for trial in run.trials
        for evaluation in trial.evaluations
    ]


def run_stock(
    folder: Path, fixed: dict[str, Any], trials: int, workers: int, reuse_actors: bool
) -> list[Stretch]:
    """Run so many trials under stock Ray Tune, and return the timing of each validation."""
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback
    from ray.tune.search.optuna import OptunaSearch

    def train(config: dict[str, Any]) -> None:
        torch.set_num_threads(1)
        trainer = Trainer(Settings.from_dict(config), open_dataset(DATA), DATA, device=CPU)
        while not trainer.done:
            result = trainer.advance()
            timing = {"end": time.time(), "seconds": result.seconds}
            tune.report(result.metrics.as_dict() | result.losses | timing)

    with cluster.connect(None, folder / "logs"):
        results = tune.Tuner(
            train,
            param_space=fixed | {name: tune.loguniform(*ends) for name, ends in RANGES.items()},
            tune_config=tune.TuneConfig(
                metric="hm",
                mode="max",
                search_alg=OptunaSearch(seed=0),
                num_samples=trials,
                max_concurrent_trials=workers,
                reuse_actors=reuse_actors,
            ),
            run_config=tune.RunConfig(
                storage_path=str(folder / "tune"),
                callbacks=[MLflowLoggerCallback(tracking_uri(), experiment_name="stock")],
                verbose=0,
            ),
        ).fit()
    tables: list[Any] = [results[index].metrics_dataframe for index in range(trials)]
    return [Stretch(row.end, row.seconds) for table in tables for row in table.itertuples()]


def figures(stretches: list[Stretch], trials: int, workers: int) -> dict[str, float]:
    """Return the share of the workers' time that was work, and the work and the loss per trial."""
    start = min(stretch.end - stretch.seconds for stretch in stretches)
    wall = max(stretch.end for stretch in stretches) - start
    work = sum(stretch.seconds for stretch in stretches)
    return {
        "ratio": round(work / (wall * workers), 3),
        "trials": trials,
        "work_s_per_trial": round(work / trials, 2),
        "lost_s_per_trial": round((wall * workers - work) / trials, 2),
    }


def main() -> None:
    """Run our search and the baselines, and print their figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=40)
    parser.add_argument("--trials", type=int, default=30, help="of each baseline; 0 skips them")
    parser.add_argument(
        "--no-final", action="store_true", help="no final selection and no evaluation seeds"
    )
    parser.add_argument("--seconds", type=float, default=5, help="of training in a trial")
    parser.add_argument("--workers", type=int, default=usable_cpus())
    options = parser.parse_args()
    workers = options.workers

    torch.set_num_threads(1)
    with synthetic.scratch_folder() as folder:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["RAY_ADDRESS"] = ""
        os.chdir(folder)
        store.configure()
        store.connect(tracking_uri())  # Creating the store is start-up, which is not timed.
        fixed = settings_lasting(options.seconds)
        limits = {"budget": options.budget, "early_terminate": {"min_epochs": fixed["eval_every"]}}
        if options.no_final:
            limits["finalists"] = {"top": 0}
        run = run_ours(folder / "default", fixed, limits, workers)
        result: dict[str, object] = dict(figures(stretches_of(run), len(run.trials), workers))
        trials = options.trials
        if trials:
            without_rungs = {
                "run_cap": trials,
                "early_terminate": {"type": "none"},
                "finalists": {"top": 0},
            }
            run = run_ours(folder / "whole", fixed, without_rungs, workers)
            result["whole"] = figures(stretches_of(run), trials, workers)
            for name, reuse_actors in (("stock", False), ("stock_reusing_actors", True)):
                stretches = run_stock(folder, fixed, trials, workers, reuse_actors)
                result[name] = figures(stretches, trials, workers)
    print(json.dumps(result | {"workers": workers, "hardware": synthetic.hardware(CPU)}))


if __name__ == "__main__":
    main()
