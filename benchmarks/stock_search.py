"""Search the space `custom` with the stock Tuner, OptunaSearch and ASHAScheduler, for suite.py.

It starts from the same default configuration, and shares the same feature cache between trials. Its
result at any time is its best trial by validation. Afterwards, and off the clock, each trial that
led is trained again to its best validation, and scored on the test among every attribute × object.
"""

import argparse
import json
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

STARTED = time.time()
sys.path[0] = str(Path(__file__).resolve().parents[1])

from search.privacy import silence_telemetry

silence_telemetry()

import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from protoprop.data import open_dataset, with_clean_test
from protoprop.model.assembly import single_model
from protoprop.model.card import Recipe
from protoprop.training.loop import Trainer
from search.api.trainable import Trainable
from search.cluster import local
from search.space import Space, load_space
from search.space.sections import budget_seconds
from search.strategy.sampling.axes import Axes


class NestedTrainable(Trainable):
    """A trainable whose config is under one key, as Tune adds Optuna's parameters beside it."""

    def setup(self, config: dict[str, Any]) -> None:
        """Set up the configuration that the key holds."""
        super().setup(config["training"])


class Leaders(tune.Callback):
    """A callback that records each result that is the best so far, with its time."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        """Keep the result if it leads."""
        if all(result["val_hm"] > leader["val_hm"] for leader in self.history):
            self.history.append(
                {
                    "val_hm": result["val_hm"],
                    "epoch": result["epoch"],
                    "seconds": time.time() - STARTED,
                    "params": trial.config["params"],
                }
            )


def suggest(space: Space, trial: optuna.Trial) -> dict[str, Any]:
    """Return the config of an Optuna trial, in Optuna's define-by-run style."""
    params = Axes(space, dense=False).suggest(trial)
    fixed = {"data": asdict(space.data), "seed": space.seed}
    return {"params": params, "training": space.setting_defaults | params | fixed}


def search(space: Space, budget: float) -> list[dict[str, Any]]:
    """Return the leaders of a search of that many seconds."""
    leaders = Leaders()
    first_points = [Axes(space, dense=False).encode(space.default_params())]
    define = partial(suggest, space)
    tune.Tuner(
        tune.with_resources(NestedTrainable, {"cpu": 1}),
        tune_config=tune.TuneConfig(
            metric="val_hm",
            mode="max",
            num_samples=-1,
            search_alg=OptunaSearch(define, "val_hm", "max", first_points, seed=space.seed),
            scheduler=ASHAScheduler("epoch", grace_period=5, max_t=15, reduction_factor=3),
            max_concurrent_trials=int(ray.cluster_resources()["CPU"]),
            time_budget_s=budget - (time.time() - STARTED),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(Path("tune").absolute()),
            callbacks=[leaders],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    ).fit()
    return [leader for leader in leaders.history if leader["seconds"] <= budget]


def with_test_auc(space: Space, leader: dict[str, Any]) -> dict[str, Any]:
    """Train a leader again to its epoch, and return it with its open-world test AUC."""
    dataset = with_clean_test(open_dataset(space.data))
    settings = space.settings(leader["params"])
    trainer = Trainer(settings, dataset, space.data, space.seed)
    trainer.train_to(leader["epoch"])
    model = single_model(Recipe(settings, space.data, space.seed), dataset, trainer.weights(), {})
    return leader | {"auc": model.evaluate(dataset.test, "open").auc}


def main() -> None:
    """Search, and write the tested leaders as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    space = load_space("custom", options.set, data=options.data)
    budget = budget_seconds(options.budget)
    # Ray starts as it does for our search, which is quicker than its default and calls no host.
    with local.session_folder(Path("logs")) as folder:
        local.start(folder, Path("logs"))
        leaders = search(space, budget)
        ray.shutdown()
    tested = [with_test_auc(space, leader) for leader in leaders]
    # The last row is the result when the time is up. A search without a model scores 0.
    at_end = (tested[-1] if tested else {"auc": 0.0}) | {"seconds": budget}
    options.out.write_text(json.dumps([*tested, at_end]))


if __name__ == "__main__":
    main()
