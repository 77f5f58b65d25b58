"""Two trials at once on two nodes, with their files on S3 and MLflow on PostgreSQL."""

import json
import shutil
from pathlib import Path

import pytest

from search.state import journal
from tests.search.cluster.conftest import IN_A_LAB, need
from tests.search.cluster.searching import (
    EPOCHS,
    IMPATIENT,
    NO_DASHBOARD,
    SEARCH,
    assert_no_credentials,
    gate_after,
    trials_past,
    while_running,
    write_space,
)

pytestmark = IN_A_LAB

S3_KEY, S3_SECRET, DATABASE_PASSWORD = "lab-access-id", "lab-s3-secret-77", "lab-db-secret-88"


def serve_s3(machine):
    identity = {
        "name": "lab",
        "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (machine.home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    shutil.copy(shutil.which("weed"), machine.home)
    machine.serve(
        f"mkdir s3 && ./weed server -dir=s3 -ip={machine.address} -s3 -s3.config=s3.json "
        "-master.telemetry=false -master.volumeSizeLimitMB=200 -volume.max=32",
        8333,
    )
    s3(machine, "create_bucket(Bucket='lab')")


def s3(machine, call):
    client = f"boto3.client('s3', endpoint_url='http://{machine.address}:8333')"
    return machine.run(f'python -c "import boto3; print({client}.{call})"')


def serve_mlflow_on_postgresql(machine):
    """Returns a function that answers an SQL query."""
    debian = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None)
    initdb = shutil.which("initdb") or debian or pytest.fail("install postgresql")
    programs = Path(initdb).resolve().parent
    as_nobody = "cd /tmp && setpriv --reuid=nobody --regid=nogroup --clear-groups"
    (machine.home.parent / "password").write_text(DATABASE_PASSWORD)
    machine.run(f"{as_nobody} {programs}/initdb -D pg -U lab -A scram-sha-256 --pwfile=password")
    machine.serve(f"{as_nobody} {programs}/postgres -D pg -k /tmp", 5432)
    database = f"postgresql+psycopg2://lab:{DATABASE_PASSWORD}@127.0.0.1/postgres"
    machine.serve(
        f"MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false "
        f"MLFLOW_S3_ENDPOINT_URL=http://{machine.address}:8333 "
        f"mlflow server --host {machine.address} --workers 1 --backend-store-uri {database} "
        "--artifacts-destination s3://lab/mlflow",
        5000,
    )
    psql = f"PGPASSWORD={DATABASE_PASSWORD} {programs}/psql -h 127.0.0.1 -U lab postgres -Atc"
    return lambda query: machine.run(f'{psql} "{query}"').splitlines()


def test_two_nodes_train_at_once_and_one_finishes_the_others_trial_from_s3(lab):
    need("weed")
    keys = {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET}
    services = lab.machine("services", **keys)
    serve_s3(services)
    ask = serve_mlflow_on_postgresql(services)
    tracking = f"http://ann:{DATABASE_PASSWORD}@{services.address}:5000"
    head = lab.machine("head", checkout=True, MLFLOW_TRACKING_URI=tracking, **keys, **IMPATIENT)
    head.start_ray(f"--num-cpus 0 {NO_DASHBOARD}")
    survivor, victim = (lab.machine(name, **keys) for name in ("one", "two"))
    gate = gate_after(2, survivor)
    gate_after(2, victim)
    for worker in survivor, victim:
        worker.start_ray("--num-cpus 1")

    write_space(head.home)
    query = f"region=us-east-1&scheme=http&endpoint_override={services.address}:8333"
    search, log = head.start(
        f"{SEARCH} --space lab.yaml --trials 2 --address auto "
        f"--set 'checkpoints.storage=s3://lab/checkpoints?{query}' "
        f"--set 'resources.data_storage=s3://lab/data?{query}'"
    )
    folder = head.home / "runs" / "lab"
    while_running(search, log, lambda: len(trials_past(2, folder)) == 2, "two trials at once")
    held = {trial.node: trial for trial in trials_past(2, folder)}
    assert held.keys() == {survivor.name, victim.name}
    victim.power_off()
    while_running(search, log, gate.held, "the survivor to reach its gate")
    gate.open()
    assert search.wait() == 0, log.read_text()

    run, before = journal.read_run(folder), held[victim.name]
    after = run.trials[before.number]
    assert [trial.state for trial in run.trials] == ["complete"] * 2
    assert (after.node, after.workers_lost) == (survivor.name, 1)
    assert after.evaluations[:2] == before.evaluations and after.epochs == EPOCHS
    assert (folder / "best" / "model.safetensors").is_file()

    listing = s3(services, "list_objects_v2(Bucket='lab')")
    assert all(f"checkpoints/{run.id}/{trial.model.name}" in listing for trial in run.trials)
    assert f"data/staged-v1-{run.fingerprint}/" in listing and "mlflow/" in listing
    assert not list(folder.glob("checkpoints/*"))
    assert ask("select status from runs") == ["FINISHED"] * 3
    steps = ask("select count(*) from metrics where key = 'curve/val_hm' group by run_uuid")
    assert steps.count(str(EPOCHS)) == 2
    told = "".join(ask("select value from tags union select value from params"))
    assert_no_credentials(folder, log.read_text() + told, S3_KEY, S3_SECRET, DATABASE_PASSWORD)
