"""The shared suite over every method, and the mistakes that a plug-in's author is shown."""

import pickle
import sys
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from safetensors.torch import load

from protoprop import InputError, Settings
from protoprop.data import Vocabulary
from protoprop.methods.plugins import loading
from protoprop.methods.plugins.check import check_method
from protoprop.methods.plugins.loading import find_plugin
from protoprop.model.assembly import single_model
from protoprop.model.card import Member, Recipe
from protoprop.model.onnx_export import export_onnx
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import deserialise
from protoprop.settings import METHODS
from protoprop.testing import MethodSuite
from protoprop.training.loop import Trainer
from tests.protoprop.conftest import DATA

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_method.py"
LAZY = Path(__file__).with_name("lazy_method.py")
IMPORTS_IN_BUILD = """
    def build(self):
        import lab_head
        super().build()
"""
ONE_MORE_LOSS = """\
from protoprop import ProtoProp

class Tight(ProtoProp):
    class Options:
        lambda_norm: float = 0.5

    def losses(self, features, targets):
        norm = features.pooled.square().mean()
        return super().losses(features, targets) | {"norm": (self.settings.lambda_norm, norm)}
"""


class TestProtoProp(MethodSuite):
    model = "protoprop"


class TestIndependent(MethodSuite):
    model = "independent"


class TestCge(MethodSuite):
    model = "cge"


class TestAdditive(MethodSuite):
    model = "additive"


class TestCrm(MethodSuite):
    model = "crm"


class TestExample(MethodSuite):
    model = f"{EXAMPLE}:MyMethod"


class TestLazyLayers(MethodSuite):
    model = f"{LAZY}:Lazy"
    settings: ClassVar = {"known_pairs": "seen"}

    def test_it_is_exported_as_it_scores(self, method_settings, tmp_path, shapes):
        onnxruntime = pytest.importorskip("onnxruntime")
        recipe, weights = Recipe(method_settings, DATA), self.trainer(method_settings).weights()
        card = single_model(recipe, shapes, weights, {}).card
        export_onnx(stored := Predictor(card, weights, "cpu"), path := tmp_path / "lazy.onnx")
        pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
        images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
        (scores,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
        named = [stored.vocabulary.pair_name(pair) for pair in scores.argmax(axis=1)]
        assert named == [(best.attribute, best.object) for (best,) in stored.predict(list(pixels))]


def check(settings):
    """On pairs whose counts all differ, so that no two axes can be swapped unnoticed."""
    pairs = np.array([[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [2, 1], [2, 2], [3, 0], [3, 2]])
    seen = ~np.isin(np.arange(len(pairs)), [2, 4])
    check_method(settings, 32, Vocabulary(tuple("abcd"), tuple("xyz"), pairs, seen))


def plugged(folder, name, **values):
    known = Settings.with_plugins((find_plugin(name, [folder]),))
    return known(model=name, backbone="small", weights="none", **values)


def test_a_subclass_of_protoprop_adds_one_loss_to_the_others(tmp_path, make_trainer):
    (tmp_path / "tight.py").write_text(ONE_MORE_LOSS)
    plain = make_trainer().settings
    settings = type(plugged(tmp_path, "tight.py:Tight"))(
        **vars(plain) | {"model": "tight.py:Tight"}
    )
    check(settings)
    ours, theirs = (MethodSuite().trainer(s).train_to(0.2) for s in (settings, plain))
    assert ours.pop("loss") == pytest.approx(theirs.pop("loss") + 0.5 * ours.pop("loss_norm"))
    assert ours == theirs
    assert settings.read_by(settings.model) > METHODS["protoprop"].reads
    assert pickle.loads(pickle.dumps(settings)) == settings


def install(site, name, modules, entry_points=""):
    (info := site / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "top_level.txt").write_text("\n".join(modules))
    (info / "entry_points.txt").write_text(f"[protoprop.methods]\n{entry_points}\n")
    for module, source in modules.items():
        (site / f"{module}.py").write_text(source)


def test_an_installed_method_is_found_by_its_entry_point(tmp_path, monkeypatch):
    source = f"import lab_layers\n{ONE_MORE_LOSS}"
    install(tmp_path, "layers", {"lab_layers": ""})
    install(tmp_path, "lab", {"lab_methods": source}, "tight = lab_methods:Tight")
    monkeypatch.syspath_prepend(tmp_path)
    settings = plugged(Path(), "tight")
    assert (settings.lambda_norm, settings.plugin.imports) == (0.5, {"lab_layers", "protoprop"})
    with pytest.raises(InputError, match="Did you mean 'tight'"):
        plugged(Path(), "tigth")


def test_a_method_may_know_its_data_and_hold_a_layer_twice(tmp_path, shapes):
    build = f"""
    def build(self):
        super().build()
        self.first = self.vocabulary.objects.index({shapes.vocabulary.objects[0]!r})
        self.again = self.graph
"""
    (tmp_path / "tight.py").write_text(ONE_MORE_LOSS + build)
    settings = plugged(tmp_path, "tight.py:Tight")
    check_method(settings, 32, shapes.vocabulary)
    trainer = MethodSuite().trainer(settings)
    members = [Member(Recipe(settings, DATA), 0)]
    stored = deserialise(load(trainer.weights()), members, shapes.vocabulary).models[0].state_dict()
    assert all(stored[name].equal(value) for name, value in trainer.model.state_dict().items())


def test_a_loss_that_appears_later_is_refused(tmp_path):
    late = """
    def before_step(self, step, steps):
        self.name = "late" if step > steps / 2 else "norm"
"""
    (tmp_path / "tight.py").write_text(ONE_MORE_LOSS.replace('"norm"', "self.name") + late)
    with pytest.raises(InputError, match=r"tight\.py:7: losses gave .*'late'\] at the last"):
        check(plugged(tmp_path, "tight.py:Tight"))


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("import torch\n", "import torhc\n", "import torhc", "No module named 'torhc'"),
        ("def build(self) -> None:", "def build(self)", "def build", "SyntaxError"),
        ("class MyMethod(", "class Mine(", None, "no subclass of protoprop.Model named MyMethod"),
        ("sharpness: float", "lr: float", "class MyMethod", "lr clashes with one of ours"),
        ("sharpness: float", "seed: float", "class MyMethod", "seed clashes"),
        ("sharpness: float = option(10.0, above=0)", "sharpness: float", "class My", "no default"),
        ("option(10.0, above=0)", "option(0, above=0)", "class MyMethod", "Give more than 0"),
        ("sharpness: float", "sharpness: list", "class MyMethod", "must be a bool, int"),
        (
            "settings.backbone_dim",
            "settings.prototype_dim",
            "dim = self",
            "Add that to its `reads`",
        ),
        ("settings.backbone_dim", "settings.backbone_dim + 1", "return lambda", "cannot be multi"),
        ("self.pairs(world)", "self.pairs()", "def classifier", "in the open world"),
        (
            "(features.pooled), dim=1)",
            "(features.pooled), dim=1).T",
            "def embed",
            "one row per image",
        ),
        ("embeddings @", "normalize(embeddings, dim=0) @", "def classifier", "that image alone"),
        (".square().mean()", ".square()", "def losses", "'overlap' is a tensor of shape"),
        (".square().mean()", ".mean().item()", "def losses", "'overlap' is a float"),
        (".square().mean()", ".mean() / 0", "def losses", "inf before any training"),
        ("self.objects = nn.Parameter(", "self.objects = (", "def build", "no parameter or buffer"),
    ],
)
def test_a_mistake_is_shown_with_its_line(tmp_path, old, new, line, cause):
    source = EXAMPLE.read_text()
    assert old in source
    (tmp_path / "mine.py").write_text(source := source.replace(old, new))
    with pytest.raises(InputError, match=cause) as caught:
        check(plugged(tmp_path, "mine.py:MyMethod", known_pairs="listed"))
    if line:
        number = next(n for n, text in enumerate(source.splitlines(), 1) if line in text)
        assert str(caught.value).startswith(f"mine.py:{number}: ")
        assert line in str(caught.value)


@pytest.mark.parametrize(
    "where", ["import lab_head\n{}", "{}" + IMPORTS_IN_BUILD], ids=["top", "build"]
)
def test_a_method_keeps_what_it_imports_and_names_what_is_missing(tmp_path, shapes, where):
    (tmp_path / "lab_head.py").write_text("")
    (tmp_path / "tight.py").write_text(where.format(ONE_MORE_LOSS))
    missing = r"tight\.py:\d+: No module named 'lab_head'.*PYTHONPATH"
    with pytest.raises(InputError, match=missing):
        check(plugged(tmp_path, "tight.py:Tight"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        check(settings := plugged(tmp_path, "tight.py:Tight"))
        weights = MethodSuite().trainer(settings).weights()
    (tmp_path / "lab_head.py").unlink()
    sys.modules.pop("lab_head", None)
    loading._run_source.cache_clear()
    restored = deserialise(load(weights), [Member(Recipe(settings, DATA), 0)], shapes.vocabulary)
    assert type(restored.models[0]).__name__ == "Tight"


def test_a_lazy_layer_that_is_never_called_is_refused(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY.read_text().replace("self.check(", "("))
    with pytest.raises(InputError, match=r"lazy\.py:\d+: check\.weight belongs to a lazy layer"):
        check(plugged(tmp_path, "lazy.py:Lazy"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_saved_on_windows_is_the_same_method(tmp_path, encoding):
    (tmp_path / "own_method.py").write_text(EXAMPLE.read_text(), encoding, newline="\r\n")
    saved, clean = (find_plugin("own_method.py:MyMethod", [f]) for f in (tmp_path, EXAMPLE.parent))
    assert saved == clean


def test_image_size_as_a_setting_trains_as_it_does_for_the_data(make_trainer, shapes):
    plain, sized = make_trainer(), make_trainer(image_size=24)
    small = Trainer(plain.settings, shapes, replace(DATA, image_size=24), device=plain.device)
    assert sized.train_to(0.5) == small.train_to(0.5) != plain.train_to(0.5)
