"""The harness knows a method only by what the method declares."""

import json
import re

import pytest

from protoprop import InputError
from protoprop.data import open_dataset
from protoprop.settings import METHOD_SETTINGS, DataConfig, Settings
from protoprop.settings.plugins import Plugin
from protoprop.training.named_files import fetch_files
from search.cluster.requirements import required_imports
from search.space import Space
from search.state.records import Evaluation, Run, Trial
from search.strategy.sampling.proposer import Proposer
from search.workflows.ablations.plan import winning_overrides
from search.workflows.train import read_recipe
from tests.search.commands import ROOT

PAPERS_ROWS = {"rows.py", "figure4.py"}


def test_the_harness_names_no_methods_setting():
    # A plain word, such as scales, counts only where it is quoted or read from settings.
    names = (name if "_" in name else rf'(?:"|[sS]ettings\.){name}' for name in METHOD_SETTINGS)
    pattern = re.compile(rf"(?:{'|'.join(names)})\b")
    files = [file for file in (ROOT / "search").rglob("*.py") if file.name not in PAPERS_ROWS]
    found = {file.name: pattern.findall(file.read_text(encoding="utf-8")) for file in files}
    assert not {name: words for name, words in found.items() if words}


def scored(hm):
    return [Evaluation(5.0, {"hm": hm, "auc_exact": 0.0}, {}, 1.0)]


def exhaust(method, models):
    parameters = {
        "lambda_hsic": {"values": [0, 1, 10]},
        "lr": {"values": [1e-3, 1e-2]},
        "model": {"values": models},
    }
    space = Space.model_validate(
        {"name": "test", "data": {}, "sampler": method, "parameters": parameters}
    )
    proposer, trials = Proposer(space, ()), []
    while trial := proposer.propose(trials):
        trial.state, trial.evaluations = "complete", scored(trial.params["lr"])
        trials.append(trial)
    return space, [trial.params for trial in trials]


@pytest.mark.parametrize("method", ["grid", "random", "guided", "tpe", "surrogate"])
def test_no_trial_is_spent_on_a_parameter_that_its_model_ignores(method):
    space, tried = exhaust(method, ["independent"])
    assert [parameter.name for parameter in space.ignored] == ["lambda_hsic"]
    assert sorted((p["lr"], p["lambda_hsic"]) for p in tried) == [(1e-3, 10), (1e-2, 10)]

    space, tried = exhaust(method, ["protoprop", "independent"])
    assert not space.ignored
    assert sorted(p["model"] for p in tried) == ["independent"] * 2 + ["protoprop"] * 6


def test_a_training_gets_paths_for_the_files_that_its_settings_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocabulary = open_dataset(DataConfig(image_size=16, images_per_pair=16)).vocabulary
    names = *vocabulary.attributes, *vocabulary.objects, "unwanted"
    (tmp_path / "words.txt").write_text("".join(f"{name} 1 2\n" for name in names))
    (tmp_path / "mine.pt").touch()
    reader = Settings(model="cge", backbone="small", weights="mine.pt", word_vectors="words.txt")
    other = Settings(model="independent", weights="none", word_vectors="absent.txt")

    files = fetch_files([reader, other], vocabulary)
    local = files.localise(reader)
    assert {local.weights, local.word_vectors} == set(map(str, files.paths))
    assert local.weights == str(tmp_path / "mine.pt")
    assert "unwanted" not in (tmp_path / local.word_vectors).read_text()
    assert files.localise(other) == other


@pytest.mark.parametrize("name", ["mine.py:Mine", "protoprop"])
def test_a_configuration_that_holds_a_method_needs_trust_under_any_name(tmp_path, name):
    held = [Plugin(name, "Mine", "mine.py", "").to_dict()]
    content = {"settings": {"model": name}, "data": {"root": "builtin:shapes"}, "plugins": held}
    (config := tmp_path / "config.yaml").write_text(json.dumps(content))
    with pytest.raises(InputError, match="--trust-code"):
        read_recipe(config)
    assert read_recipe(config, trust_code=True).settings.plugin.name == name


def test_a_runs_winner_cannot_name_a_method_that_its_space_lacks(tmp_path):
    space = Space.model_validate({"name": "test", "data": {}})
    trial = Trial(0, {"model": "mine.py:Mine"}, 0, state="complete", evaluations=scored(0.5))
    with pytest.raises(InputError, match=r"model cannot be 'mine\.py:Mine'"):
        winning_overrides(Run(tmp_path, "id", space, "shapes", "", trials=[trial]))


def test_nodes_are_asked_for_the_packages_that_a_method_imports():
    plugin = Plugin("mine.py:Mine", "Mine", "mine.py", "import math, sklearn.svm, protoprop")
    settings = Settings.with_plugins((plugin,))(model=plugin.name)
    assert required_imports([settings]).installed["sklearn"] == ["scikit-learn"]
