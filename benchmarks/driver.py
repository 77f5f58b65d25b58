"""What a trial costs the driver in a search of 200 and of 2,000, and how many workers it can feed.

A real launch (Ray Tune, Optuna, ASHA, journal, MLflow on SQLite, live leaderboard) searches the
AO-CLEVr space, with trials that answer at once instead of training. It runs to the first size, and
is then extended to the next. The figures are those of the last trials before each size.

`ratio` is the driver's CPU time per trial at the first size ÷ that at the last: 1 if it is level.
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

from benchmarks import synthetic
from protoprop import Metrics
from search.engine.coordinator import Coordinator
from search.engine.jobs import Job, Status, StepReport, WorkerConfig
from search.space import load_space
from search.state.invocation import Invocation
from search.state.records import Evaluation, Run
from search.terminal.live import Terminal
from search.tracking import store, tracking_uri
from search.workflows import launch, resume

EPOCHS = 5
METRICS = [field.name for field in fields(Metrics) if field.compare]
LOSSES = [f"loss_{n}" for n in range(6)]
SPACE = [
    "data.image_size=16",
    "data.images_per_pair=2",
    f"epochs={EPOCHS}",
    "early_terminate.min_epochs=0.125",
    "finalists.top=0",
    "resources.gpus_per_trial=0",
]


class InstantTrainable(tune.Trainable):
    """Reports a noisy learning curve at each rung and each epoch."""

    def setup(self, config: dict[str, Any], context: object, worker_config: WorkerConfig) -> None:  # type: ignore[override]
        self._plan = sorted({*worker_config.rungs, *range(1, EPOCHS + 1)})
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        job = self._job = new_config["job"]
        self._epochs = iter(self._plan[job.recorded :])
        self._random = random.Random(job.trial)
        self._ceiling = self._random.uniform(0.3, 0.9)
        return True

    def step(self) -> dict[str, Any]:
        epoch = next(self._epochs, EPOCHS)  # it may be kept waiting after its job
        score = self._ceiling * epoch / (epoch + 0.5) + self._random.uniform(0, 0.05)
        evaluation = Evaluation(epoch, dict.fromkeys(METRICS, score), dict.fromkeys(LOSSES, score))
        ends: dict[float | None, Status] = {self._job.until: "paused", EPOCHS: "complete"}
        return {"outcome": StepReport(ends.get(epoch, "running"), evaluation)}


@dataclass(frozen=True)
class Call:
    """seconds: wall time within the call. clock: the CPU time of the driver's loop so far."""

    trial: int
    seconds: float
    clock: float


@contextmanager
def timed_calls() -> Iterator[tuple[list[Call], list[Call]]]:
    """The suggestions and the reports of the launches within."""
    suggestions: list[Call] = []
    reports: list[Call] = []

    class TimedCoordinator(Coordinator):
        asked = 0.0  # in `has_work`, which makes the suggestion that `next_job` then hands out

        def has_work(self) -> bool:
            started, found = time.perf_counter(), super().has_work()
            self.asked += time.perf_counter() - started
            return found

        def next_job(self) -> Job | None:
            started, self.asked = time.perf_counter() - self.asked, 0.0
            if job := super().next_job():
                suggestions.append(_call(job.trial, started))
            return job

        def record(self, number: int, outcome: StepReport) -> bool:
            started = time.perf_counter()
            goes_on = super().record(number, outcome)
            reports.append(_call(number, started))
            return goes_on

    with patch("search.workflows.launch.Coordinator", TimedCoordinator):
        yield suggestions, reports


def _call(trial: int, started: float) -> Call:
    return Call(trial, time.perf_counter() - started, time.thread_time())


def mlflow_seconds(run: Run, count: int) -> float:
    """CPU time per trial, if each report is written by itself.

    That is the worst case, and the usual one with real trials. Instant ones share their writes.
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
    space = load_space("aoclevr", SPACE + overrides, trials=size)
    data = resume.checked_data(space.data)
    with (
        resume.open_run(resume.new_run(folder / "run", space, data)) as journal,
        Terminal(journal.run.folder) as terminal,
        patch("search.engine.trainable.TrialTrainable", InstantTrainable),
        patch("search.workflows.launch.retrain_lost_models", return_value=False),  # it stores none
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
    suggestions, reports = (
        [c for c in calls if c.clock >= start] for calls in (suggestions, reports)
    )
    loop = (reports[-1].clock - start) / window
    mlflow = mlflow_seconds(journal.run, window)
    return {
        "suggestion_ms": round(1e3 * statistics.fmean(call.seconds for call in suggestions), 1),
        "report_ms": round(1e3 * statistics.fmean(call.seconds for call in reports), 1),
        "reports_per_trial": round(len(reports) / window, 1),
        # Suggestions and reports, with Tune's own work, the leaderboard and summary.json.
        "loop_cpu_ms_per_trial": round(1e3 * loop, 1),
        "mlflow_cpu_ms_per_trial": round(1e3 * mlflow, 1),
        "memory_mb": round(memory / 1e6),
        # The two threads share Python's lock, so their times add up.
        "trials_per_minute": round(60 / (loop + mlflow)),
    }


def main() -> None:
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
        sizes = {n: measure(folder, n, options.window, options.set) for n in sorted(options.sizes)}
    first, last = (sizes[n]["trials_per_minute"] for n in (min(sizes), max(sizes)))
    result = {
        "ratio": round(last / first, 2),
        "sizes": sizes,
        # With the driver busy half the time, so that few reports have to queue.
        "workers_fed_per_minute_of_trial": last // 2,
        "hardware": synthetic.hardware(torch.device("cpu")),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
