"""A model knows its images and its columns, whatever has become of its table."""

import json
import shutil
from contextlib import closing

import pandas as pd
import pytest

import protoprop
import search
from protoprop.data import open_dataset
from tests.protoprop.backbones.repositories import save_small_backbone
from tests.protoprop.data import builders
from tests.search.commands import Workspace, sets

pytestmark = pytest.mark.xdist_group("changed_tables")

RARE = ("gold", "cube")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A search of the column `trim`, beside a `colour` that would be found by its name."""
    with closing(Workspace(tmp_path_factory.mktemp("trim"))) as space:
        root = builders.table_dataset(space.folder / "data", per_pair=14)
        builders.write_image(root / "rare.png", RARE)
        rows = pd.read_csv(root / "labels.csv").rename(columns={"attribute": "trim"})
        rows.loc[len(rows)] = "rare.png", *RARE
        rows["colour"] = rows.trim.to_numpy()[::-1]
        rows.to_csv(root / "labels.csv", index=False)
        save_small_backbone(space.folder / "small.pt")
        recipe = sets(f"weights={space.folder}/small.pt", "augmentation=none", "lr=0.01")
        space.search("--data", root, "--column", "attribute=trim", "--trials", 1, *recipe)
        space.rows, space.data = rows, open_dataset(space.read().space.data)
        yield space


@pytest.fixture
def changed(shop, copy):
    """The data under other names and in another order, with one more image."""
    shutil.copytree(shop.folder / "data" / "images", copy.folder / "moved")
    rows = shop.rows[-2::-1].assign(image=shop.rows.image.str.replace("images/", "moved/"))
    builders.write_image(copy.folder / "new.png", builders.PAIRS[0])
    rows.loc[-1] = "new.png", *builders.PAIRS[0], "red"
    rows.rename(columns=str.upper).to_csv(table := copy.folder / "grown.csv", index=False)
    return table


def scored(workspace, model, table, *flags):
    return json.loads(workspace.command("evaluate", model, "--data", table, "--json", *flags))


def test_training_images_stay_out_and_test_images_count_as_a_use(shop, copy, changed):
    found, data = scored(copy, copy.run, changed), shop.data
    assert found["images"] == len(data.val) + len(data.test) + 1
    assert search.open_run(copy.run).summary["test_uses"] == 1

    alone = shutil.copytree(copy.run / "best", copy.folder / "alone")
    on_val = scored(copy, alone, changed, "--split", "val")
    assert on_val["images"] == len(data.val)
    assert on_val["auc_exact"] == pytest.approx(
        scored(copy, alone, shop.folder / "data", "--split", "val")["auc_exact"]
    )


def test_another_column_is_never_scored_in_place_of_the_models(copy, changed):
    pd.read_csv(changed).drop(columns="TRIM").to_csv(changed, index=False)
    output = copy.command("evaluate", copy.run, "--data", changed, status=2)
    assert "has no column 'trim'" in output and "--column attribute=COLOUR" in output


def test_the_default_bias_is_for_the_tables_own_share_of_new_pairs(shop):
    model, data = protoprop.load(shop.run), shop.data
    share = model.card.calibration["open"]["attribute"].expected_share
    unseen = sum(data.vocabulary.has_unseen(split.labels).sum() for split in data.splits)
    assert share == pytest.approx(unseen / len(shop.rows), abs=0.1)
    assert model.biases("open") == model.biases("open", share) != model.fitted_biases("open")


def test_a_refit_expects_few_new_pairs_and_refuses_other_pretrained_weights(shop, copy):
    copy.command("refit", copy.run)
    assert (
        protoprop.load(copy.run / "refit").card.calibration["open"]["attribute"].expected_share
        < 0.02
    )
    weights = shop.folder / "small.pt"
    original = weights.read_bytes()
    try:
        weights.write_bytes(original + b"\0")
        assert "changed since" in copy.command("refit", copy.run, status=2)
    finally:
        weights.write_bytes(original)


def test_an_audit_judges_no_rare_label_and_is_not_reused_for_other_labels(shop, copy):
    rows = json.loads(copy.command("data", "audit", copy.run, "--json").split("images.\n")[-1])
    assert "rare.png" not in [row["image"] for row in rows]
    moved = shutil.copytree(shop.folder / "data", copy.folder / "corrected")
    shop.rows.assign(trim=shop.rows.colour).to_csv(moved / "labels.csv", index=False)
    assert "not the data" in copy.command("data", "audit", copy.run, "--data", moved, status=2)
