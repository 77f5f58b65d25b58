"""How methods, ours and users', declare their settings."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import protoprop
from protoprop import InputError, Settings
from protoprop.methods.plugins.loading import find_plugin
from protoprop.methods.registry import model_class
from protoprop.settings import METHODS
from protoprop.settings.plugins import Plugin, SettingSpec
from tests.protoprop.methods.test_methods import ONE_MORE_LOSS, check, plugged


@pytest.mark.parametrize("name", METHODS)
def test_a_methods_model_has_the_options_that_its_registry_entry_names(name):
    cls = model_class(Settings(model=name, word_vectors="words.txt"))
    assert (cls.Options, cls.reads) == (METHODS[name].options, METHODS[name].reads)
    assert cls.reads | METHODS[name].ignores <= set(Settings.field_names())


def test_the_defaults_include_a_users_method():
    own = SettingSpec("sharpness", 2.0, "float")
    known = Settings.with_plugins((Plugin("mine.py:Mine", "Mine", "mine.py", "", settings=(own,)),))
    assert known.defaults() == vars(Settings()) | {"sharpness": 2.0}


def test_one_line_in_an_options_class_makes_a_setting_and_a_constant_makes_none(tmp_path):
    shutil.copytree(Path(protoprop.__file__).parent, tmp_path / "protoprop")
    file, start = tmp_path / "protoprop/settings/methods.py", "    tmn_layers: "
    added = (
        "    SIDE = 2**3\n"
        "    SHAPE: ClassVar[tuple[int, int]] = SIDE, SIDE\n"
        f"    tmn_extra: int = option(SIDE * SIDE, low=1)\n{start}"
    )
    file.write_text(file.read_text(encoding="utf-8").replace(start, added), encoding="utf-8")
    program = """
import sys
from protoprop import Settings
assert not {"SIDE", "SHAPE"} & set(Settings.field_names())
readers = [model for model in ("tmn", "attop") if "tmn_extra" in Settings.read_by(model)]
print(Settings.tmn_extra, Settings(tmn_extra=5.0).tmn_extra, *readers, "torch" in sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert said.split() == [b"64", b"5", b"tmn", b"False"]


def test_a_stored_method_keeps_a_setting_whose_name_one_of_ours_has_taken():
    own = SettingSpec("temperature", "warm", "str")
    known = Settings.with_plugins((Plugin("mine.py:Mine", "Mine", "mine.py", "", settings=(own,)),))
    settings = known.from_dict({"model": "mine.py:Mine"})
    assert pickle.loads(pickle.dumps(settings)).temperature == "warm"
    assert known(model="independent").without_other_plugins() == Settings(model="independent")
    with pytest.raises(InputError, match="Mine and protoprop define temperature in different ways"):
        known(model="protoprop")


def test_a_subclass_reads_our_options_and_may_give_one_another_default(tmp_path):
    (tmp_path / "tight.py").write_text(ONE_MORE_LOSS.replace("lambda_norm", "lambda_hsic"))
    plugin = find_plugin("tight.py:Tight", [tmp_path])
    assert set(plugin.reads) == METHODS["protoprop"].reads - {"lambda_hsic"}
    check(settings := plugged(tmp_path, plugin.name))
    assert settings.lambda_hsic == 0.5


WITH_CONSTANTS = """
from typing import ClassVar, Final

from protoprop import ProtoProp, option

BASE = 2**3


class Mine(ProtoProp):
    class Options(ProtoProp.Options):
        PLAIN = [1, 2]
        SHAPE: ClassVar[tuple[int, int]] = (3, 4)
        LIMIT: Final = 2 * BASE
        width: int = option(BASE, high=LIMIT)
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_a_constant_in_a_users_options_is_no_setting(header, tmp_path):
    (tmp_path / "mine.py").write_text(header + WITH_CONSTANTS)
    plugin = find_plugin("mine.py:Mine", [tmp_path])
    assert plugin.settings == (SettingSpec("width", 8, "int", bounds={"high": 16}),)
    assert set(plugin.reads) == METHODS["protoprop"].reads


def test_the_file_of_text_features_follows_the_settings_but_is_not_one_of_them():
    settings = replace(Settings(text_features_file="labels.text"), epochs=1.0)
    assert pickle.loads(pickle.dumps(settings)).text_features_file == "labels.text"
    assert asdict(settings) == asdict(Settings(epochs=1.0))
    with pytest.raises(InputError, match="unknown key"):
        Settings.from_dict({"text_features_file": "labels.text"})
