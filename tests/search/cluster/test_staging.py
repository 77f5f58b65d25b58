import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from protoprop.backbones.sources import model_files
from protoprop.data import fingerprint, open_dataset
from protoprop.settings import DataConfig
from search.cluster import staging
from search.state.store import DamagedFileError, Store
from tests.protoprop.data.builders import split_table_dataset


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path / "cache"))
    return open_dataset(DataConfig(str(split_table_dataset(tmp_path / "data"))))


def shards_of(dataset):
    plan = staging.plan_shards([dataset.train, dataset.val], limit=1000)
    return [staging.pack_shard(shard) for shard in plan]


def test_a_copy_stands_alone_and_holds_no_test_image(dataset):
    expected = fingerprint(dataset)
    for index in range(len(dataset.test)):
        dataset.test.path(index).unlink()
    shards = shards_of(dataset)
    shutil.rmtree(dataset.train.root)
    copy = staging.stage_dataset(dataset, expected, lambda: shards)
    assert len(shards) > 1
    assert fingerprint(copy) == expected
    files = [path for path in copy.train.root.rglob("*") if path.is_file()]
    assert len(files) == len(dataset.train) + len(dataset.val)


def test_trials_that_start_together_copy_once(dataset):
    expected, fetches = fingerprint(dataset), []

    def fetch():
        fetches.append(1)
        return shards_of(dataset)

    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(lambda _: staging.stage_dataset(dataset, expected, fetch), range(4)))
    assert len(fetches) == 1
    assert {fingerprint(copy) for copy in copies} == {expected}


def test_a_broken_transfer_leaves_nothing_and_a_damaged_copy_is_made_again(dataset, tmp_path):
    expected, shards = fingerprint(dataset), shards_of(dataset)

    def breaking():
        yield shards[0]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        staging.stage_dataset(dataset, expected, breaking)
    assert not [path for path in (tmp_path / "cache" / staging.FORMAT).iterdir() if path.is_dir()]

    staging.stage_dataset(dataset, expected, lambda: shards).val.path(0).write_bytes(b"rot")
    assert fingerprint(staging.stage_dataset(dataset, expected, lambda: shards)) == expected


def test_images_that_changed_on_the_way_are_refused(dataset):
    expected = fingerprint(dataset)
    dataset.train.path(0).write_bytes(b"edited")
    with pytest.raises(DamagedFileError):
        staging.stage_dataset(dataset, expected, lambda: shards_of(dataset))


def test_a_later_launch_uploads_nothing(dataset, tmp_path):
    store = Store(str(tmp_path / "bucket"))
    first = list(staging.upload(dataset, store))
    inodes = [(tmp_path / "bucket" / shard.name).stat().st_ino for shard in first]
    assert list(staging.upload(dataset, store)) == first
    assert [(tmp_path / "bucket" / shard.name).stat().st_ino for shard in first] == inodes


@pytest.mark.usefixtures("dataset")
def test_weights_are_copied_unless_the_same_file_is_at_their_path(tmp_path):
    weights = tmp_path / "weights.pt"
    weights.write_bytes(b"ours")
    digests = {weights: staging.checksum_if_readable(weights)}
    assert staging.stage_path(weights, digests, pytest.fail) == weights

    weights.write_bytes(b"another file of that name")
    copy = staging.stage_path(weights, digests, lambda file: b"ours")
    assert copy.read_bytes() == b"ours"
    assert staging.stage_path(weights, digests, pytest.fail) == copy


def test_a_backbones_folder_is_copied_with_the_files_that_it_needs(tmp_path):
    needed = {"config.json": b"{}", "preprocessor_config.json": b"[]", "model.safetensors": b"1"}
    for name, content in (needed | {"pytorch_model.bin": b"2", "README.md": b""}).items():
        (tmp_path / name).write_bytes(content)
    digests = {file: staging.checksum_if_readable(file) for file in model_files(tmp_path)}
    (tmp_path / "config.json").unlink()
    copy = staging.stage_path(tmp_path, digests, lambda file: needed[file.name])
    assert {file.name: file.read_bytes() for file in copy.iterdir()} == needed
