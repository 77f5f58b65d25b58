"""Machines made of Linux namespaces, on a network that has no route out. It needs root.

A machine has its own processes, address, host name, /tmp, home and /dev/shm. All else is
read-only, and the other machines' folders are out of sight. It ends when the tests' process does.
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from search.privacy import TELEMETRY_OFF

CHECKOUT = Path(__file__).resolve().parents[3]
HOME = "/tmp/home"
NAMES = ("head", "one", "two", "services", "laptop")
TOKEN = "lab-token-5b1f0c7e9a"

_BOOT = """
set -e
folder=$1 name=$2 lab=$3 checkout=$4; shift 4
hostname "$name"
mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /dev/shm && mkdir /run/own /run/sshd
mount --bind "$folder" /run/own
for kept; do mkdir -p "/run/kept$kept" && mount --bind -o ro "$kept" "/run/kept$kept"; done
for file in hosts nsswitch.conf passwd; do mount --bind -o ro "$lab/$file" "/etc/$file"; done
cd / && mount -t tmpfs tmpfs "$lab" && mount -t tmpfs tmpfs "$checkout"
mount --bind /run/own /tmp
for kept; do mkdir -p "$kept" && mount --bind -o ro "/run/kept$kept" "$kept"; done
mount -o remount,bind,ro /
echo up; read -r
"""


def wait_for(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.3)
    return result


def address_of(name):
    return f"10.77.0.{NAMES.index(name) + 10}"


def _hold(*command):
    """Starts a process that says when it is ready, and lives until its input closes."""
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"up\n", "could not make a namespace"
    return process


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.machines = []
        hosts = ["127.0.0.1 localhost", *(f"{address_of(name)} {name}" for name in NAMES)]
        (folder / "hosts").write_text("\n".join(hosts) + "\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        # ssh finds a user's home here, not in HOME.
        users = Path("/etc/passwd").read_text()
        (folder / "passwd").write_text(f"root:x:0:0::{HOME}:/bin/bash\n{users}")
        self._switch = _hold("unshare", "--net", "bash", "-c", "echo up; read -r")
        self.ip("link add switch up type bridge")

    def ip(self, words):
        subprocess.run(["nsenter", f"-t{self._switch.pid}", "-n", "ip", *words.split()], check=True)

    def machine(self, name, *, checkout=False, **variables):
        """checkout: whether it can see the project's code."""
        self.machines.append(Machine(self, name, checkout, variables))
        return self.machines[-1]

    def close(self):
        for machine in self.machines:
            machine.power_off()
        self._switch.communicate()


class Machine:
    """home: its home folder, as the tests see it."""

    def __init__(self, lab, name, checkout, variables):
        self.lab, self.name, self.address = lab, name, address_of(name)
        self.home = lab.folder / name / "home"
        self.home.mkdir(parents=True)
        self.home.parent.chmod(0o1777)
        self.variables = TELEMETRY_OFF | {
            "HOME": HOME,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "LANG": "C.UTF-8",
            "AWS_EC2_METADATA_DISABLED": "true",
            # At Ray's usual 15, trials starve on a machine that is busy with other work.
            "RAY_worker_niceness": "0",
            **variables,
        }
        kept = [*([CHECKOUT] if checkout else []), sys.prefix, sys.base_prefix]
        self._init = _hold(
            *shlex.split("unshare --net --pid --mount --uts --ipc --mount-proc --kill-child"),
            *("bash", "-c", _BOOT, "boot", self.home.parent, name, lab.folder, CHECKOUT, *kept),
        )
        self._pid = (
            Path(f"/proc/{self._init.pid}/task/{self._init.pid}/children").read_text().strip()
        )
        self._started = []
        lab.ip(f"link add {name} up master switch type veth peer name eth0 netns {self._pid}")
        self.run(
            f"ip link set lo up && ip addr add {self.address}/24 dev eth0 && ip link set eth0 up"
        )
        # `ray start` learns its address from the route to 8.8.8.8, so here that is this machine.
        self.run(f"ip route add local 8.8.8.8 dev lo src {self.address}")

    def _command(self, line, variables):
        assignments = [f"{key}={value}" for key, value in (self.variables | variables).items()]
        enter = shlex.split(f"nsenter -t{self._pid} -n -p -m -u -i env -i -C {HOME}")
        return [*enter, *assignments, "bash", "-c", line]

    def run(self, line, *, status=0, **variables):
        """The output of a shell line, which must end with `status`; None allows any."""
        # A file, since a daemon that the line starts would hold a pipe open.
        process, log = self.start(line, **variables)
        process.wait()
        assert status in (None, process.returncode), f"{self.name}$ {line}\n{log.read_text()}"
        return log.read_text()

    def start(self, line, **variables):
        """The process, and the file of its output."""
        log = self.lab.folder / f"{self.name}-{len(self._started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                self._command(line, variables), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        self._started.append(process)
        return process, log

    def serve(self, line, port):
        """Starts a server, and waits until it listens."""
        process, log = self.start(line)

        def listening():
            assert process.poll() is None, log.read_text()
            return self.run(f"ss -Hltn sport = :{port}")

        wait_for(listening, line)

    def make_venv(self, name):
        """An environment with `pip` and `ray` but no packages. Returns the folder for those."""
        self.run(f"python -m venv --without-pip {name}")
        for command, module in ("pip", "pip._internal.cli.main"), ("ray", "ray.scripts.scripts"):
            script = self.home / name / "bin" / command
            script.write_text(
                f"#!{HOME}/{name}/bin/python\nfrom {module} import main\nexit(main())"
            )
            script.chmod(0o755)
        return next((self.home / name).glob("lib/*/site-packages"))

    def start_ray(self, options=""):
        """The machine called head starts the cluster; the others join it."""
        # With this file, Ray does not ask cloud metadata services where it runs.
        if not (described := self.home / "ray_bootstrap_config.yaml").exists():
            described.write_text("{}")
        role = "--head" if self.name == "head" else f"--address {address_of('head')}:6379"
        self.variables["RAY_AUTH_TOKEN"] = TOKEN
        fixed = f"--node-ip-address {self.address} --object-store-memory {200 * 2**20}"
        self.run(f"ray start {role} {fixed} {options}")

    def power_off(self):
        """As a preemption does: the network goes silent, and nothing says goodbye."""
        if self._init.poll() is None:
            self.lab.ip(f"link set {self.name} down")
            self._init.communicate()
            for process in self._started:
                process.wait()
