"""Running a sweep over one setting, for both the `sweep` command and `SearchRun.sweep`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from protoprop.support.errors import InputError
from search.api.follow_up import cluster_with_gpus
from search.errors import SearchError, translate_os_errors
from search.report.sweep import Sweep
from search.space import Value
from search.state import journal
from search.state.invocation import Invocation
from search.terminal.live import SweepProgress
from search.workflows.sweep import plan_sweep, train_sweep


@dataclass(frozen=True)
class SweepRequest:
    """What a sweep was asked to do.

    Args:
        invocation: The command that the sweep's journal records as the way to resume it.
        param: The setting to vary.
        values: Its values, or None for those of the space.
        seeds: How many trainings each value gets.
        data: Where the data is now, or None if it has not moved.
        address: The Ray cluster to train on, if any, or "local" for this machine.
    """

    invocation: Invocation
    param: str
    values: Sequence[Value] | None
    seeds: int
    data: str | None
    address: str | None


def run_sweep(folder: Path, request: SweepRequest) -> Sweep:
    """Train what the sweep still lacks, and write its table and plot to `sweeps/PARAM`.

    It needs the main thread, and a process with no Ray session.

    Args:
        folder: The folder of a finished search.
        request: What to vary.

    Returns:
        The validation scores at each value.

    Raises:
        InputError: The search has no winner, or the setting, a value or `seeds` is not valid.
        SearchError: No training gave a score.
    """
    if request.seeds < 1:
        raise InputError(f"--seeds {request.seeds}: it must be at least 1.")
    run = journal.read_run(folder)
    configurations = plan_sweep(run, request.param, request.values)
    with translate_os_errors():
        sweep = train_sweep(
            run,
            request.param,
            configurations,
            request.seeds,
            invocation=request.invocation,
            data=request.data,
            address=request.address or cluster_with_gpus(run),
            display=SweepProgress(request.param),
        )
        if not any(point.scores for point in sweep.points):
            raise SearchError(f"no training gave a score. The causes are in {sweep.folder}/logs.")
        sweep.save()
    return sweep
