import copy
import itertools
import math
import random
import statistics
import subprocess
import sys
from dataclasses import replace

import optuna
import pytest
from optuna.trial import TrialState

from search.space import Space
from search.space.sections import SAMPLERS
from search.state.records import Evaluation, Run, Trial
from search.strategy.sampling.export import build_study
from search.strategy.sampling.proposer import Proposer

QUICK_SAMPLERS = [method for method in SAMPLERS if method != "gp"]
RUNGS = (1.0, 3.0)
MIXED = {
    "epochs": {"value": 9},
    "lr": {"min": 1e-5, "max": 1e-1, "distribution": "log_uniform_values", "prior": 1e-4},
    "lambda_hsic": {"values": [50, 0, 1, 5, 10, 25], "prior": 10},
    "lambda_clst": {"min": 0, "max": 0.1, "q": 0.03, "prior": 0.03},
    "prototype_dim": {"min": 16, "max": 512, "distribution": "log_uniform_values", "prior": 64},
    "schedule": {"values": ["constant", "cosine"]},
    "backbone_lr": {"values": [None, 1e-4]},
    "graph_layers": {"values": [1, 2]},
    "graph_hidden_dim": {"values": [256, 512], "when": {"graph_layers": 2}},
}
# (1 + 2 × 2) graphs × 3 × 1 others.
FIFTEEN = {
    "graph_layers": {"values": [1, 2, 3]},
    "graph_hidden_dim": {"values": [256, 512], "when": {"graph_layers": [2, 3]}},
    "lambda_sep": {"min": 0, "max": 0.25, "q": 0.1, "prior": 0.1},
    "lr": {"value": 1e-3},
}


def make_space(method, parameters=MIXED, **keys):
    if method == "grid" and parameters is MIXED:
        parameters = MIXED | {"lr": {"values": [1e-4, 1e-3, 1e-2]}}
    keys = {"name": "test", "data": {}, "sampler": method, "parameters": parameters} | keys
    return Space.model_validate(keys)


def bowl(params):
    """Best at lr 3e-3, which is far from the prior."""
    return math.exp(-((math.log10(params["lr"] / 3e-3)) ** 2) / 2) * 0.9


def trained(number, params, state="complete"):
    epochs = {"complete": (1, 3, 9), "pruned": (1,), "running": (1,), "diverged": (1,)}
    curve = [
        Evaluation(epoch, {"hm": bowl(params) * epoch / (epoch + 1), "auc_exact": 0.1})
        for epoch in epochs.get(state, ())
    ]
    return Trial(number, params, state=state, evaluations=curve)


def search(space, count, states=("complete",)):
    proposer, trials = Proposer(space, RUNGS), []
    for state in itertools.islice(itertools.cycle(states), count):
        if (new := proposer.propose(trials)) is None:
            break
        trials.append(replace(trained(new.number, new.params, state), notes=new.notes))
    return trials


def propose(space, trials):
    return Proposer(space, RUNGS).propose(trials).params


def run_of(space, trials, tmp_path):
    return Run(tmp_path, "id", space, "data", "fingerprint", RUNGS, trials=trials)


EVERY_STATE = ("complete", "pruned", "pruned", "diverged", "complete", "running", "complete")
EVERY_STATE += ("pruned", "failed", "complete", "pruned", "pending", "pruned")


@pytest.mark.parametrize("method", SAMPLERS)
def test_priors_come_first_and_then_new_configurations_inside_the_space(method):
    space = make_space(method)
    configurations = [t.params for t in search(space, 15 if method == "gp" else 60, EVERY_STATE)]
    assert configurations[0] == space.default_params()
    for position, params in enumerate(configurations):
        assert params not in configurations[:position]
        assert params == space.complete(params)
        assert all(space.parameters[name].allows(value) for name, value in params.items())
        assert type(params["prototype_dim"]) is int


@pytest.mark.parametrize("method", QUICK_SAMPLERS)
@pytest.mark.parametrize("states", [("complete",), ("pending",), ("diverged",), ("failed",)])
def test_a_conditional_space_is_covered_exactly_and_then_ends(method, states):
    trials = search(make_space(method, FIFTEEN), 99, states)
    assert len(trials) == len({frozenset(trial.params.items()) for trial in trials}) == 15


@pytest.mark.parametrize("method", SAMPLERS)
@pytest.mark.parametrize("parameters", [{}, {"lr": {"value": 1e-3}}])
def test_a_space_with_nothing_to_search_has_one_trial(method, parameters):
    assert len(search(make_space(method, parameters), 2, ("pending",))) == 1


@pytest.mark.parametrize("method", SAMPLERS)
def test_a_resumed_and_extended_search_suggests_the_same(method):
    trials = search(make_space(method), 15 if method == "gp" else 40, EVERY_STATE)
    extended = make_space(method, run_cap=500, max_hours=3)
    for count in (3, len(trials) - 1):
        renumbered = [replace(t, number=3 * t.number, started=5.0) for t in trials[:count]]
        assert propose(extended, renumbered) == trials[count].params


@pytest.mark.parametrize("method", QUICK_SAMPLERS)
def test_earlier_calls_do_not_change_the_answer(method):
    space, rng = make_space(method), random.Random(0)
    proposer, trials = Proposer(space, RUNGS), search(space, 30, EVERY_STATE)
    for _ in range(15):
        changed = rng.choice(trials)
        changed.state = rng.choice(EVERY_STATE)
        changed.evaluations[:] = trained(0, changed.params, changed.state).evaluations
        some = trials[: rng.randint(20, 30)]
        assert proposer.propose(some).params == propose(space, copy.deepcopy(some))


@pytest.mark.parametrize("method", SAMPLERS)
def test_another_seed_gives_another_search(method):
    first, second = (search(make_space(method, seed=seed), 4) for seed in (0, 1))
    assert [trial.params for trial in first] != [trial.params for trial in second]


def test_qmc_puts_one_point_in_each_sixteenth_of_a_range():
    trials = search(make_space("qmc", {"lr": {"min": 1, "max": 17}}), 17)
    assert sorted(int(trial.params["lr"]) for trial in trials[1:]) == list(range(1, 17))


def test_random_gives_the_ends_of_a_whole_range_their_share():
    parameters = {"lr": MIXED["lr"], "graph_layers": {"min": 1, "max": 3}}
    layers = [
        trial.params["graph_layers"] for trial in search(make_space("random", parameters), 300)
    ]
    assert all(80 <= layers.count(value) <= 120 for value in (1, 2, 3))


@pytest.mark.parametrize("method", ["tpe", "gp"])
def test_stopped_trials_teach_the_sampler_where_to_look(method):
    space = make_space(method, {"lr": MIXED["lr"]})
    trials = search(make_space("qmc", {"lr": MIXED["lr"]}), 30, ("pruned",))
    seeds = range(2 if method == "gp" else 15)
    found = [propose(space.model_copy(update={"seed": s}), trials) for s in seeds]
    assert statistics.median(map(bowl, found)) > 0.75


@pytest.mark.parametrize("method", ["tpe", "gp"])
def test_a_good_start_does_not_make_up_for_diverging(method):
    space = make_space(method, {"lr": MIXED["lr"]})
    trials = search(make_space("qmc", {"lr": MIXED["lr"]}), 30, ("pruned",))
    for trial in trials:
        trial.state = "diverged" if trial.params["lr"] > 5e-4 else "pruned"
    seeds = range(2 if method == "gp" else 15)
    found = [propose(space.model_copy(update={"seed": s}), trials) for s in seeds]
    assert statistics.median(params["lr"] for params in found) < 1e-3


def test_optuna_prints_nothing():
    script = """
from search.strategy.sampling.proposer import Proposer
from search.space import Space
for method in ("tpe", "qmc", "random"):
    parameters = {"lr": {"min": 0.1, "max": 1}}
    space = Space(name="a", data={}, sampler=method, parameters=parameters)
    proposer, trials = Proposer(space, ()), []
    for number in range(12):
        trials.append(proposer.propose(trials))
        trials[-1].state = "diverged"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""


def test_an_exported_study_reopens_with_states_values_and_curves(tmp_path):
    space = make_space("random")
    trials = search(space, 13, EVERY_STATE)
    trials[0].evaluations[1] = Evaluation(3, {"hm": 0.99, "auc_exact": 0.1})
    trials.append(replace(trained(13, trials[0].params), source=0, role="selection"))
    storage = f"sqlite:///{tmp_path}/study.db"
    build_study(run_of(space, trials, tmp_path), storage)

    study = optuna.load_study(study_name="test", storage=storage)
    exported = {trial.user_attrs["trial"]: trial for trial in study.trials}
    assert exported.keys() == set(range(13)) - {5, 11}
    states = [exported[number].state for number in (0, 1, 3, 8)]
    assert states == [TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL, TrialState.FAIL]
    assert study.best_value == 0.99
    assert list(exported[0].intermediate_values.values()) == [
        evaluation.val["hm"] for evaluation in trials[0].evaluations
    ]
    assert exported[1].params | {"epochs": 9} == trials[1].params
