"""Finds out which layout a path holds, and reads it."""

import csv
from pathlib import Path

from protoprop.config import BUILTIN_ROOT, DataConfig
from protoprop.data.dataset import Dataset
from protoprop.data.labels import Labels, Row
from protoprop.data.ratio import unseen_percent
from protoprop.data.shapes import read_shapes
from protoprop.data.splitting import split_labels
from protoprop.data.unpickle import load_pickle
from protoprop.errors import InputError


def open_dataset(config: DataConfig) -> Dataset:
    if config.root == BUILTIN_ROOT:
        return read_shapes(config).to_dataset()
    root = Path(config.root).expanduser().absolute()
    if not root.exists():
        raise InputError(f"{config.root}: no such file or folder. Check the path.")
    if (root / "metadata_pickles").is_dir():
        code = f"{unseen_percent(config.split)}{config.split_id:02d}"
        stem = f"{config.variant}_random__comp_seed_{code}__seen_seed_{config.seen_seed}"
        source = root / "metadata_pickles" / f"metadata_ao_clevr__{stem}__train.pkl"
        data = load_pickle(source)
        rows = [
            Row(f"images/{file}", (a, o), split)
            for split in ("train", "val", "test")
            for file, a, o in data[f"{split}_data"]
        ]
        name = f"{root.name} {config.variant} {code}"
        return Labels(name, root, rows, native_size=96, sources=(source,)).to_dataset()
    table = root / "labels.csv" if root.is_dir() else root
    with table.open() as file:
        rows = [
            Row(r["image"], (r["attribute"], r["object"]), r.get("split", ""), r.get("group", ""))
            for r in csv.DictReader(file)
        ]
    labels = Labels(table.parent.name, table.parent, rows, sources=(table,))
    return (labels if rows[0].split else split_labels(labels, config)).to_dataset()
