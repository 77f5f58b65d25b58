import shutil
import subprocess
from configparser import ConfigParser

import pytest
import ray
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from search.cluster.nodes import WorkerPool, worker_pools
from search.cluster.sizing import NodeShape
from tests.search.cluster.lab import CHECKOUT

FILES = CHECKOUT / "cluster"


@pytest.mark.parametrize(
    ("name", "pool"),
    [
        ("own-machines", WorkerPool("local.cluster.node", None, 2)),
        ("aws", WorkerPool("gpu", NodeShape(8, 1), 8)),
        ("gcp", WorkerPool("gpu", NodeShape(8, 1), 8)),
    ],
)
def test_ray_accepts_the_file_and_a_search_sees_its_workers(name, pool, tmp_path, monkeypatch):
    config = prepare_config(YAML(typ="safe").load(FILES / f"{name}.yaml"))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in str(config["head_start_ray_commands"])

    monkeypatch.setenv("HOME", str(tmp_path))
    YAML(typ="safe").dump(config, tmp_path / "ray_bootstrap_config.yaml")
    assert worker_pools() == [pool]


def test_the_rayjob_names_our_ray_and_asks_for_a_token():
    _, job = YAML(typ="safe").load_all(FILES / "rayjob.yaml")
    spec = job["spec"]["rayClusterSpec"]
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert spec["authOptions"] == {"mode": "token"}


def test_the_slurm_script_is_valid_bash():
    assert not subprocess.run([shutil.which("bash"), "-n", FILES / "slurm.sbatch"]).returncode


def test_the_rayjob_leaves_kuberay_its_own_volumes():
    _, job = YAML(typ="safe").load_all(FILES / "rayjob.yaml")
    pod = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    assert list(mounts) == [volume["name"] for volume in pod["volumes"]]
    assert not {*mounts, *mounts.values()} & {"shared-mem", "ray-logs", "/dev/shm", "/tmp/ray"}


def test_gcp_machines_boot_from_a_disk_and_an_image_that_g2_takes():
    config = YAML(typ="safe").load(FILES / "gcp.yaml")
    for kind in config["available_node_types"].values():
        (disk,) = (each["initializeParams"] for each in kind["node_config"]["disks"])
        assert (
            disk["diskType"]
            == f"zones/{config['provider']['availability_zone']}/diskTypes/pd-balanced"
        )
        assert disk["sourceImage"].startswith("projects/ubuntu-os-accelerator-images/")


def test_gcp_workers_have_the_account_that_ray_makes_and_the_extra_has_its_client():
    config = YAML(typ="safe").load(FILES / "gcp.yaml")
    (account,) = config["available_node_types"]["gpu"]["node_config"]["serviceAccounts"]
    project = config["provider"]["project_id"]
    assert account["email"] == f"ray-autoscaler-sa-v1@{project}.iam.gserviceaccount.com"
    (setup := ConfigParser()).read(CHECKOUT / "setup.cfg")
    assert "google-api-python-client" in setup["options.extras_require"]["cluster"].split()
