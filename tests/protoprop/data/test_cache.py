import errno
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from protoprop.data import View, cached_images, load_image
from protoprop.data.images.scan import read_scan_cache, scan_images
from protoprop.settings import Settings
from protoprop.support import cache
from protoprop.support.cache import cache_dir
from protoprop.support.errors import InputError
from protoprop.support.hashing import short_hash
from tests.protoprop.data.builders import split_table_dataset
from tests.protoprop.data.reading import opened

VIEW = View(16, "pad")
BUILD = """
import sys
from protoprop.data import View, cached_images
from tests.protoprop.data.reading import opened
split = opened(sys.argv[1]).train
{}
print(cached_images(split, View(16, "pad")).pixels.sum())
"""
KILLED_MIDWAY = """
import os
def die(event, arguments):
    if event == "open" and str(arguments[0]).endswith(split.files[-1]):
        os.kill(os.getpid(), 9)
sys.addaudithook(die)
"""
KILLED_SURVEY = """
import os, sys
from importlib import import_module
from pathlib import Path

scan = import_module("protoprop.data.images.scan")

def dying_at_the_fourth(examine, files, title):
    yield from map(examine, files[:3])
    os.kill(os.getpid(), 9)

scan.parallel_map, scan._SECONDS_BETWEEN_SAVES = dying_at_the_fourth, -1
scan.scan_images(Path(sys.argv[1]), sys.argv[2:])
"""


@pytest.fixture
def split(tmp_path):
    return opened(split_table_dataset(tmp_path / "data", per_pair=3)).train


def decoded(split):
    return np.stack([load_image(split.path(index), VIEW) for index in range(len(split))])


def builder(split, preamble="", **streams):
    command = [sys.executable, "-c", BUILD.format(preamble), split.root]
    return subprocess.Popen(command, text=True, **streams)


def test_the_cache_holds_what_load_image_gives(split):
    Image.new("RGB", (30, 10), "red").save(split.path(1))
    cached = cached_images(split, VIEW)
    assert np.array_equal(cached.pixels, decoded(split))
    assert isinstance(cached.pixels, np.memmap) and not cached.pixels.flags.writeable
    assert cached.aspects[:3].tolist() == [1, 3, 1]


def test_an_empty_split_has_an_empty_cache(split):
    assert cached_images(replace(split, files=()), VIEW).pixels.shape == (0, 16, 16, 3)


def test_the_key_follows_content_order_and_view_but_not_place(split, tmp_path):
    key = cached_images(split, VIEW).key
    moved = replace(split, root=shutil.copytree(split.root, tmp_path / "moved"))
    assert cached_images(moved, VIEW).key == key
    others = [
        cached_images(replace(split, files=split.files[::-1]), VIEW),
        cached_images(split, View(17, "pad")),
        cached_images(split, View(16, "center")),
    ]
    assert len({key, *(other.key for other in others)}) == 4


def test_a_stale_cache_is_rebuilt_even_if_size_and_time_are_kept(split):
    path = split.path(0)
    Image.new("RGB", (8, 8), "red").save(path, "BMP")
    old, before = cached_images(split, VIEW), path.stat()
    Image.new("RGB", (8, 8), "blue").save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_images(split, VIEW).pixels[0, 0, 0].tolist() == [0, 0, 255]
    assert old.pixels[0, 0, 0].tolist() == [255, 0, 0]
    assert not Path(old.pixels.filename).exists()


@pytest.mark.parametrize("length", [0, 500])
def test_a_truncated_cache_is_rebuilt(split, length):
    os.truncate(cached_images(split, VIEW).pixels.filename, length)
    assert np.array_equal(cached_images(split, VIEW).pixels, decoded(split))


def overwrite_the_end(path):
    before = os.stat(path)  # noqa: PTH116
    with Path(path).open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(b"\x7f" * 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("part", ["pixels.npy", "aspects.npy", "pixels.npy.crc32"])
def test_a_cache_that_is_damaged_in_place_is_rebuilt(split, part):
    overwrite_the_end(str(cached_images(split, VIEW).pixels.filename).replace("pixels.npy", part))
    cached = cached_images(split, VIEW)
    assert np.array_equal(cached.pixels, decoded(split))
    assert set(cached.aspects) == {1}


def test_a_process_verifies_a_file_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    path = tmp_path / "features"
    path.write_bytes(bytes(100))
    cache.write_checksum(path)
    assert cache.is_intact(path)
    (tmp_path / "features.crc32").write_text("not looked at again")
    assert cache.is_intact(path)
    path.write_bytes(bytes(101))
    assert not cache.is_intact(path)


def test_damaged_frozen_features_are_computed_again(split):
    import torch

    from protoprop.backbones.build import build_backbone
    from protoprop.backbones.feature_cache import cached_features

    backbone = build_backbone(Settings(backbone="small", weights="none", freeze="all"), 16)
    source = cached_images(split, VIEW), backbone, 16, torch.float32
    (first, *_), _ = cached_features(*source, orientations=1, title="")
    expected = first.copy()
    for file in cache_dir().glob(f"features/*/{source[0].key}/0.float32"):
        overwrite_the_end(file)
    (again, *_), _ = cached_features(*source, orientations=2, title="")
    assert np.array_equal(again[: len(split)], expected)


def test_features_are_computed_for_new_images_alone(split, tmp_path, monkeypatch):
    import torch

    from protoprop.backbones.build import build_backbone
    from protoprop.backbones.feature_cache import cached_features

    backbone, images = (
        build_backbone(Settings(backbone="small", weights="none", freeze="all"), 16),
        [],
    )
    next(m for m in backbone.modules() if isinstance(m, torch.nn.Conv2d)).register_forward_hook(
        lambda _module, inputs, _output: images.append(len(inputs[0]))
    )

    def features(part, sides):
        images.clear()
        arrays, _ = cached_features(
            cached_images(part, VIEW), backbone, 16, torch.float32, sides, ""
        )
        return arrays[-1], sum(images)

    half = split.select("train", np.arange(len(split)) % 2 == 1)
    assert features(half, 2)[1] == 2 * len(half)
    grown, computed = features(split, 2)
    assert computed == 2 * (len(split) - len(half))
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(grown, features(split, 2)[0], atol=1e-5)


HELPER = """
import sys, torch
from protoprop.backbones import feature_cache
from protoprop.backbones.build import build_backbone
from protoprop.data import View, cached_images
from protoprop.settings import Settings
from tests.protoprop.data.reading import opened

def announced(pixels, size, to_images=feature_cache.to_images):
    print(len(pixels), flush=True)
    sys.stdin.readline()
    return to_images(pixels, size)

feature_cache.eval_batch_size, feature_cache.to_images = lambda *_: 4, announced
torch.manual_seed(0)
backbone = build_backbone(Settings(backbone="small", weights="none", freeze="all"), 16)
images = cached_images(opened(sys.argv[1]).train, View(16, "pad"))
arrays, _ = feature_cache.cached_features(images, backbone, 16, torch.float32, 1, "")
print("rows", int(arrays[-1].any(axis=(1, 2)).sum()))
"""


@pytest.mark.parametrize("killed", [False, True])
def test_processes_share_out_the_features_and_make_up_for_a_killed_one(
    split, killed, tmp_path, monkeypatch
):
    monkeypatch.setenv("PROTOPROP_CACHE", str(tmp_path / "cache"))

    def helper():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", HELPER, split.root], **pipes)

    with helper() as first:
        assert first.stdout.readline() == "4\n"  # it holds the first batch
        with helper() as second:
            second.stdin.close()
            assert sum(int(second.stdout.readline()) for _ in range(5)) == len(split) - 4
            if killed:
                first.kill()
            first.stdin.close()
            assert second.stdout.read().split() == ["4"] * killed + ["rows", str(len(split))]
            assert first.stdout.read().split() == ([] if killed else ["rows", str(len(split))])


def test_a_damaged_memory_of_the_images_changes_no_key(split):
    key = cached_images(split, VIEW).key
    digest = scan_images(split.root, split.files)[0].digest.encode()
    for memory in cache_dir().glob("surveys-*/*"):
        memory.write_bytes(memory.read_bytes().replace(digest, digest[::-1]))
    assert cached_images(split, VIEW).key == key


def test_a_killed_scan_keeps_what_it_had_read(split):
    shutil.rmtree(cache_dir())
    command = [sys.executable, "-c", KILLED_SURVEY, split.root, *split.files]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    kept = read_scan_cache(f"{short_hash(str(split.root.resolve()))}.json.gz")
    assert list(kept) == list(split.files[:3])


def test_a_killed_build_is_redone_and_leaves_nothing_behind(split):
    # The files are hashed by now, so the process dies while it is writing pixels.
    folder = Path(cached_images(split, VIEW).pixels.filename).parent
    shutil.rmtree(folder)
    assert builder(split, KILLED_MIDWAY).wait() == -signal.SIGKILL
    assert list(folder.glob("*.partial"))
    assert np.array_equal(cached_images(split, VIEW).pixels, decoded(split))
    assert not list(folder.glob("*.partial"))


def test_processes_that_build_at_once_all_get_the_right_pixels(split):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [builder(split, "print(flush=True); input()", **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [int(process.communicate()[0]) for process in processes] == [decoded(split).sum()] * 2


def test_a_terminal_gets_a_progress_bar_and_a_pipe_stays_clean(split, capfd):
    ours, theirs = os.openpty()
    process = builder(split, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    # Linux ends a terminal's output with an error.
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert b"Caching train images" in shown
    cached_images(split, View(20, "pad"))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("packed", [False, True])
def test_a_full_disk_is_named_with_the_setting_that_moves_the_cache(split, monkeypatch, packed):
    def full(path, mode="r", *arguments, **options):
        return opener(Path("/dev/full") if "w" in mode else path, mode, *arguments, **options)

    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    archive, opener = shutil.make_archive(split.root, "zip", split.root), Path.open
    monkeypatch.setattr(Path, "open", full)
    with pytest.raises(OSError, match="PROTOPROP_CACHE") as raised:
        opened(archive) if packed else cached_images(split, VIEW)
    assert raised.value.errno == errno.ENOSPC and str(cache_dir()) in str(raised.value)


def test_a_bad_image_is_named(split):
    split.path(20).write_text("<html>")
    with pytest.raises(InputError, match=f"{split.files[20]}: not an image"):
        cached_images(split, VIEW)
