"""The choice of the next configuration, by Optuna. docs/search-method.md describes the samplers.

`proposer` asks a sampler for one configuration. For that, `axes` turns the space into Optuna's
distributions, and `study` turns the run's trials into an Optuna study. `export` builds a study for
Optuna's own tools.

`surrogate`, with `cube` and `gaussian_process`, is an Optuna sampler that needs nothing else here.
"""
