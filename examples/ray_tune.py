"""Our trainable under the stock Tuner, OptunaSearch, ASHAScheduler and MLflow (docs/python.md)."""

from pathlib import Path

from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import search

tuner = tune.Tuner(
    tune.with_resources(search.Trainable, {"cpu": 1}),  # add "gpu": 1, or a share of one
    param_space={
        "data": {"root": "builtin:shapes", "image_size": 32, "images_per_pair": 60},
        "backbone": "small",
        "weights": "none",
        "epochs": 9,
        "batch_size": 64,
        "lr": tune.loguniform(5e-4, 1e-2),
        "lambda_hsic": tune.choice([0, 1, 10]),
    },
    tune_config=tune.TuneConfig(
        metric="val_hm",
        mode="max",
        num_samples=6,
        search_alg=OptunaSearch(seed=0),
        scheduler=ASHAScheduler(time_attr="epoch", grace_period=3, max_t=9, reduction_factor=3),
        max_concurrent_trials=2,
        reuse_actors=True,
    ),
    run_config=tune.RunConfig(
        storage_path=str(Path("runs/ray-tune").absolute()),
        callbacks=[MLflowLoggerCallback("sqlite:///mlflow.db", experiment_name="ray-tune")],
    ),
)
best = tuner.fit().get_best_result()
assert best.metrics and best.checkpoint
print(f"Validation HM {best.metrics['val_hm']:.1%} with {best.config}")
print(f"Model: {best.checkpoint.path}")  # for protoprop.load, or protoprop predict
