"""Small data sets in each layout. An attribute is drawn as a colour, an object as a pattern.

Every builder takes the folder to fill and returns it.
"""

import csv
import hashlib
import pickle
from itertools import product

import numpy as np
from PIL import Image

COLORS = ("blue", "green", "red", "yellow")
SHAPES = ("cube", "cylinder", "sphere")
PAIRS = list(product(COLORS, SHAPES))
UNSEEN = [("blue", "cube"), ("green", "sphere"), ("red", "cylinder"), ("yellow", "cube")]
SEEN = [pair for pair in PAIRS if pair not in UNSEEN]
PAIR_LISTS = {"train": SEEN, "val": PAIRS, "test": PAIRS}


def _generator(text):
    return np.random.default_rng(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]))


def write_image(path, pair, size=16, salt="", blotches=16):
    """The noise and the blotches depend on the file's name and `salt`, so no two are alike."""
    color = _generator(f"attribute {pair[0]}").uniform(40, 240, 3)
    pattern = _generator(f"object {pair[1]}").uniform(0.2, 1, (4, 4, 1))
    cells = np.arange(size) * 4 // size
    chance = _generator(f"{pair} {path.name}{salt}")
    noise = chance.normal(0, 8, (size, size, 3))
    noise += chance.normal(0, blotches, (4, 4, 1))[cells][:, cells]
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = pattern[cells][:, cells] * color + noise
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def split_rows(pair_lists=PAIR_LISTS, per_pair=2):
    """(number, pair, split) for each image."""
    listed = [(pair, split) for split, pairs in pair_lists.items() for pair in pairs]
    return [(number, *entry) for number, entry in enumerate(listed * per_pair)]


def table_dataset(root, pairs=PAIRS, per_pair=6, size=16, group_size=None):
    """labels.csv with no split column, and with groups of mixed pairs if `group_size` is given."""
    rows = []
    for number, pair in enumerate(list(pairs) * per_pair):
        rows.append([f"images/{number:04d}.png", *pair])
        write_image(root / rows[-1][0], pair, size)
    header = ["image", "attribute", "object"]
    if group_size:
        header.append("group")
        for row, place in zip(rows, _generator("groups").permutation(len(rows)), strict=True):
            row.append(f"photo {place // group_size}")
    write_csv(root / "labels.csv", header, rows)
    return root


GROUPS = {"attribute": ["colour", "finish"]}


def grouped_dataset(root, per_combination=8):
    """The left half of an image shows its colour, the right half its finish.

    Every tenth finish is blank, and every 13th colour has a second value.
    """
    rows, finishes = [], ("dull", "oily", "red", "wet")  # "red" is a value of both groups
    for number, labels in enumerate(list(product(COLORS, finishes, SHAPES)) * per_combination):
        colour, finish, shape = labels
        halves = []
        for value in colour, f"finish {finish}":
            write_image(path := root / "images" / f"{number:04d}.png", (value, shape))
            halves.append(np.asarray(Image.open(path))[:, ::2])
        Image.fromarray(np.concatenate(halves, axis=1)).save(path)
        second = f";{COLORS[COLORS.index(colour) - 1]}" * (number % 13 == 0)
        rows.append([f"images/{path.name}", colour + second, finish * bool(number % 10), shape])
    write_csv(root / "labels.csv", ["image", "colour", "finish", "object"], rows)
    return root


def split_table_dataset(root, pair_lists=PAIR_LISTS, per_pair=2, size=16):
    """labels.csv with a split column; each split's images are in a folder of its name."""
    rows = []
    for number, pair, split in split_rows(pair_lists, per_pair):
        rows.append([f"{split}/{number:04d}.png", *pair, split])
        write_image(root / rows[-1][0], pair, size)
    write_csv(root / "labels.csv", ["image", "attribute", "object", "split"], rows)
    return root


def folder_dataset(root, pairs=PAIRS, per_pair=3, size=16, separator="_", salt=""):
    """attribute_object folders, or attribute/object ones with `separator="/"`."""
    for pair, number in product(pairs, range(per_pair)):
        write_image(root / separator.join(pair) / f"{number}.png", pair, size, salt)
    return root


def aoclevr_pickle(root, variant="VT", code="4000", seen_seed=0):
    stem = f"{variant}_random__comp_seed_{code}__seen_seed_{seen_seed}"
    return root / "metadata_pickles" / f"metadata_ao_clevr__{stem}__train.pkl"


def aoclevr_dataset(root, pair_lists=PAIR_LISTS, per_pair=2, size=16, **which):
    """`which` goes to `aoclevr_pickle`."""
    data = {f"{split}_data": [] for split in pair_lists}
    metadata = []
    for number, (color, shape), split in split_rows(pair_lists, per_pair):
        file = f"ao_clevr_{shape}_{number:06d}.png"
        write_image(root / "images" / file, (color, shape), size, blotches=0)
        data[f"{split}_data"].append((file, color, shape))
        extras = ("rubber", "metal")[number % 2], ("small", "large")[number % 3 == 0]
        metadata.append([file, shape, shape, color, *extras, "[0, 0, 0]", "[0, 0, 0]", file])
    seen = data["seen_pairs"] = list(pair_lists["train"])
    for split in ("val", "test"):
        data[f"unseen_closed_{split}_pairs"] = [p for p in pair_lists[split] if p not in seen]
    source = aoclevr_pickle(root, **which)
    source.parent.mkdir(exist_ok=True)
    source.write_bytes(pickle.dumps(data))
    header = "image_filename,split,shape,color,material,size,pixel_coords,3d_coords,image"
    write_csv(root / "objects_metadata.csv", header.split(","), metadata)
    return root


def read_pair_lists(folder):
    """The lists in `folder`/compositional-split-natural, for `natural_dataset`."""
    lists = folder / "compositional-split-natural"
    return {
        split: [
            tuple(line.split()) for line in (lists / f"{split}_pairs.txt").read_text().splitlines()
        ]
        for split in ("train", "val", "test")
    }


def natural_dataset(root, pair_lists=PAIR_LISTS, per_pair=1, size=16, every=1, original=None):
    """Only every `every`-th row gets an image. `original`: a folder for UT-Zappos's own paths."""
    records = []
    for number, pair, split in split_rows(pair_lists, per_pair)[::every]:
        file, own = f"{'_'.join(pair)}/{number}.jpg", f"{pair[1]}/Some Brand/{number}.jpg"
        write_image(root / original / own if original else root / "images" / file, pair, size)
        records.append(
            {"image": file, "_image": own, "attr": pair[0], "obj": pair[1], "set": split}
        )
    lists = root / "compositional-split-natural"
    lists.mkdir()
    for split, pairs in pair_lists.items():
        (lists / f"{split}_pairs.txt").write_text("".join(f"{a} {o}\n" for a, o in pairs))
    write_t7(root, records)
    return root


def write_t7(root, records):
    """What `torch.save` wrote before PyTorch 1.6, made without importing torch."""
    parts = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, records, [])
    path = root / "metadata_compositional-split-natural.t7"
    path.write_bytes(b"".join(pickle.dumps(part, protocol=2) for part in parts))
