"""Parameters whose values depend on others, and the portfolio."""

import pytest

from protoprop.support.errors import InputError
from search.space import Space, load_space
from search.space.grid import grid
from search.state.records import Evaluation
from search.strategy.sampling.proposer import Proposer

PARAMETERS = {
    "model": {"values": ["protoprop", "crm", "additive"], "prior": "protoprop"},
    "lr": {
        "values": [1e-4, 1e-3],
        "cases": [{"when": {"model": "crm"}, "values": [0.1, 0.2, 0.3]}],
    },
}


def space_with(overrides=(), **keys):
    content = {"data": {"root": "builtin:shapes"}, "parameters": PARAMETERS} | keys
    return load_space(content, overrides)


def test_a_grid_takes_each_case_and_a_space_stores_them():
    space = space_with()
    rates = {("protoprop", 1e-4), ("protoprop", 1e-3), ("additive", 1e-4)}
    assert {(p["model"], p["lr"]) for p in grid(space)} == rates | {
        ("crm", rate) for rate in (0.1, 0.2, 0.3)
    }
    assert Space.model_validate(space.to_dict()) == space


@pytest.mark.parametrize("method", ["surrogate", "tpe", "random"])
def test_a_sampler_keeps_each_method_in_its_own_range(method):
    rates = {
        "min": 1e-4,
        "max": 1e-3,
        "cases": [{"when": {"model": "crm"}, "min": 0.1, "max": 0.3}],
    }
    proposer = Proposer(space_with(parameters=PARAMETERS | {"lr": rates}, sampler=method), ())
    trials = []
    for _ in range(14):
        trials.append(trial := proposer.propose(trials))
        score = {"hm": 0.1 + trial.params["lr"], "auc_exact": 0.5}
        trial.state, trial.evaluations = "complete", [Evaluation(5, score)]
    assert all((t.params["lr"] >= 0.1) == (t.params["model"] == "crm") for t in trials)
    assert len({t.params["lr"] for t in trials if t.params["model"] == "crm"}) > 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parameters": {"lr": {"value": 1, "cases": [{"value": 2}]}}}, "its own when"),
        ({"portfolio": [{"modle": "crm"}]}, "entry 1 .* Did you mean 'model'"),
        ({"portfolio": [{}, {"model": "cge"}]}, "entry 2 .* not among that parameter's values"),
        ({"portfolio": [{"base": "worst"}]}, "Write base: best"),
        ({"limits": {"size_mb": 0}}, "limits.size_mb cannot be 0"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(InputError, match=message):
        space_with(**keys)


def test_a_flag_may_take_away_what_the_portfolio_names():
    assert space_with(["model=cge_full"], portfolio=[{"model": "crm"}]).prior("model") == "cge_full"
