"""Stored state that is damaged, half written, moved or read-only."""

import os
import random
import shlex
import shutil
import signal
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from protoprop.data import View, Vocabulary
from protoprop.evaluation.calibration import Calibration
from protoprop.methods.word_vectors import cache_word_vectors
from protoprop.model.card import Card, Member, Recipe, read_card
from protoprop.model.serialisation import read_verified
from protoprop.settings import DataConfig, Settings
from protoprop.support.errors import InputError
from protoprop.support.files import atomic_write
from search.results.publish import publish
from search.state import journal
from search.state.compat import parse_command
from tests.search.commands import finish
from tests.search.tracking.searches import new_search, train

PAIRS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
WORDS = Vocabulary(("blue", "red"), ("cone", "cube"), PAIRS, PAIRS[:, 0] == PAIRS[:, 1])


def damaged(content, count):
    """Copies with one bit flipped, a stretch zeroed, or the end cut off."""
    rng = random.Random(0)
    used = [at for at, byte in enumerate(content) if byte]
    for _ in range(count):
        at, copy = rng.choice(used), bytearray(content)
        copy[at] ^= 1 << rng.randrange(8)
        zeroed = content[:at] + bytes(len(content[at : at + 40])) + content[at + 40 :]
        yield rng.choice([bytes(copy)] * 4 + [zeroed, content[:at]])


def stopped_search(folder):
    with closing(new_search(folder)) as opened:
        for state in "complete", "pruned", "running":
            train(opened, [0.25, 0.5, 0.75], state)
    return journal.read_run(folder)


def test_a_damaged_journal_is_refused_or_reads_as_it_did(tmp_path):
    run, path = stopped_search(tmp_path), tmp_path / journal.FILE
    refused = 0
    for content in damaged(path.read_bytes(), 300):
        path.write_bytes(content)
        try:
            assert journal.read_run(tmp_path) == run
        except InputError as error:
            refused += journal.FILE in str(error)
    assert refused > 150


def test_a_damaged_card_is_refused_or_reads_as_it_did(tmp_path):
    members = (Member(Recipe(Settings(), DataConfig("images")), 1),)
    fitted = {"closed": {"attribute": Calibration(0.125)}, "open": {"attribute": Calibration(2.0)}}
    text, path = Card(members, WORDS, View(32, "pad"), fitted).to_yaml(), tmp_path / "config.yaml"

    def read(content):
        path.write_bytes(content)
        card = read_card(path)
        (member,), data = card.members, members[0].recipe.data
        home = replace(member, recipe=replace(member.recipe, data=data))
        return replace(card, members=(home,)).to_yaml()

    assert read(text.replace("\n", "\r\n").replace("root: images", "root: moved").encode()) == text
    last_pair = text.encode()[: text.rindex("    red:")]
    for content in [last_pair, *damaged(text.encode(), 60)]:
        try:
            assert read(content) == text
        except InputError as error:
            assert "config.yaml" in str(error)


def test_weights_without_a_digest_are_refused_if_they_hold_a_nan(tmp_path):
    safetensors.torch.save_file({"weight": torch.tensor([1, torch.nan])}, tmp_path / "model")
    with pytest.raises(InputError, match="is damaged"):
        read_verified(tmp_path / "model", None)


def test_damaged_word_vectors_in_the_cache_are_extracted_again(tmp_path):
    source = tmp_path / "words.vec"
    source.write_text("".join(f"{word} 1.5 2.5\n" for word in WORDS.attributes + WORDS.objects))
    cached = cache_word_vectors(str(source), WORDS)
    intact = cached.read_text()
    cached.write_text(intact.replace("1.5", "7.5"))
    assert cache_word_vectors(str(source), WORDS).read_text() == intact


KILLED_WHILE_WRITING = """
import os, pathlib, sqlite3, sys
from protoprop.support.files import atomic_write
folder = pathlib.Path(sys.argv[1])
db = sqlite3.connect(folder / "journal.sqlite")
db.execute("PRAGMA cache_size = 1")
db.execute("UPDATE evaluations SET record = hex(randomblob(50000))")
with atomic_write(folder / "test" / "evidence.json") as scratch:
    scratch.write_text("half")
    os.kill(os.getpid(), 9)
"""


def kill_a_writer(workspace):
    run = stopped_search(workspace.run)
    finish(workspace.start(run.folder, entry=("-c", KILLED_WHILE_WRITING)), -signal.SIGKILL)
    return run


def test_the_next_writer_removes_what_a_killed_one_left(workspace):
    kill_a_writer(workspace)
    (leftover,) = workspace.run.rglob("*.partial")
    with journal.locked(workspace.run):
        assert journal.is_active(workspace.run)
    assert not leftover.exists() and not journal.is_active(workspace.run)


def test_outside_a_run_only_scratch_files_long_abandoned_are_removed(tmp_path):
    old, fresh = (tmp_path / f".{name}.0123abcd.partial" for name in ("old", "fresh"))
    old.touch(), fresh.touch(), os.utime(old, (0, 0))
    with atomic_write(tmp_path / "file") as scratch:
        scratch.touch()
    assert (old.exists(), fresh.exists()) == (False, True)


EACH_COMMAND = """
import sys
from search.cli import main
for arguments in [line.split() for line in sys.argv[1:]]:
    try:
        main(arguments)
    except SystemExit as end:
        print("exit", end.code, flush=True)
"""


@pytest.mark.slow
def test_a_read_only_run_is_read_and_never_written(workspace):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    private += ['mount --bind -o ro runs runs && "$@"', "sh"]
    kill_a_writer(workspace)
    if subprocess.run([*private, "true"], cwd=workspace.folder).returncode:
        pytest.skip("needs a mount namespace, for a read-only folder")
    commands = "status runs/tiny", "report runs/tiny --to out", "report runs/tiny", "test runs/tiny"
    output = finish(workspace.start(*commands, prefix=private, entry=("-c", EACH_COMMAND)))
    status, elsewhere, report, test, _ = output.split("exit ")
    assert "To resume it" in status and "out/report.html" in elsewhere
    assert "--to DIR" in report and "is read-only" in test
    assert [line for line in output.splitlines() if line[:5] == "exit "] == [
        f"exit {code}" for code in (0, 0, 2, 2)
    ]


def test_names_that_are_not_utf8_do_not_break_later_commands(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    with closing(new_search(tmp_path)) as opened:
        train(opened, [0.5])
        train(opened, [], "failed", error=f"{name}.png is missing")
        run = opened.run
    run.dataset_name, run.data_warnings, run.launches[0].command = name, (name,), name
    publish(run)
    assert "caf\\udce9" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("out", ["", " --out 'runs/my run'", " '--out=runs/my run'"])
def test_the_resume_command_follows_a_moved_run_or_project(tmp_path, monkeypatch, out):
    project = tmp_path / "it's here"
    run = stopped_search(project / "runs" / "my run")
    (project / "a b.yaml").touch()
    command = f"protoprop search{out} --space 'a b.yaml' --set 'lr=[1, 2]'"
    run.launches[0].invocation = parse_command(command)
    run.launches[0].directory = str(project)
    monkeypatch.chdir(tmp_path)

    def resumed(folder):
        """What a shell makes of it: the working directory, then the arguments."""
        script = 'protoprop() { printf "%s\\n" "$PWD" "$@"; }; '
        script += replace(run, folder=folder).resume_command()
        place, *words = subprocess.check_output(["sh", "-c", script], text=True).splitlines()
        assert words[:-1] == shlex.split("search --space 'a b.yaml' --set 'lr=[1, 2]' --out")
        assert tmp_path / place / words[-1] == folder
        return place

    assert resumed(run.folder) == str(project)
    assert resumed(shutil.copytree(run.folder, tmp_path / "x" / "$moved")) == str(project)
    assert resumed(project.rename(tmp_path / "new") / "runs" / "my run") == str(tmp_path / "new")

    run.launches[0].invocation = parse_command("search.tune({'name': 'a'}, out='old')")
    assert run.resume_command() == f"search.tune(space={{'name': 'a'}}, out={str(run.folder)!r})"


def test_a_run_stored_before_there_were_limits_still_opens(tmp_path):
    with closing(new_search(tmp_path)) as opened:
        space = opened.run.space
        stopping = space.early_terminate.model_copy(update={"eta": 1.001})
        endless = {"epochs": {"value": 1e7}, "eval_every": {"value": 1}}
        space = space.model_validate(space.to_dict() | {"parameters": endless})
        space = space.model_copy(update={"run_cap": 10**9, "early_terminate": stopping})
        opened.run.space = space
        opened.save_run()
    stored = journal.read_run(tmp_path).space
    assert stored == space and stored.settings(stored.default_params()).epochs == 1e7
