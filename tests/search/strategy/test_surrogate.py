import math
import statistics

import numpy as np
import pytest
from scipy.optimize import approx_fprime

from search.state.records import Evaluation, Trial
from search.strategy.sampling.axes import Axes
from search.strategy.sampling.cube import UnitCube
from search.strategy.sampling.gaussian_process import Kernel, Posterior
from search.strategy.sampling.proposer import Proposer
from tests.search.strategy.test_sampling import MIXED, RUNGS, bowl, make_space, search, trained


def test_the_likelihoods_gradient_is_its_slope():
    rng = np.random.default_rng(0)
    x, y, logs = rng.random((12, 3)), rng.normal(size=12), rng.normal(-0.5, 0.3, 5)

    def misfit(logs):
        return Kernel(np.exp(logs[:3]), *np.exp(logs[3:]))._negative_log_likelihood(x, y)

    slope = approx_fprime(logs, lambda logs: misfit(logs)[0])
    assert np.append(*misfit(logs)[1:]) == pytest.approx(slope, abs=1e-4)


def test_the_model_learns_which_parameter_matters_and_where_it_has_not_looked():
    x = np.random.default_rng(0).random((60, 3))
    y = np.sin(6 * x[:, 0])
    kernel = Kernel.fit(x, y, np.arange(3))
    assert kernel.scales[0] < kernel.scales[1:].min() / 4
    mean, deviation = Posterior(kernel, x, y).predict(np.array([[0.25, 0.5, 0.5], [3, 0.5, 0.5]]))
    assert mean[0] == pytest.approx(math.sin(1.5), abs=0.05) and deviation[1] > 10 * deviation[0]


def test_a_configuration_comes_back_from_the_cube():
    for dense in True, False:
        cube = UnitCube(Axes(make_space("surrogate"), dense).distributions)
        for unit in np.random.default_rng(0).random((100, cube.dimensions)):
            point = cube.point(unit)
            assert cube.point(cube.locate([point])[0]) == pytest.approx(point)


@pytest.mark.parametrize("states", [("complete",), ("pruned",)])
def test_it_finds_the_best_region_from_bad_priors_and_from_stopped_trials_alone(states):
    spaces = make_space("surrogate"), make_space("random")
    ours, blind = ([bowl(t.params) for t in search(space, 40, states)[20:]] for space in spaces)
    assert statistics.fmean(ours) > 0.65 > 0.5 > statistics.fmean(blind)


def test_the_first_trials_lean_toward_the_priors():
    space = make_space("surrogate", {"lr": MIXED["lr"]})
    offsets = [abs(math.log10(trial.params["lr"] / 1e-4)) for trial in search(space, 7)]
    assert max(offsets[3], offsets[6]) < 0.5 < max(offsets)


def test_trials_that_start_together_are_kept_apart():
    parameters = {name: {"min": 0, "max": 1} for name in ("warmup", "hsic_warmup")}
    space = make_space("surrogate", parameters)
    sampler, trials = Proposer(space, RUNGS), []
    for number in range(16):
        trials.append(trial := Trial(number, sampler.propose(trials).params, state="running"))
        if number < 10:
            val = {"hm": sum(trial.params.values()) / 2, "auc_exact": 0}
            trial.state, trial.evaluations = "complete", [Evaluation(9, val)]
    points = np.array([list(trial.params.values()) for trial in trials[10:]])
    gaps = np.linalg.norm(points[:, None] - points, axis=2)[np.triu_indices(6, 1)]
    assert np.median(gaps) > 0.3


def test_no_trial_is_a_near_copy_of_another():
    space = make_space(
        "surrogate", {name: {"min": 0, "max": 1} for name in ("warmup", "lambda_sep")}
    )
    sampler, trials = Proposer(space, RUNGS), []
    for number in range(36):
        params = sampler.propose(trials).params
        val = {"hm": 1 - math.dist(params.values(), (0.3, 0.6)), "auc_exact": 0}
        trials.append(Trial(number, params, state="complete", evaluations=[Evaluation(9, val)]))
    points = np.array([list(trial.params.values()) for trial in trials])
    gaps = [abs(points[:n] - points[n]).max(axis=1).min() for n in range(8, 36)]
    assert min(gaps) > 0.25 / 6
    assert max(trial.evaluations[0].val["hm"] for trial in trials) > 0.95


def test_a_region_that_diverges_is_left():
    space = make_space("surrogate", {"lr": MIXED["lr"]})
    sampler, trials = Proposer(space, RUNGS), []
    for number in range(30):
        params = sampler.propose(trials).params
        trials.append(trained(number, params, "diverged" if params["lr"] > 1e-2 else "complete"))
    assert sum(trial.state == "diverged" for trial in trials[10:]) <= 2
