"""The search harness: Ray Tune, Optuna and MLflow around the `protoprop` method."""
