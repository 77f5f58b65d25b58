"""Methods declare their settings beside their code, ours as users' do."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import protoprop
from protoprop import InputError, Settings
from protoprop.methods.plugins.loading import find_plugin
from protoprop.methods.registry import model_class
from protoprop.settings import METHODS
from protoprop.settings.own_method import OwnSetting, Plugin, options_of
from protoprop.settings.shared import BUILT_IN
from tests.protoprop.methods.test_methods import ONE_MORE_LOSS, check, plugged


@pytest.mark.parametrize("name", METHODS)
def test_what_is_read_from_a_methods_source_is_what_its_class_declares(name):
    cls = model_class(Settings(model=name, word_vectors="words.txt"))
    assert (cls.model_name, cls.reads) == (name, METHODS[name])
    assert options_of(cls) == options_of(BUILT_IN[name])
    assert cls.reads <= set(Settings.field_names())


def test_the_defaults_include_a_users_method():
    own = OwnSetting("sharpness", 2.0, "float")
    known = Settings.extended((Plugin("mine.py:Mine", "Mine", "mine.py", "", settings=(own,)),))
    assert known.defaults() == vars(Settings()) | {"sharpness": 2.0}


def test_one_line_in_a_baselines_file_makes_a_setting_that_needs_no_torch(tmp_path):
    shutil.copytree(Path(protoprop.__file__).parent, tmp_path / "protoprop")
    file, start = tmp_path / "protoprop/methods/baselines/tmn.py", "    class Options:\n"
    added = f"{start}        tmn_extra: int = option(_GATING_DIM, low=1)\n"
    file.write_text(file.read_text(encoding="utf-8").replace(start, added), encoding="utf-8")
    program = """
import sys
from protoprop import Settings
readers = [model for model in ("tmn", "attop") if "tmn_extra" in Settings.read_by(model)]
print(Settings.tmn_extra, Settings(tmn_extra=5.0).tmn_extra, *readers, "torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert said.split() == [b"64", b"5", b"tmn", b"False"]


def test_a_stored_method_keeps_a_setting_whose_name_one_of_ours_has_taken():
    own = OwnSetting("temperature", "warm", "str")
    known = Settings.extended((Plugin("mine.py:Mine", "Mine", "mine.py", "", settings=(own,)),))
    settings = known.from_dict({"model": "mine.py:Mine"})
    assert pickle.loads(pickle.dumps(settings)).temperature == "warm"
    assert known(model="independent").alone() == Settings(model="independent")
    with pytest.raises(InputError, match="Mine and protoprop define temperature in different ways"):
        known(model="protoprop")


def test_a_subclass_reads_our_options_and_may_give_one_another_default(tmp_path):
    (tmp_path / "tight.py").write_text(ONE_MORE_LOSS.replace("lambda_norm", "lambda_hsic"))
    plugin = find_plugin("tight.py:Tight", [tmp_path])
    assert set(plugin.reads) == METHODS["protoprop"] - {"lambda_hsic"}
    check(settings := plugged(tmp_path, plugin.name))
    assert settings.lambda_hsic == 0.5
