"""Each shipped space's own recipe, shrunk only in size, through every command that uses a model."""

import base64
import json
import re
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from ruamel.yaml import YAML

import protoprop
from protoprop.data import open_dataset
from search.space.loading import SHIPPED
from tests.protoprop.backbones.repositories import save_repository, save_with_text
from tests.protoprop.data import builders
from tests.search.commands import ROOT, finish, sets

pytestmark = pytest.mark.slow

RECIPES = sorted(path.stem for path in SHIPPED.glob("*.yaml"))
MOST = {"epochs": 2, "batch_size": 16, "image_size": 32, "graph_hidden_dim": 32}
MOST |= {"pooled_blocks": 2, "head_epochs": 1, "tuned_blocks": 1}
SMALL = sets(
    *("data.image_size=32", "run_cap=2", "early_terminate.type=none", "finalists.top=1"),
    *("finalists.seeds=2", "resources.cpus_per_trial=1", "name=tiny"),
)
# All the commands in one process, whose imports would else be most of the time.
COMMANDS = """
import contextlib, json, sys
from search.cli import main
for number, words in enumerate(json.loads(sys.argv[1])):
    with open(f"output-{number}", "w") as output, contextlib.redirect_stdout(output):
        try:
            main(words)
        except SystemExit as exit:
            assert not exit.code, words
"""


def shrunk(node, towers, name=None):
    """The same space, with tiny networks of the same families and with small sizes."""
    if isinstance(node, dict):
        own = ("value", "values", "prior", "cases")
        return {k: shrunk(v, towers, name if k in own else k) for k, v in node.items()}
    if isinstance(node, list):
        items = [shrunk(item, towers, name) for item in node]
        return [item for place, item in enumerate(items) if item not in items[:place]]
    if name in ("backbone", "text_encoder"):
        return next((folder for family, folder in towers.items() if family in node), node)
    return min(node, MOST[name]) if name in MOST and isinstance(node, int) else node


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    save_repository("resnet", folder / "resnet")
    save_repository("dinov2", folder / "dinov2")
    save_with_text("siglip", folder / "siglip")
    folders = {path.name: str(path) for path in folder.iterdir()}
    return folders | {"mobilenet": folders["resnet"]}


def write_space(recipe, towers, folder):
    space = YAML(typ="safe").load(SHIPPED / f"{recipe}.yaml")
    YAML(typ="safe").dump(shrunk(space, towers), folder / "space.yaml")
    labels = {label for pair in builders.PAIRS for label in pair}
    vectors = np.random.default_rng(0).normal(size=(len(labels), 4))
    lines = (" ".join(map(str, [w, *v])) for w, v in zip(sorted(labels), vectors, strict=True))
    (folder / "words.vec").write_text("\n".join(lines))


def cut_out(source, target):
    """The image with a transparent half, under which lies black."""
    pixels = np.array(Image.open(source).convert("RGBA"))
    pixels[:, : pixels.shape[1] // 2] = 0
    Image.fromarray(pixels).save(target)
    return target


def by_the_docs(folder, photo, monkeypatch):
    """The best pair's probability, by the ONNX recipe of docs/models.md."""
    page = (ROOT / "docs" / "models.md").read_text(encoding="utf-8")
    (recipe,) = (code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "onnx" in code)
    monkeypatch.chdir(folder)
    exec(recipe.replace('"photo.jpg"', repr(str(photo))), names := {})
    odds = np.exp(names["scores"][0] - names["scores"].max())
    return 1 / odds.sum()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_way_of_using_the_model_gives_the_same_answers(
    recipe, towers, workspace, monkeypatch
):
    import mlflow

    folder = workspace.folder
    data = builders.split_table_dataset(folder / "data", per_pair=6, size=32)
    write_space(recipe, towers, folder)
    test = open_dataset(protoprop.DataConfig(str(data))).test
    photos = [str(test.path(row)) for row in range(len(test))]
    transparent = cut_out(photos[0], folder / "cut-out.png")
    searching = ["search", "--space", "space.yaml", "--data", "data", "--test", *SMALL]
    if recipe == "custom":  # its whole portfolio
        searching += sets("run_cap=16", "validation.folds=2")
    commands = [
        [*searching, *sets("word_vectors=words.vec")],
        ["predict", "runs/tiny", *photos, str(transparent), "--top", "1", "--json"],
        ["evaluate", "runs/tiny", "--data", "data", "--split", "test", "--json"],
        ["refit", "runs/tiny"],
        ["predict", "runs/tiny/refit", photos[0], "--json"],
        ["data", "audit", "runs/tiny", "--json"],
        ["export", "runs/tiny", "--onnx", "model.onnx"],
    ]
    finish(workspace.start(json.dumps(commands), entry=("-c", COMMANDS)))
    predicted, evaluated, refit, doubts = (
        json.loads((folder / f"output-{number}").read_text()) for number in (1, 2, 4, 5)
    )

    *expected, of_transparent = (each["predictions"][0]["probability"] for each in predicted)
    tested = pq.read_table(workspace.run / "test" / "predictions.parquet").to_pydict()
    assert tested["probability"] == pytest.approx(expected, abs=1e-3)
    assert evaluated["accuracy"] == pytest.approx(np.mean(tested["correct"]))
    assert refit[0]["predictions"] and not {row["image"] for row in doubts} & set(test.files)
    assert by_the_docs(folder, photos[0], monkeypatch) == pytest.approx(expected[0], abs=1e-3)
    assert by_the_docs(folder, transparent, monkeypatch) == pytest.approx(of_transparent, abs=1e-3)

    monkeypatch.setattr(sys, "path", list(sys.path))  # loading puts its code there
    (logged,) = (folder / "mlruns").rglob("MLmodel")
    sent = [base64.b64encode(test.path(row).read_bytes()).decode() for row in range(len(test))]
    served = mlflow.pyfunc.load_model(str(logged.parent)).predict(sent)
    assert list(served.probability) == pytest.approx(expected, abs=1e-3)
