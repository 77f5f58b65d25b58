"""Effects and importances, on made-up searches whose truth at full length is known."""

import math
import random

import numpy as np
import pytest
from scipy.optimize import check_grad

from search.effects import estimate_effects
from search.effects.model import Factor, LearningCurveModel
from search.report.settings import describe_effects
from search.state.records import Run
from tests.search.report import runs

RUNGS = 1, 3


def stopped_search(folder, count, curve, seed=0):
    """A random search in which each rung promotes its best third."""
    space, rng = runs.make_space(), random.Random(seed)
    drawn = [runs.draw(space, rng) for _ in range(count)]
    curves = [[curve(p, epoch) + rng.gauss(0, 0.005) for epoch in range(1, 10)] for p in drawn]
    epochs, going = dict.fromkeys(range(count), 1), list(range(count))
    for rung, further in zip(RUNGS, (3, 9), strict=True):
        going = sorted(going, key=lambda n: -curves[n][rung - 1])[: max(len(going) // 3, 1)]
        epochs |= dict.fromkeys(going, further)
    trials = [
        runs.trained(n, drawn[n], curves[n][: epochs[n]], "pruned" if epochs[n] < 9 else "complete")
        for n in range(count)
    ]
    return Run(folder, "id", space, "made up", "", RUNGS, trials=trials)


def by_rate(params, epoch):
    return (0.9 - 0.25 * abs(math.log10(params["lr"] / 1.5e-3))) * (1 - 0.7**epoch)


def test_the_setting_that_matters_is_found_with_its_best_value(tmp_path):
    run = stopped_search(tmp_path, 60, by_rate)
    effects = estimate_effects(run)
    first, *others = effects.settings
    assert (first.name, first.finding) == ("lr", "matters")
    assert 8e-4 < first.best_value < 3e-3
    assert first.importance_interval[0] <= first.importance <= first.importance_interval[1]
    assert sum(effect.importance for effect in effects.settings) == pytest.approx(1)
    assert "matters" not in {effect.finding for effect in others}
    assert describe_effects(run, effects).startswith("lr matters")


def test_stopped_trials_are_compared_at_full_length(tmp_path):
    run = stopped_search(tmp_path, 60, by_rate)
    expected = estimate_effects(run).full_length
    truth = np.array([by_rate(trial.params, 9) for trial in run.trials])
    as_stopped = np.array([trial.best("hm").val["hm"] for trial in run.trials])
    assert np.abs(as_stopped - truth).mean() > 0.3
    assert np.abs([expected[t.number] for t in run.trials] - truth).mean() < 0.06


def test_a_setting_that_only_helps_early_is_not_the_most_important(tmp_path):
    def curve(params, epoch):
        head_start = 0.02 * (params["schedule"] == "constant") * (epoch < 3)
        return 0.08 * epoch + head_start + 0.004 * epoch * params["graph_layers"]

    run = stopped_search(tmp_path, 150, curve)
    early = [trial.evaluations[0].val["hm"] for trial in run.trials]
    constant = [trial.params["schedule"] == "constant" for trial in run.trials]
    assert np.corrcoef(early, constant)[0, 1] > 0.8
    effects = estimate_effects(run)
    assert effects.settings[0].name == "graph_layers"


def test_a_setting_is_judged_only_by_the_trials_that_it_applies_to(tmp_path):
    """Trials of one layer have no hidden width, so they say nothing of one, whatever they score."""
    space, rng = runs.make_space(), random.Random(0)
    trials = []
    for number in range(30):
        params = runs.draw(space, rng) | {"graph_layers": 1}
        params.pop("graph_hidden_dim", None)
        if number < 6:
            params |= {"graph_layers": 2, "graph_hidden_dim": 1024}
        score = 0.7 if params["graph_layers"] == 1 else 0.5
        curve = [score + rng.gauss(0, 0.005) for _ in range(9)]
        trials.append(runs.trained(number, params, curve))
    run = Run(tmp_path, "id", space, "made up", "", RUNGS, trials=trials)
    effects = {effect.name: effect for effect in estimate_effects(run).settings}
    assert "graph_hidden_dim" not in effects  # Only one width was ever trained.
    assert effects["graph_layers"].finding == "matters"
    assert effects["graph_layers"].importance > 0.9


def test_pure_noise_is_seldom_taken_for_an_effect(tmp_path):
    findings = []
    for seed in range(12):
        run = stopped_search(tmp_path, 30, lambda params, epoch: 0.08 * epoch, seed)
        findings += [effect.finding for effect in estimate_effects(run).settings]
    assert findings.count("matters") <= 0.05 * len(findings)


def test_too_few_trials_cannot_tell(tmp_path):
    run = stopped_search(tmp_path, 7, by_rate)
    assert estimate_effects(run) is None
    assert "cannot tell" in describe_effects(run, None)


def test_the_likelihood_has_the_gradient_that_it_claims():
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 4)[:, None]
    factors = [
        Factor(rng.random((12, 1)), grid, np.full(4, 0.25), rng.random(12) < 0.8) for _ in range(3)
    ]
    curves = [rng.random(1 + trial % 3) for trial in range(12)]
    likelihood = LearningCurveModel(factors, curves, [1, 3, 9])._negative_log_likelihood
    start = rng.normal(0, 0.3, size=9)
    error = check_grad(lambda x: likelihood(x)[0], lambda x: likelihood(x)[1], start, epsilon=1e-5)
    assert error < 1e-2
