import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import replay
from benchmarks.replaying import measures
from benchmarks.replaying.searches import Product, Random, StockAsha, StockTpe
from benchmarks.replaying.simulation import simulate
from benchmarks.replaying.tables import GRID, HELD_OUT_GRID, read_grid, read_taskset

RATES = (1e-4, 5e-4, 2e-3, 5e-3)


@pytest.fixture
def tables(tmp_path):
    """Seed 0 likes high rates and seed 1 low ones. The highest diverges in epoch 3 of seed 1."""
    fixed = {"lambda_hsic": 10.0, "graph_layers": 2, "lambda_clst": 0.01, "val_auc_exact": 0.1}
    rows = [
        fixed | {"lr": lr, "seed": seed, "epoch": float(epoch), "val_hm": level * epoch / 100}
        for seed, levels in enumerate([(1, 2, 3, 4), (9, 8, 7, 6)])
        for lr, level in zip(RATES, levels, strict=True)
        for epoch in range(1, 3 if (seed, lr) == (1, 5e-3) else 11)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "grid.parquet")
    return read_grid(tmp_path / "grid.parquet")


def grid_search(table, **stopping):
    return Product(table, table.prior, 0, method="grid", early_terminate=stopping)


def test_the_leader_is_chosen_on_one_seed_and_scored_on_the_other(tables):
    found = simulate(tables[0], grid_search(tables[0], type="none"), trials=9)
    assert [trial.params["lr"] for trial in found.trials] == [2e-3, 1e-4, 5e-4, 5e-3]
    # Half of the prior, the prior, the prior still, and the leader that diverges on seed 1.
    assert found.quality(np.array([0.5, 1, 3.5, 4])) == pytest.approx([0.35, 0.7, 0.7, 0.12])


def test_stopped_and_diverged_trials_cost_only_what_they_ran(tables):
    found = simulate(tables[0], grid_search(tables[0], min_epochs=1), trials=9)
    assert [trial.state for trial in found.trials] == ["complete", "pruned", "pruned", "complete"]
    assert found.ends() == pytest.approx([1, 1.1, 1.2, 2.2])
    found = simulate(tables[1], grid_search(tables[1], type="none"), trials=9)
    assert (found.trials[-1].state, found.trials[-1].epochs) == ("diverged", 2)


@pytest.mark.parametrize(("workers", "wall"), [(1, 4), (2, 2), (3, 2), (256, 1)])
def test_workers_share_the_trials(tables, workers, wall):
    found = simulate(tables[0], Random(tables[0], {}, 0), workers=workers, trials=9)
    assert sorted(found.rows) == [0, 1, 2, 3]
    assert found.ends().max() == wall


@pytest.mark.parametrize("search", [StockAsha, StockTpe, Product])
def test_a_replay_stops_trials_and_repeats_exactly(search):
    table = read_grid()[0]
    first, second = (simulate(table, search(table, table.prior, 3), trials=20) for _ in range(2))
    assert first.trials == second.trials
    assert {trial.state for trial in first.trials} >= {"complete", "pruned"}


def test_a_saving_counts_only_from_when_the_quality_is_kept():
    random = np.minimum(measures.RANDOM_TIMES, 20) / 20
    times = measures.TIMES
    assert measures.saving(np.where(times >= 4, 1, 0), random, 32) == 5
    assert measures.saving(np.where((times < 2) | (times >= 10), 1, 0), random, 32) == 2
    assert measures.saving(np.where(times < 15, 1, 0), random, 32) == 0
    assert measures.saving(np.ones_like(times), random, 32) == 20
    assert measures.overall([16, 0]) == pytest.approx(4)


@pytest.mark.parametrize(("path", "seeds"), [(GRID, [0, 1]), (HELD_OUT_GRID, [2, 3, 4, 5])])
def test_the_recorded_grid_is_whole(path, seeds):
    tables = read_grid(path)
    assert [table.name for table in tables] == [f"seed {seed}" for seed in seeds]
    for table in tables:
        assert len(table.settings) == np.prod([len(e["values"]) for e in table.entries.values()])
        assert np.isfinite(table.scores[:, 0]).all()
        assert table.params(table.row(table.prior)) == table.prior


def test_with_more_seeds_a_table_is_scored_on_the_mean_of_the_others():
    own, *others = read_grid(HELD_OUT_GRID)
    assert own.held_out[:, -1] == pytest.approx(np.mean([t.final for t in others], axis=0))


def test_taskset_holds_out_the_test_loss_at_the_best_validation(shared_data):
    table = read_taskset(shared_data / "learning-curves")[1]
    path = sorted((shared_data / "learning-curves").glob("*.parquet"))[1]
    row = pq.read_table(path).slice(7, 1).to_pylist()[0]
    assert table.row(table.params(7)) == 7
    assert -np.log(table.held_out[7, -1]) == pytest.approx(
        row["test_curve"][np.argmin(row["val_curve"])]
    )


def test_the_benchmark_ends_with_its_ratio(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["replay.py", "--seeds", "2"])
    replay.main()
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["ratio"] == result["ratios"]["ours"]
    assert {"stock ASHA", "stock TPE + ASHA", "ours, worst prior"} < result["ratios"].keys()
