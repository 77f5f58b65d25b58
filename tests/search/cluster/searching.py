"""A small real search on the lab's machines."""

import shutil

from search.state import journal
from tests.search import gates
from tests.search.cluster.lab import CHECKOUT, HOME, TOKEN, wait_for

SEARCH = f"python {CHECKOUT}/search/run.py"
PROTOPROP = f"PYTHONPATH={CHECKOUT}:$PYTHONPATH python -m search"
NO_DASHBOARD = "--include-dashboard false"
# Ray gives up a silent node after 15 seconds, not 65.
IMPATIENT = {
    "RAY_health_check_period_ms": 500,
    "RAY_health_check_timeout_ms": 4500,
    "RAY_health_check_failure_threshold": 3,
}
EPOCHS = 4
_SPACE = f"""
name: lab
data: {{root: "builtin:shapes", image_size: 16, images_per_pair: 8}}
early_terminate: {{type: none}}
finalists: {{top: 0}}
checkpoints: {{every_seconds: 0}}
parameters:
  model: {{value: "gated.py:Gated"}}
  backbone: {{value: small}}
  weights: {{value: none}}
  epochs: {{value: {EPOCHS}}}
  eval_every: {{value: 1}}
  batch_size: {{value: 32}}
  lr: {{min: 1e-3, max: 4e-3}}
"""


def write_space(folder):
    """`lab.yaml`, whose trials stop at the `Gate` in their machine's home, if that is closed."""
    (folder / "lab.yaml").write_text(_SPACE)
    gates.write_method(folder, gate_folder=HOME)


def gate_after(epoch, machine):
    gate = gates.Gate(machine.home)
    gate.close_after(epoch)
    return gate


def simulate_gpu(machine, visible=True):
    """Its convolutions are noted in `devices`, in its home."""
    shutil.copytree(CHECKOUT / "tests" / "simulated_gpu", machine.home / "simulated")
    (machine.home / "devices").touch()
    machine.variables |= {"PYTHONPATH": f"{HOME}/simulated", "SIMGPU_LOG": f"{HOME}/devices"}
    if not visible:
        machine.variables["CUDA_VISIBLE_DEVICES"] = ""


def while_running(process, log, condition, what):
    """Waits for `condition`, and fails at once if the process ends first."""

    def check():
        assert process.poll() is None, log.read_text()
        return condition()

    return wait_for(check, what)


def trials_past(epoch, folder):
    """Those whose checkpoint of that epoch is in the journal."""
    trials = journal.read_run(folder).trials if journal.exists(folder) else []
    return [trial for trial in trials if trial.checkpoint and trial.epochs == epoch]


def assert_no_credentials(folder, output, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    for secret in (TOKEN, *secrets):
        assert secret not in output
        assert not [path for path in files if secret.encode() in path.read_bytes()]
