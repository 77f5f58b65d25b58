"""Arguments as people type or pass them, and a caller's process as it was left."""

import json
import shutil
from collections import deque

import numpy as np
import pandas as pd
import pytest

from search.cli.options import read_overrides
from search.space import load_space
from search.space.document import to_json_text
from search.space.sections import budget_seconds, parse_budget
from search.state.records import Evaluation, Trial
from search.strategy.curves import has_collapsed, is_flat
from tests.search.commands import finish

USES_A_RUN = """
import logging, os, sys, warnings
import mlflow, optuna
import search

def setup():
    loggers = map(logging.getLogger, ("mlflow", "alembic", "optuna"))
    variables = {k: v for k, v in os.environ.items() if k.startswith(("MLFLOW", "RAY"))}
    return [(list(each.handlers), each.propagate, each.level) for each in loggers], variables

before, run = setup(), search.open_run(sys.argv[1])
run.trials, run.test()
assert setup() == before, (before, setup())
"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1000000s", 10**6), ("1234567.5s", 1234567.5), ("1.50h", 5400), ("100m", 6000)],
)
def test_a_time_budget_keeps_every_digit(text, expected):
    assert budget_seconds(parse_budget(parse_budget(text))) == expected


def test_a_column_may_be_named_with_an_emoji():
    changes = read_overrides([], ["attribute=🎨 finish"])
    assert load_space("aoclevr", changes, data="builtin:shapes").data.columns == {
        "attribute": "🎨 finish"
    }


@pytest.mark.parametrize(
    "kind", [tuple, set, deque, np.array, pd.Series, iter, lambda _: range(1, 3)]
)
def test_any_sequence_is_a_list_of_values(kind):
    assert json.loads(to_json_text({"graph_layers": kind([1, 2])})) == {"graph_layers": [1, 2]}


@pytest.mark.parametrize(("score", "collapsed"), [(1.0, False), (0.85, False), (0.08, True)])
def test_only_a_low_flat_curve_counts_as_collapsed(score, collapsed):
    trial = Trial(0, {}, evaluations=[Evaluation(epoch, {"hm": score}) for epoch in range(4)])
    assert is_flat(trial, "hm") == has_collapsed(trial, "hm") == collapsed


def test_using_a_run_leaves_the_callers_logging_and_variables_alone(finished, workspace):
    shutil.copytree(finished.run, workspace.run)
    assert finish(workspace.start(workspace.run, entry=("-c", USES_A_RUN))) == ""
