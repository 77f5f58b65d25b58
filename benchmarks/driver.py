"""Measure what a trial costs the driver among 200 and 2,000, and how many workers it can feed.

A real launch (Ray Tune, Optuna, ASHA, journal, MLflow on SQLite, live leaderboard) searches the
AO-CLEVr space, with trials that answer at once instead of training. It runs to the first size, and
is then extended to the next. The figures are those of the last trials before each size.

`ratio` is the driver's CPU time per trial at the first size ÷ that at the last: 1 if it is flat.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path[0] = str(Path(__file__).parents[1])

import psutil
import torch
from ray import tune
from typing_extensions import override

from benchmarks import synthetic
from protoprop import Metrics
from search.engine.coordinator import Coordinator
from search.engine.jobs import JOB_KEY, REPORT_KEY, Job, Status, StepReport, WorkerConfig
from search.space import load_space
from search.state.invocation import Invocation
from search.state.records import Evaluation, Run
from search.terminal.live import Terminal
from search.tracking import store, tracking_uri
from search.workflows import launch, resume

EPOCHS = 5
METRICS = [field.name for field in fields(Metrics) if field.compare]
LOSSES = [f"loss_{number}" for number in range(6)]
SPACE = [
    "data.image_size=16",
    "data.images_per_pair=2",
    f"epochs={EPOCHS}",
    "early_terminate.min_epochs=0.125",
    "finalists.top=0",
    "resources.gpus_per_trial=0",
]


class InstantTrainable(tune.Trainable):
    """A trainable that only reports a noisy learning curve, at each rung and each epoch."""

    @override
    def setup(self, config: dict[str, Any], worker_config: WorkerConfig, **_: object) -> None:  # type: ignore[override]
        self._plan = sorted({*worker_config.rungs, *range(1, EPOCHS + 1)})
        self.reset_config(config)

    @override
    def reset_config(self, new_config: dict[str, Any]) -> bool:
        job = self._job = new_config[JOB_KEY]
        self._epochs = iter(self._plan[job.recorded :])
        self._random = random.Random(job.trial)
        self._ceiling = self._random.uniform(0.3, 0.9)
        return True

    @override
    def step(self) -> dict[str, Any]:
        epoch = next(self._epochs, EPOCHS)  # It may be kept waiting after its job.
        score = self._ceiling * epoch / (epoch + 0.5) + self._random.uniform(0, 0.05)
        evaluation = Evaluation(epoch, dict.fromkeys(METRICS, score), dict.fromkeys(LOSSES, score))
        statuses: dict[float | None, Status] = {self._job.until: "paused", EPOCHS: "complete"}
        return {REPORT_KEY: StepReport(statuses.get(epoch, "running"), evaluation)}


@dataclass(frozen=True)
class Call:
    """One timed call to the coordinator.

    Args:
        trial: The number of the trial that it was for.
        seconds: The wall time within the call.
        clock: The CPU time that the driver's loop had used by its end.
    """

    trial: int
    seconds: float
    clock: float


@contextmanager
def timed_calls() -> Iterator[tuple[list[Call], list[Call]]]:
    """Time the coordinator of any launch within, and yield its suggestions and its reports."""
    suggestions: list[Call] = []
    reports: list[Call] = []

    class TimedCoordinator(Coordinator):
        # `has_work` makes the suggestion that `next_job` then hands out, so its time counts too.
        has_work_seconds = 0.0

        def has_work(self) -> bool:
            started = time.perf_counter()
            has_work = super().has_work()
            self.has_work_seconds += time.perf_counter() - started
            return has_work

        def next_job(self) -> Job | None:
            started = time.perf_counter() - self.has_work_seconds
            self.has_work_seconds = 0.0
            job = super().next_job()
            if job:
                suggestions.append(_call(job.trial, started))
            return job

        def record(self, number: int, outcome: StepReport) -> bool:
            started = time.perf_counter()
            continues = super().record(number, outcome)
            reports.append(_call(number, started))
            return continues

    with patch("search.workflows.launch.Coordinator", TimedCoordinator):
        yield suggestions, reports


def _call(trial: int, started: float) -> Call:
    return Call(trial, time.perf_counter() - started, time.thread_time())


def mlflow_seconds(run: Run, count: int) -> float:
    """Write copies of a run's last `count` trials to a copy of its MLflow store, report by report.

    That is the worst case, and the usual one with real trials. Instant ones share their writes.

    Returns:
        The CPU time per trial.
    """
    from search.tracking.mirror import Mirror

    copy = shutil.copy(run.folder.parent / "mlflow.db", run.folder / f"{len(run.trials)}.db")
    mirror = Mirror(store.connect(f"sqlite:///{copy}"), run, progress=lambda: None)
    started = time.thread_time()
    for number, trial in zip(itertools.count(len(run.trials)), run.trials[-count:]):
        for reported in range(len(trial.evaluations) + 1):
            state = trial.state if reported == len(trial.evaluations) else "running"
            evaluations = trial.evaluations[:reported]
            step = replace(trial, number=number, state=state, evaluations=evaluations)
            mirror.write_trial(run, step, live=True)
    return (time.thread_time() - started) / count


def measure(folder: Path, size: int, window: int, overrides: list[str]) -> dict[str, float]:
    """Run or extend the search to `size` trials, and return the figures of the last `window`."""
    space = load_space("aoclevr", SPACE + overrides, trials=size)
    data = resume.checked_data(space.data)
    with (
        resume.open_for_launch(resume.new_run(folder / "run", space, data)) as journal,
        Terminal(journal.run.folder) as terminal,
        patch("search.engine.trainable.TrialTrainable", InstantTrainable),
        # The instant trainable stores no models, which must not count as lost.
        patch("search.workflows.launch.retrain_lost_models", return_value=False),
        timed_calls() as (suggestions, reports),
    ):
        launch.launch(
            journal,
            data.dataset,
            Invocation("search", {}),
            time.time(),
            None,
            terminal,
            conclude=lambda ended: None,
        )
    memory = psutil.Process().memory_info().rss

    start = next(call.clock for call in suggestions if call.trial >= size - window)
    suggestions = [call for call in suggestions if call.clock >= start]
    reports = [call for call in reports if call.clock >= start]
    loop = (reports[-1].clock - start) / window
    mlflow = mlflow_seconds(journal.run, window)
    return {
        "suggestion_ms": round(1e3 * statistics.fmean(call.seconds for call in suggestions), 1),
        "report_ms": round(1e3 * statistics.fmean(call.seconds for call in reports), 1),
        "reports_per_trial": round(len(reports) / window, 1),
        # This covers suggestions and reports, Tune's own work, the leaderboard and summary.json.
        "loop_cpu_ms_per_trial": round(1e3 * loop, 1),
        "mlflow_cpu_ms_per_trial": round(1e3 * mlflow, 1),
        "memory_mb": round(memory / 1e6),
        # The two threads share Python's lock, so their times add up.
        "trials_per_minute": round(60 / (loop + mlflow)),
    }


def main() -> None:
    """Measure the driver at each size of search, and print the figures as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--window", type=int, default=100, help="trials measured at each size")
    parser.add_argument("--set", action="append", default=[], help="as for `protoprop search`")
    options = parser.parse_args()

    # The leaderboard is drawn as on a terminal, and thrown away.
    os.environ.update(FORCE_COLOR="1", RAY_ADDRESS="", MLFLOW_TRACKING_URI="")
    with (
        synthetic.scratch_folder() as folder,
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),
    ):
        os.chdir(folder)
        store.configure()
        store.connect(tracking_uri())
        sizes = {
            size: measure(folder, size, options.window, options.set)
            for size in sorted(options.sizes)
        }
    first = sizes[min(sizes)]["trials_per_minute"]
    last = sizes[max(sizes)]["trials_per_minute"]
    result = {
        "ratio": round(last / first, 2),
        "sizes": sizes,
        # This keeps the driver busy half the time, so that few reports have to queue.
        "workers_fed_per_minute_of_trial": last // 2,
        "hardware": synthetic.hardware(torch.device("cpu")),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
