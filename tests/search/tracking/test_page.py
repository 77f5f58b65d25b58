"""What people see in `mlflow ui`."""

import socket
from contextlib import suppress
from urllib.request import urlopen

import pytest

from search.space import load_space
from search.state.ranking import winner
from search.tracking import sync, view
from tests.search.commands import mlflow_runs
from tests.search.report import runs
from tests.search.tracking.searches import children, parents, serving, wait_until


def test_a_real_search_has_scores_by_rung_and_system_metrics(finished):
    (parent,), trials = mlflow_runs(finished.folder)
    first = next(trial for trial in trials if trial.data.tags["trial"] == "0")
    for rung in finished.read().rungs:
        scores = [e.val["hm"] for e in finished.read().trials[0].evaluations if e.epoch <= rung]
        assert first.data.metrics[f"val_hm_at_epoch_{rung:g}"] == max(scores)
    for run in parent, first:
        assert run.data.metrics["system/process_memory_usage_megabytes"] > 100
    assert "**For a paper: test HM" in parent.data.tags["mlflow.note.content"]


def test_searches_in_one_experiment_are_told_apart_and_have_their_importances(client, tmp_path):
    searches = [runs.searched(tmp_path / n / "shoes", 20, id=n * 8) for n in "ab"]
    names = []
    for run in searches:
        sync(run, pytest.fail)
        (parent,) = parents(client, run)
        names += [each.info.run_name for each in (parent, *children(client, parent))]
        shares = {k: v for k, v in parent.data.metrics.items() if k.startswith("importance/")}
        assert max(shares, key=shares.get) == "importance/lr"
    assert len(set(names)) == len(names)
    assert "tags.`search`" in client.get_experiment_by_name("shoes").tags[view.TAG]


def test_a_description_that_a_user_has_edited_stays(client, tmp_path):
    run = runs.searched(tmp_path / "run", 10, seeds=2)
    sync(run, pytest.fail)
    (parent,) = parents(client, run)
    client.set_tag(parent.info.run_id, "mlflow.note.content", "mine")
    sync(runs.add_test(run), pytest.fail)
    assert parents(client, run)[0].data.tags["mlflow.note.content"] == "mine"


def is_up(address):
    with suppress(OSError), urlopen(f"{address}/health"):
        return True


@pytest.mark.slow
def test_the_leaderboard_shows_winner_state_and_settings_at_1600_px(client, browser, tmp_path):
    space = load_space("aoclevr", ["epochs=9"], data="builtin:shapes")
    run = runs.add_test(runs.searched(tmp_path / "run", 20, seeds=2, space=space))
    sync(run, pytest.fail)
    (parent,) = parents(client, run)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
    address, experiment = f"http://127.0.0.1:{port}", parent.info.experiment_id
    with serving(port), browser.new_context(viewport={"width": 1600, "height": 900}) as context:
        wait_until(lambda: is_up(address))
        page = context.new_page()
        page.set_default_timeout(120_000)
        # MLflow opens its assistant on a first visit only.
        page.add_init_script(
            "localStorage.setItem('mlflow.assistant.fab.autoOpenedOnFirstLoad_v1', 'true')"
        )
        page.goto(f"{address}/{view.page(experiment)}")
        mark = page.locator('.ag-cell[col-id="tags.`winner`"]', has_text="yes")
        row = page.locator(f'.ag-row[row-index="{mark.locator("..").get_attribute("row-index")}"]')
        assert f"trial {winner(run).trial.number} of" in "".join(row.all_inner_texts())
        table = page.locator(".ag-root").bounding_box()
        columns = ["tags.`winner`", "tags.`state`", *(f"params.`{p.name}`" for p in space.searched)]
        for column in columns:
            box = page.locator(f'.ag-header-cell[col-id="{column}"]').bounding_box()
            assert box["x"] + box["width"] <= table["x"] + table["width"], column

        page.goto(f"{address}/#/experiments/{experiment}/runs/{parent.info.run_id}")
        page.get_by_text("For a paper: test HM").wait_for()
        assert page.get_by_text("lr matters").is_visible()
