import pytest
import torch

from protoprop.data import open_dataset
from search.state.records import Run
from search.workflows import estimate
from tests.search.cluster.spaces import space


@pytest.mark.parametrize(("cpus", "at_once"), [(1, 8), (4, 2)])
def test_a_step_is_timed_with_the_threads_of_a_trial(cpus, at_once, monkeypatch, tmp_path):
    threads, probe, before = [], estimate.measure_cost, torch.get_num_threads()

    def watched(*arguments):
        threads.append(torch.get_num_threads())
        torch.set_num_threads(1)
        return probe(*arguments)

    monkeypatch.setattr(estimate, "measure_cost", watched)
    monkeypatch.setattr(estimate, "usable_cpus", lambda: 8)
    small = space(resources={"cpus_per_trial": cpus, "gpus_per_trial": 0})
    found = estimate.estimate(Run(tmp_path, "id", small, "shapes", ""), open_dataset(small.data))
    assert (threads, found.parallel_trials, torch.get_num_threads()) == ([cpus], at_once, before)
