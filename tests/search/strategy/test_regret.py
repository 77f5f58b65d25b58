"""The regret benchmark, and what only many simulated searches can show of the scheduler."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.replaying import measures
from benchmarks.replaying.product import Product
from benchmarks.replaying.simulation import START_COST, Case, simulate
from benchmarks.replaying.stock import Asha, TpeHyperband
from benchmarks.replaying.tables import GRID, Column, Table, read_family
from search.state.cost import cost
from search.state.ranking import score, winner
from search.state.result import SearchResult
from tests.search.commands import ROOT


def bowl(rows=60, epochs=9, seeds=1, noise=0.0, seed=0):
    """Scores rise toward a level that is highest in the middle of the square."""
    rng = np.random.default_rng(seed)
    places = rng.random((2, rows))
    level = 0.7 - 0.3 * ((places - 0.5) ** 2).sum(axis=0)
    reached = level + rng.normal(0, noise, (seeds, rows))
    scores = reached[..., None] * np.sqrt(np.arange(1, epochs + 1) / epochs)
    return Table([Column(values, 0) for values in places], scores, level)


@pytest.fixture
def curves(tmp_path):
    rng = np.random.default_rng(0)
    level, kind = rng.random(30), rng.integers(2, size=30)
    val = (level[:, None] + 1 / np.arange(1, 7)).tolist()
    val[0][2] = float("nan")
    columns = {"rate": level, "same": [1] * 30, "cat:opt:a": kind, "cat:opt:b": 1 - kind}
    pq.write_table(pa.table(columns | {"val_curve": val}), tmp_path / "task.parquet")
    return tmp_path


def test_a_table_is_read_whatever_its_hyperparameters(curves):
    ((table,),) = read_family(curves).values()
    assert [(column.levels, column.ordered) for column in table.columns] == [(30, True), (2, False)]
    assert np.isnan(table.scores[0, 0]).tolist() == [False, False, True, True, True, True]
    regrets = table.regret(np.arange(30))
    assert (regrets.min(), np.median(regrets)) == pytest.approx((0, 100))


def test_the_grid_is_scored_on_seeds_that_the_search_never_sees():
    tables = read_family(GRID)["grid"]
    seen_later = np.nan_to_num(tables[3].scores).max(axis=2).mean(axis=0)
    assert len(tables) == 6 and tables[0].held_out == pytest.approx(seen_later)


def test_the_expected_regret_of_random_search_is_exact():
    table, rng = bowl(noise=0.05), np.random.default_rng(0)
    draws = np.array([rng.permutation(60)[:5] for _ in range(4000)])
    chosen = draws[np.arange(4000), table.scores[0, draws, -1].argmax(axis=1)]
    assert measures.random_regret(table, 5) == pytest.approx(table.regret(chosen).mean(), rel=0.05)


@pytest.mark.parametrize("tuner", [Product, Asha, TpeHyperband])
def test_a_simulated_search_keeps_its_budget_and_repeats_exactly(tuner):
    case = Case(bowl(), 6, seed=1, workers=3)
    first = simulate(case, tuner(case))
    assert first == simulate(case, tuner(case))
    assert 5.5 < first.spent < 6.2 and first.wall < 0.6 * first.spent


def test_each_round_of_the_race_runs_side_by_side():
    case = Case(bowl(rows=20, seeds=3, noise=0.05), 80, seed=0, workers=64)
    product = Product(case)
    found = simulate(case, product)
    assert sum(trial.role == "selection" for trial in product.run.trials) > 30
    assert found.wall < 7  # the search, four rounds and the winner's seeds


def test_what_diverged_trials_leave_over_is_spent_side_by_side():
    table = bowl(rows=100, epochs=50)
    table.scores[:, ::4, 5:] = np.nan
    case = Case(table, 80, seed=0, workers=25)
    found = simulate(case, Product(case, finalists={"top": 0}))
    assert found.spent > 76 and found.wall < 6


def test_the_product_counts_what_the_simulation_does():
    case = Case(bowl(rows=200), 12, seed=0)
    product = Product(case, checkpoints={"paused": 2})
    assert simulate(case, product).spent == pytest.approx(cost(product.run).spent + START_COST)


@pytest.mark.slow
def test_the_interval_of_the_winner_covers_its_true_mean_as_often_as_it_claims():
    """Seeds differ by more than configurations do, so that choosing inflates a score most."""
    covered, errors, inflation = [], [], []
    for seed in range(300):
        table = bowl(rows=8, epochs=2, seeds=9, noise=0.05, seed=seed)
        case = Case(table, 14, seed)
        product = Product(case, finalists={"top": 2, "seeds": 3})
        truth, best = (
            table.held_out[simulate(case, product).chosen],
            winner(product.run),
        )
        low, high = SearchResult(product.run).interval
        covered.append(low <= truth <= high)
        errors.append(best.val["hm"] - truth)
        inflation.append(score(best.trial, "hm")[0] - truth)
    assert 0.92 <= np.mean(covered) <= 0.98
    assert abs(np.mean(errors)) < 0.005 < 0.03 < np.mean(inflation)


@pytest.mark.slow
def test_the_last_line_has_each_regret_and_the_ratio(curves):
    command = [sys.executable, ROOT / "benchmarks" / "regret.py", "--curves", curves, "--seeds=2"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = json.loads(printed.splitlines()[-1])
    assert list(result["regret"]) == ["ours", "asha", "tpe_hyperband"]
    assert list(result["regret"]["ours"]) == ["10", "20", "40"] and result["ratio"] >= 0
