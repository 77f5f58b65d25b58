import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search.cluster import requirements, sizing
from search.cluster.machine import usable_cpus, usable_memory
from search.cluster.nodes import Node, WorkerPool, trials_to_submit
from search.cluster.sizing import GIB, NodeShape, ResourceRequest
from search.space.sections import Resources
from tests.search.cluster.spaces import space


@pytest.mark.parametrize(
    ("wanted", "node", "threads", "trials"),
    [
        ({}, NodeShape(16, 0, 64 * GIB), 1, 16),
        ({}, NodeShape(16, 0, 9 * GIB), 4, 4),
        ({}, NodeShape(16, 0, GIB), 9, 1),
        ({"concurrency": 3}, NodeShape(16, 0, GIB), 5, 3),
        ({"concurrency": 40}, NodeShape(16, 0, 64 * GIB), 1, 16),
        ({"cpus_per_trial": 8}, NodeShape(16, 0, 64 * GIB), 8, 2),
    ],
)
def test_cores_are_shared_out_within_memory(wanted, node, threads, trials):
    request = sizing.trial_request(Resources(**wanted), [node], 0, 2 * GIB)
    assert (request.cpus, request.slots(node)) == (threads, trials)


@pytest.mark.parametrize(
    ("wanted", "node", "peak", "trials", "on_a_gpu"),
    [
        ({}, NodeShape(16, 1), 4, 64, 4),
        ({}, NodeShape(16, 1), 30, 64, 1),
        ({}, NodeShape(2, 1), 4, 64, 2),
        ({}, NodeShape(64, 8), 4, 8, 1),
        ({"concurrency": 4}, NodeShape(32, 2), 4, 64, 2),
        ({"cpus_per_trial": 8}, NodeShape(16, 1), 4, 64, 2),
    ],
)
def test_a_gpu_is_packed_only_as_far_as_fits_and_helps(wanted, node, peak, trials, on_a_gpu):
    fitting = sizing.trials_in_gpu_memory(peak * GIB, 24 * GIB)
    assert sizing.gpu_share(Resources(**wanted), [node], fitting, trials) == 1 / on_a_gpu


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.builds(NodeShape, st.integers(1, 96), st.integers(1, 8), st.integers(GIB, 500 * GIB)),
        min_size=1,
        max_size=3,
    ),
    st.integers(0, 40 * GIB),
)
def test_an_automatic_request_runs_somewhere_and_never_overfills_a_gpu(nodes, peak):
    share = sizing.gpu_share(Resources(), nodes, sizing.trials_in_gpu_memory(peak, 40 * GIB), 64)
    request = sizing.trial_request(Resources(), nodes, share, 2 * GIB)
    assert any(request.slots(node) for node in nodes)
    assert all(request.slots(node) * peak <= node.gpus * 40 * GIB for node in nodes)


def test_concurrency_leads_an_autoscaler_up_to_its_limit():
    worker, request = NodeShape(8, 1), ResourceRequest(4, 0.5)
    pools = [
        WorkerPool("gpu", worker, max_workers=3),
        WorkerPool("cpu", NodeShape(8), max_workers=10),
    ]
    head = Node("", "", NodeShape(0), head=True)
    clusters = [[head] + [Node("", "", worker)] * workers for workers in range(4)]
    assert [trials_to_submit(request, nodes, pools) for nodes in clusters] == [1, 4, 6, 6]
    assert [trials_to_submit(request, nodes, []) for nodes in clusters] == [0, 2, 4, 6]
    assert [
        trials_to_submit(request, nodes, [WorkerPool("own", None, 2)]) for nodes in clusters
    ] == [1, 3, 4, 6]


def test_the_most_demanding_configuration_of_each_backbone_is_measured():
    parameters = {
        "backbone": {"values": ["small", "resnet18"]},
        "batch_size": {"min": 8, "max": 100, "q": 8},
        "freeze": {"values": ["all", "stage2"]},
        "graph_layers": {"values": [3, 1], "prior": 1},
        "graph_hidden_dim": {"values": [64, 4096], "when": {"graph_layers": [3]}},
    }
    found = [
        s for s in requirements.largest_configurations(space(parameters)) if s.graph_layers == 3
    ]
    assert [(s.backbone, s.batch_size, s.freeze, s.graph_hidden_dim) for s in found] == [
        ("small", 96, "stage2", 4096),
        ("resnet18", 96, "stage2", 4096),
    ]


def test_adapters_are_measured_with_their_largest_rank():
    parameters = {
        "backbone": "facebook/dinov2-small",
        "freeze": "all",
        "adapter": {"values": ["none", "lora"]},
        "adapter_rank": {"values": [4, 64], "prior": 4, "when": {"adapter": ["lora"]}},
    }
    found = requirements.largest_configurations(space(parameters))
    assert [s.adapter_rank for s in found if s.has_adapters] == [64]


def test_each_value_of_a_methods_own_choice_is_measured():
    choices = {"softmax_pairs": {"values": ["seen", "all"]}, "batch_size": {"values": [8, 32]}}
    found = requirements.largest_configurations(space(choices))
    assert {(s.softmax_pairs, s.batch_size) for s in found} == {("seen", 32), ("all", 32)}


def test_a_frozen_backbone_is_not_charged_for_a_backward_pass():
    def estimate(**parameters):
        return requirements.estimate_main_memory(
            space({"batch_size": 4096} | parameters), on_gpu=False
        )

    cached = estimate(freeze="all", augmentation="flip")
    computed = estimate(freeze="all", augmentation={"values": ["flip", "crop"]})
    assert GIB == cached < computed < estimate() == estimate(freeze={"values": ["all", "none"]})


@pytest.fixture
def large_machine(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.usefixtures("large_machine")
@pytest.mark.parametrize(
    "files",
    [
        {
            "self": "0::/job/step",
            "job/cpu.max": "350000 100000",
            "job/memory.max": "1000000",
            "job/step/cpu.max": "max 100000",
            "job/step/memory.max": "max",
        },
        {
            "self": "4:cpu,cpuacct:/job\n3:memory:/job",
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/job/cpu.cfs_quota_us": "350000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            "memory/job/memory.limit_in_bytes": "1000000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_limits_of_enclosing_cgroups_count(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path / "self", tmp_path) == 3
    assert usable_memory(tmp_path / "self", tmp_path) == 1_000_000


@pytest.mark.usefixtures("large_machine")
def test_affinity_and_slurm_bound_the_cores(monkeypatch, tmp_path):
    assert usable_cpus(tmp_path / "absent") == 32
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "12")
    assert usable_cpus(tmp_path / "absent") == 12
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert usable_cpus(tmp_path / "absent") == 6
