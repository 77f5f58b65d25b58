"""Searches that reach a cluster by `ray up` over ssh, and through SLURM."""

import shutil
import subprocess
import sysconfig

from ruamel.yaml import YAML

from search.state import journal
from tests.search.cluster.conftest import IN_A_LAB, need
from tests.search.cluster.lab import CHECKOUT, HOME, wait_for
from tests.search.cluster.searching import SEARCH, gate_after, while_running, write_space

pytestmark = IN_A_LAB


def copy_checkout(target):
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "-z"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, target / name)


def meet(gates, process, log):
    """Lets the trials go on once there is one on each machine at the same time."""
    while_running(process, log, lambda: all(gate.held() for gate in gates), "a trial on each")
    for gate in gates:
        gate.open()


def lend_packages(machine):
    """With no package index in reach, the launch file's venv sees ours, and pip needs no more."""
    site = machine.make_venv("protoprop-venv")
    (site / "lent.pth").write_text(sysconfig.get_path("purelib"))
    (site.parents[2] / "pip.conf").write_text("[install]\nno-index=1\nno-build-isolation=0\n")


def serve_ssh(machine, public_key):
    (machine.home / "keys").write_text(public_key)
    # A login resets PATH, which may then hold another Python.
    path = f"${{VIRTUAL_ENV:+$VIRTUAL_ENV/bin:}}{machine.variables['PATH']}"
    (machine.home / ".bashrc").write_text(f"PATH={path}\n")
    (machine.home / "sshd_config").write_text(
        f"HostKey {HOME}/host\nAuthorizedKeysFile {HOME}/keys\nStrictModes no\nPidFile none\n"
        f"SetEnv {' '.join(f'{key}={value}' for key, value in machine.variables.items())}\n"
    )
    machine.run("ssh-keygen -q -t ed25519 -N '' -f host")
    machine.serve("$(command -v sshd) -D -e -f sshd_config", 22)


def test_ray_up_launches_own_machines_that_run_a_search(lab):
    need("sshd", "ssh", "rsync")
    laptop = lab.machine("laptop")
    laptop.run("mkdir .ssh && ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519")
    head, worker = machines = [lab.machine(name) for name in ("head", "one")]
    for machine in machines:
        lend_packages(machine)
        serve_ssh(machine, (laptop.home / ".ssh" / "id_ed25519.pub").read_text())
    checkout = laptop.home / "checkout"
    copy_checkout(checkout)
    write_space(checkout)

    config = YAML().load(file := checkout / "cluster" / "own-machines.yaml")
    config["provider"].update(head_ip=head.address, worker_ips=[worker.address])
    config["auth"]["ssh_user"] = "root"
    for commands in config["head_start_ray_commands"], config["worker_start_ray_commands"]:
        commands[-1] += " --num-cpus 1"  # so that two trials need both machines
    YAML().dump(config, file)

    def ray(words):
        return laptop.run(f"cd checkout && ray {words}")

    ray("up -y cluster/own-machines.yaml")
    gates = [gate_after(1, machine) for machine in machines]
    # The search begins while the head is still setting up its worker.
    command = "protoprop search --space protoprop-source/lab.yaml --trials 2 --address auto"
    search, log = laptop.start(f"cd checkout && ray exec cluster/own-machines.yaml '{command}'")
    meet(gates, search, log)
    assert search.wait() == 0, log.read_text()

    run = journal.read_run(head.home / "runs" / "lab")
    assert sorted((t.node, t.state) for t in run.trials) == [(m.name, "complete") for m in machines]
    assert (run.folder / "best" / "model.safetensors").is_file()
    ray("down -y cluster/own-machines.yaml")
    for machine in machines:
        wait_for(lambda m=machine: "raylet" not in m.run("ps -e"), "Ray to stop", 60)


SLURM = f"""
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={HOME}/state
SlurmdSpoolDir={HOME}/spool
NodeName=one,two CPUs=1 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""


def test_the_slurm_script_runs_a_search_across_its_allocation(lab):
    need("slurmctld", "slurmd", "sbatch")
    conf = {"checkout": True, "SLURM_CONF": f"{HOME}/slurm.conf"}
    head, one, two = machines = [lab.machine(name, **conf) for name in ("head", "one", "two")]
    for machine in machines:
        (machine.home / "slurm.conf").write_text(SLURM)
        machine.serve(*(("slurmctld -D", 6817) if machine is head else ("slurmd -D", 6818)))
    write_space(one.home)
    gates = [gate_after(1, machine) for machine in (one, two)]
    (one.home / "bin").mkdir()
    (one.home / "bin" / "protoprop").write_text(f'#!/bin/sh\nshift; exec {SEARCH} "$@"\n')
    (one.home / "bin" / "protoprop").chmod(0o755)

    sizes = "--cpus-per-task=1 --gpus-per-node=0 --mem=4000"
    script = f"{CHECKOUT}/cluster/slurm.sbatch --space lab.yaml --trials 2"
    job, _ = head.start(f"PATH={HOME}/bin:$PATH sbatch --wait {sizes} {script}")
    (log := one.home / "slurm-1.out").touch()
    meet(gates, job, log)
    assert job.wait() == 0, log.read_text()

    run = journal.read_run(one.home / "runs" / "lab")
    assert {(trial.node, trial.state) for trial in run.trials} == {
        ("one", "complete"),
        ("two", "complete"),
    }
    for machine in (one, two):
        wait_for(lambda m=machine: "raylet" not in m.run("ps -e"), "Ray to stop", 90)
