"""GPUs that are there but cannot be used. A plain file stands for a GPU's device."""

import platform
from copy import copy
from unittest.mock import Mock

import pytest
import ray
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from protoprop.data.images import batches
from protoprop.support import devices
from protoprop.support.errors import InputError
from search.cluster import placement, preflight, sizing
from search.cluster.hosts import minimum_request
from search.cluster.nodes import Node, live_nodes
from search.cluster.sizing import GIB, NodeShape
from tests.search.cluster.spaces import space

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
NODE = Node("id", "one", NodeShape(16, 2))


@pytest.mark.parametrize(
    ("capability", "runs"), [((6, 1), False), ((7, 0), False), ((8, 9), True), ((13, 0), True)]
)
def test_a_build_runs_on_the_gpus_that_it_has_code_for(capability, runs):
    assert devices.has_kernels(CUDA_13, capability) == runs


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_an_unusable_gpu_stops_a_training_unless_it_is_hidden(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices.gpu_problem, "__defaults__", (tmp_path,))
    (tmp_path / "nvidiactl").touch()
    assert devices.training_device().type == "cpu"

    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=r"GPU cannot be used.*(driver|without CUDA).*For the CPU"):
        devices.training_device()
    with pytest.raises(InputError, match=r"cannot train: .*GPU cannot be used"):
        list(preflight._gpus())
    with pytest.warns(UserWarning, match="GPU cannot be used"):
        assert devices.default_device().type == "cpu"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.training_device().type == "cpu"


def test_trials_are_packed_by_the_fullest_gpu(monkeypatch):
    monkeypatch.setattr(placement, "_measure_peak", lambda *_: 6 * GIB)
    found = {NODE: preflight.NodeInventory("x86", "2", (("A100", 80 * GIB), ("A100", 20 * GIB)))}
    part = placement.allocate_gpu(space(run_cap=64), None, found, lambda notice: None)
    assert part == sizing.GpuAllocation(0.5, spare_bytes=1.5 * GIB)


@settings(derandomize=True, deadline=None)
@given(peak=st.integers(0, 30 * GIB), total=st.integers(8 * GIB, 140 * GIB))
def test_the_trials_on_a_gpu_and_the_images_that_they_keep_there_fit_it(peak, total):
    trials = sizing.trials_in_gpu_memory(peak, total)
    part = sizing.measured_allocation(1 / trials, peak, total)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=total))
        patch.setattr(batches, "_limit", copy(batches._limit))
        batches.limit_resident_rows(part.share, part.spare_bytes)
        images = 2 * batches._room_for_a_split(torch.device("cuda"))
    assert trials * images <= 0.3001 * total
    assert trials * (peak + images) <= max(total, peak)


def test_apple_silicons_gpu_is_not_one_to_train_on(monkeypatch):
    listed = {"NodeID": "id", "NodeManagerHostname": "mac", "NodeManagerAddress": "127.0.0.1"}
    listed |= {"Alive": True, "Resources": {"CPU": 8, "GPU": 1, "accelerator_type:M2": 1}}
    monkeypatch.setattr(ray, "nodes", lambda: [listed])
    assert minimum_request(space().resources, live_nodes()).gpus == 1
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert minimum_request(space().resources, live_nodes()).gpus == 0
