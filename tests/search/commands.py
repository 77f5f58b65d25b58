"""Runs the real `protoprop` command, in a process of its own, on a search that takes seconds."""

import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from search.state import journal
from tests.search.warm import Warm

ROOT = Path(__file__).parents[2]
SPACE = """\
name: tiny
data: {root: "builtin:shapes", image_size: 16, images_per_pair: 16}
run_cap: 6
early_terminate: {type: asha, min_epochs: 1, eta: 2}
finalists: {top: 0}
validation: {folds: 0}
resources: {gpus_per_trial: 0, cpus_per_trial: 1, concurrency: 1}
checkpoints: {every_seconds: 0, keep: 2}
parameters:
  backbone: {value: small}
  weights: {value: none}
  epochs: {value: 6}
  batch_size: {value: 32}
  schedule: {value: cosine}
  augmentation: {value: flip_shift}
  backbone_dim: {value: 32}
  prototype_dim: {value: 16}
  lr: {min: 1e-4, max: 2e-2, distribution: log_uniform_values, prior: 5e-4}
  lambda_hsic: {values: [0, 1, 10], prior: 10}
"""
OPEN_PATHS = {"open_paths": True}  # lets an MLflow model take file names
_MARK = "PROTOPROP_TEST_LAUNCH"
# Libraries read these as they load, so a change of one needs a new interpreter.
_READ_ONCE = "PYTHONPATH", "HF_HOME"
# A new interpreter for each of a comparison's searches would be most of a test's time.
_IN_ONE_PROCESS = """
import pickle, sys
from search.api import request, search_queue
from search.cli import main
search_queue.search_in_subprocess = lambda asked, *_: request.run_search(
    pickle.loads(pickle.dumps(asked))
)
sys.argv[0] = "protoprop"
main()
"""


def sets(*overrides):
    return [part for override in overrides for part in ("--set", override)]


class Workspace:
    """A working directory with `space.yaml`, whose search goes to `run`.

    ray: trials run on a real Ray, and not in the command's own process.
    """

    def __init__(self, folder, ray=False):
        self.folder, self.run = folder, folder / "runs" / "tiny"
        (folder / "space.yaml").write_text(SPACE)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MLFLOW_TRACKING")}
        self.env = inherited | {"PYTHONPATH": str(ROOT), _MARK: uuid.uuid4().hex}
        self.env |= {"CUDA_VISIBLE_DEVICES": "", "RAY_ADDRESS": "", "SPT_NOENV": "1"}
        self.env["PROTOPROP_EXECUTOR"] = "ray" if ray else "inline"
        self._first_env, self._started = dict(self.env), []

    def start(self, *arguments, prefix=(), entry=("-m", "search"), cold=False):
        """cold: in an interpreter that has imported nothing."""
        words = [*entry, *map(str, arguments)]
        if "--dry-run" not in words and not (self.folder / "mlflow.db").exists():
            (self.folder / "mlflow.db").write_bytes(_empty_store())
        if cold or prefix or any(self.env.get(k) != self._first_env.get(k) for k in _READ_ONCE):
            piped = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            words = [*prefix, sys.executable, *words]
            process = subprocess.Popen(
                words, cwd=self.folder, env=self.env, start_new_session=True, **piped
            )
        else:
            process = Warm(words, self.folder, self.env)
        self._started.append(process)
        return process

    def command(self, *arguments, status=0):
        several = arguments[0] in ("compare", "ablate", "splits")
        entry = ("-c", _IN_ONE_PROCESS) if several else ("-m", "search")
        return finish(self.start(*arguments, entry=entry), status)

    def start_search(self, *arguments):
        return self.start("search", "--space", "space.yaml", *arguments)

    def search(self, *arguments, status=0):
        return self.command("search", "--space", "space.yaml", *arguments, status=status)

    def read(self):
        return journal.read_run(self.run)

    def wait_until(self, process, condition):
        while not (journal.exists(self.run) and condition(self.read())):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)

    def wait_for_evaluations(self, process, count):
        self.wait_until(process, lambda run: sum(len(t.evaluations) for t in run.trials) >= count)

    def processes(self):
        """Those that this workspace's commands started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_MARK) == self.env[_MARK]:
                    found.append(process)
        return found

    def workers(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::ResourceTrainable"):
                    found.append(process)
        return found

    def wait_for_workers(self, process):
        """Ray rewrites a worker's title at each call, so one look can miss it."""
        while not (found := self.workers()):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
        return found

    def leftovers(self):
        return psutil.wait_procs(self.processes(), timeout=60)[1] and self.processes()

    def close(self):
        for process in self._started:
            process.kill()
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)


def finish(process, status=0):
    output, _ = process.communicate()
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


@cache
def _empty_store():
    """MLflow takes seconds to make one. tracking/test_recovery.py tests that."""
    with tempfile.TemporaryDirectory() as folder:
        code = "from search.tracking import store; store.connect('sqlite:///mlflow.db')"
        finish(Warm(["-c", code], folder, dict(os.environ)))
        return Path(folder, "mlflow.db").read_bytes()


def results(run):
    """All of a run that must not depend on interruptions."""
    return [
        (t.params, t.seed, t.source, t.state, [(e.epoch, e.val, e.losses) for e in t.evaluations])
        for t in run.trials
    ]


def mlflow_runs(folder):
    """The parents, and the children."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder / 'mlflow.db'}")
    runs = client.search_runs([e.experiment_id for e in client.search_experiments()])
    children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return [run for run in runs if run not in children], children
