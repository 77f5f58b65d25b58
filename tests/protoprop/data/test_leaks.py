"""No photograph and no group is on two sides of a split, and no unseen pair is trained on."""

import io
import shutil
from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from protoprop.data import View, cached_images, check_dataset
from protoprop.data.splits.duplicates import duplicate_ids
from protoprop.data.splits.leaks import scan_for_duplicates
from protoprop.settings import BUILTIN_ROOT
from tests.protoprop.data import builders
from tests.protoprop.data.builders import PAIRS, UNSEEN
from tests.protoprop.data.reading import contents, opened, pairs_of

HEADER = ["image", "attribute", "object"]
# The end of a copy's name -> its size, as a share of the original's.
COPIES = {"same.png": 1, "saved.jpg": 1, "smaller.png": 0.5, "larger.jpg": 1.5}


def noise(chance, side):
    return Image.fromarray(chance.integers(0, 256, (side, side, 3), dtype=np.uint8))


def photograph(chance):
    return noise(chance, 12).resize((64, 48), Image.Resampling.BICUBIC)


def save_copy(image, root, number, kind):
    size = [round(side * COPIES[kind]) for side in image.size]
    image.resize(size).save(root / f"{number}-{kind}")
    return f"{number}-{kind}"


def source(file):
    return file.partition("-")[0].removesuffix(".png")


@pytest.mark.parametrize("seed", range(9))
def test_no_split_shares_a_photograph_or_a_group_or_trains_on_an_unseen_pair(tmp_path, seed):
    chance, rows = np.random.default_rng(seed), []
    # None, train and test, or all three; the given ones are careless.
    sides = [[""], ["train"] * 4 + ["test"], ["train"] * 4 + ["val", "test"]][seed % 3]
    for number, pair in enumerate(PAIRS * 12):
        (image := photograph(chance)).save(tmp_path / f"{number}.png")
        kinds = [kind for kind in COPIES if chance.random() < 0.15]
        files = [f"{number}.png", *(save_copy(image, tmp_path, number, kind) for kind in kinds)]
        for file in files + files[: chance.random() < 0.1]:
            label = PAIRS[chance.integers(len(PAIRS))] if chance.random() < 0.1 else pair
            side = "test" if seed % 3 and label in UNSEEN else chance.choice(sides)
            group = chance.choice(["{}", "{}.0", "0{}"]).format(chance.integers(60))
            group = group if chance.random() < 0.3 else ""
            rows.append([file, *label, side, group])
    builders.write_csv(tmp_path / "labels.csv", [*HEADER, "split", "group"], rows)
    dataset = opened(tmp_path, split_seed=seed)

    homes = defaultdict(set)
    for split in dataset.splits:
        for tie in [
            *map(source, split.files),
            *(f"group {float(name)}" for name in split.group_ids if name),
        ]:
            homes[tie].add(split.name)
    assert max(map(len, homes.values())) == 1 and all(dataset.splits)
    shown = {tuple(row[1:3]) for row in rows if homes[source(row[0])] == {"train"}}
    assert shown == set(pairs_of(dataset, dataset.train))
    assert sum(map(len, dataset.splits)) + sum(dataset.left_out.values()) == len(rows)
    if seed % 3:
        assert list(dataset.test.files) == [row[0] for row in rows if row[3] == "test"]


@pytest.mark.parametrize("kind", ["same.png", "saved.jpg"])
def test_remembering_noise_that_is_listed_twice_scores_at_chance(tmp_path, kind):
    chance, rows = np.random.default_rng(0), []
    for number, pair in enumerate(PAIRS * 20):
        (image := noise(chance, 32)).save(tmp_path / f"{number}.png")
        rows += [
            [file, *pair] for file in (f"{number}.png", save_copy(image, tmp_path, number, kind))
        ]
    builders.write_csv(tmp_path / "labels.csv", HEADER, rows)

    def seen_accuracy(dataset):
        train, test = (
            cached_images(split, View(16, "stretch")).pixels.reshape(len(split), -1) - 127.5
            for split in (dataset.train, dataset.test)
        )
        right = dataset.train.labels[(test @ train.T).argmax(axis=1)] == dataset.test.labels
        return right[dataset.vocabulary.seen[dataset.test.labels]].mean()

    assert seen_accuracy(opened(tmp_path)) < 0.3  # chance is 1 in 7
    if kind != "same.png":
        assert seen_accuracy(opened(tmp_path, copies="identical")) > 0.6


def test_a_given_split_loses_its_training_side_and_says_so(tmp_path):
    before = opened(root := builders.split_table_dataset(tmp_path, per_pair=3, size=32))
    with Image.open(before.train.path(0)) as image:
        image.resize((48, 48)).save(before.test.path(0), "JPEG")
    shutil.copy(before.val.path(0), before.test.path(1))
    dataset = opened(root)
    lost = {before.train.files[0], before.val.files[0]}
    assert contents(dataset) == [row for row in contents(before) if row[0] not in lost]
    report = check_dataset(dataset, open_test=False).to_json()
    assert report["left_out"] == {"copies": 2} and "Left out 2 rows" in report["warnings"][0]


def test_a_benchmark_loses_only_identical_files(tmp_path):
    before = opened(root := builders.aoclevr_dataset(tmp_path, size=32))
    with Image.open(before.train.path(0)) as image:
        image.save(before.test.path(0), compress_level=1)
    shutil.copy(before.train.path(1), before.test.path(1))
    assert opened(root).unused == (before.train.files[1],)


def test_distinct_images_that_look_alike_are_not_joined(tmp_path):
    chance = np.random.default_rng(0)
    product = photograph(chance).convert("L")
    images = [ImageOps.colorize(product, (20, 20, blue), "white") for blue in range(20, 200, 15)]
    images += [Image.new("RGB", (32, 32), (200, 30, blue)) for blue in range(30)]
    images += [noise(chance, 256).point(lambda value: 100 + value // 16) for _ in range(20)]
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    drawn = opened(BUILTIN_ROOT, images_per_pair=2).val
    findings = scan_for_duplicates(tmp_path, [f"{n}.png" for n in range(len(images))], "similar")
    findings += scan_for_duplicates(drawn.root, drawn.files, "similar")
    labels = list(map(str, range(len(findings))))
    assert len(set(duplicate_ids(findings, labels, "similar"))) == len(findings)


def product_shot(chance, shade):
    """A shirt on white, which differs from the others of its shade by a few levels and a logo."""
    image = Image.new("RGB", (60, 80), "white")
    draw, (x, y) = ImageDraw.Draw(image), chance.integers([24, 40], [34, 48]).tolist()
    draw.rectangle((15, 15, 45, 65), tuple((shade + chance.integers(-5, 6, 3)).tolist()))
    draw.rectangle((x, y, x + 2, y + 2), tuple(chance.integers(0, 255, 3).tolist()))
    return image


def ids_of(folder, images, labels):
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    findings = scan_for_duplicates(folder, [f"{n}.png" for n in range(len(images))], "similar")
    return duplicate_ids(findings, labels, "similar")


def test_look_alikes_form_no_chain_across_labels_and_leave_each_label_enough_to_split(tmp_path):
    chance = np.random.default_rng(0)
    labels = [str(shade) for shade in range(230, 242, 3) for _ in range(120)]
    names = ids_of(tmp_path, [product_shot(chance, int(label)) for label in labels], labels)
    assert max(Counter(names).values()) <= 45
    across = len(set(zip(names, labels, strict=True))) - len(set(names))
    assert across <= 0.01 * len(labels)


@pytest.mark.parametrize("kind", ["mirrored", "thumbnail", "burst"])
def test_within_a_label_mirrored_copies_thumbnails_and_bursts_are_found(tmp_path, kind):
    chance = np.random.default_rng(0)
    originals = [photograph(chance) for _ in range(30)]

    def thumbnail(image):
        image.resize((32, 24)).save(file := io.BytesIO(), "JPEG", quality=60)
        return Image.open(file)

    def frame(image):
        return Image.fromarray(np.uint8(np.clip(image + chance.normal(0, 2, (48, 64, 3)), 0, 255)))

    sources = [0] * 12 if kind == "burst" else list(range(30))
    make = {"mirrored": ImageOps.mirror, "thumbnail": thumbnail, "burst": frame}[kind]
    images = originals + [make(originals[source]) for source in sources]
    names = ids_of(tmp_path, images, ["one label"] * len(images))
    assert names[30:] == [names[source] for source in sources] and len(set(names)) == 30
