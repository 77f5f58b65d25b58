"""A head with no GPU, and a worker with a simulated one that joins late."""

import itertools
import json

import pyarrow.parquet as pq
import pytest

import protoprop
from protoprop.data import open_dataset
from search.state import journal
from tests.protoprop.backbones.repositories import save_small_backbone
from tests.protoprop.data.builders import aoclevr_dataset
from tests.search.cluster.conftest import IN_A_LAB
from tests.search.cluster.lab import CHECKOUT
from tests.search.cluster.searching import (
    EPOCHS,
    NO_DASHBOARD,
    PROTOPROP,
    SEARCH,
    gate_after,
    simulate_gpu,
    trials_past,
    while_running,
    write_space,
)

pytestmark = IN_A_LAB

CUT_DOWN = (
    *("backbone=small", "weights=small.pt", "freeze=[none,all]", "data.image_size=16"),
    *("epochs=3", "batch_size=16", "validation.folds=1"),
    *("graph_hidden_dim=256", "finalists.top=1", "finalists.seeds=2", "ensemble=2"),
)


def test_the_papers_search_waits_for_a_gpu_and_computes_nothing_on_a_cpu(lab):
    head, worker = lab.machine("head", checkout=True), lab.machine("one")
    simulate_gpu(head, visible=False)
    simulate_gpu(worker)
    data = aoclevr_dataset(head.home / "data", per_pair=8)
    save_small_backbone(head.home / "small.pt")
    head.start_ray(f"--num-cpus 2 {NO_DASHBOARD}")
    changes = " ".join(f"--set '{change}'" for change in CUT_DOWN)
    search, log = head.start(
        f"{SEARCH} --space {CHECKOUT}/spaces/aoclevr.yaml --data data --address auto --test "
        f"--trials 4 {changes}"
    )
    while_running(search, log, lambda: "has no GPU yet" in log.read_text(), "the search to wait")
    worker.start_ray("--num-cpus 2 --num-gpus 1")
    assert search.wait() == 0, log.read_text()

    run = journal.read_run(head.home / "runs" / "aoclevr")
    assert {(trial.node, trial.device) for trial in run.trials} == {("one", "Simulated GPU")}
    assert {trial.params["freeze"] for trial in run.trials} == {"none", "all"}
    assert "1 × Simulated GPU, 2 at a time" in log.read_text()
    pairs = itertools.combinations(run.trials, 2)
    assert any(max(a.started, b.started) < min(a.ended, b.ended) for a, b in pairs)

    # With no address, they find the cluster's GPUs themselves.
    assert "Using the Ray cluster's GPUs" in head.run(f"{PROTOPROP} refit runs/aoclevr")
    head.run(f"{PROTOPROP} data audit runs/aoclevr --address auto")
    assert json.loads((run.folder / "audit.json").read_text())["images"] > 0
    sweep = "sweep runs/aoclevr --param lambda_hsic --values 0,10 --seeds 1 --address auto"
    head.run(f"{PROTOPROP} {sweep}")
    swept = journal.read_run(run.folder / "sweeps" / "lambda_hsic").trials
    assert [(trial.node, trial.state) for trial in swept] == [("one", "complete")] * 2
    assert not (head.home / "devices").read_text()
    assert set((worker.home / "devices").read_text().split()) == {"cuda"}

    # What the worker found is what the model answers here, under the user's own file names.
    tested = pq.read_table(run.folder / "test" / "predictions.parquet").to_pydict()
    test = open_dataset(protoprop.DataConfig(str(data))).test
    assert tested["image"] == list(test.files)
    images = [test.path(row) for row in range(len(test))]
    answers = [first.probability for (first,) in protoprop.load(run.folder).predict(images)]
    assert answers == pytest.approx(tested["probability"], abs=1e-3)
    assert protoprop.load(run.folder / "refit").card.result["refit"]


def test_a_signal_ends_the_wait_for_a_node_and_trials_move_to_a_gpu_that_joins(lab):
    head, plain, with_gpu = lab.machine("head", checkout=True), *map(lab.machine, ("one", "two"))
    simulate_gpu(with_gpu)
    write_space(head.home)
    head.start_ray(f"--num-cpus 0 {NO_DASHBOARD}")
    command = f"echo $$ > pid; exec {SEARCH} --space lab.yaml --trials 2 --address auto"

    def waiting():
        search, log = head.start(command)
        while_running(search, log, lambda: "Waiting for the cluster" in log.read_text(), "a wait")
        return search, log

    for name, status in ("INT", 130), ("TERM", 143):
        search, log = waiting()
        head.run(f"kill -{name} $(cat pid)")
        assert search.wait(60) == status and "Run the same command" in log.read_text()

    search, log = waiting()
    gate_after(2, plain)
    plain.start_ray("--num-cpus 1")
    folder = head.home / "runs" / "lab"
    (before,) = while_running(search, log, lambda: trials_past(2, folder), "a checkpoint")
    assert before.device == "cpu" and "trials train on CPUs" in log.read_text()
    with_gpu.start_ray("--num-cpus 1 --num-gpus 1")
    assert search.wait() == 0, log.read_text()

    first, second = journal.read_run(folder).trials
    assert "A node with a GPU has joined" in log.read_text()
    assert (first.device, second.device, first.workers_lost) == (*["Simulated GPU"] * 2, 0)
    assert first.evaluations[:2] == before.evaluations
    assert [evaluation.epoch for evaluation in first.evaluations] == list(range(1, EPOCHS + 1))
