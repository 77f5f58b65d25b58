import pytest
import torch

from protoprop.data import open_dataset
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import Trainer

DATA = DataConfig(image_size=32, images_per_pair=12)
TINY = {
    "backbone": "small",
    "weights": "none",
    "epochs": 2,
    "batch_size": 32,
    "lr": 2e-3,
    "backbone_dim": 32,
    "prototype_dim": 16,
    "graph_hidden_dim": 24,
}


@pytest.fixture(scope="session")
def shapes():
    return open_dataset(DATA)


@pytest.fixture(scope="session")
def make_trainer(shapes):
    def make(seed=0, rungs=(), device="cpu", **settings):
        return Trainer(Settings(**TINY | settings), shapes, DATA, seed, rungs, torch.device(device))

    return make


@pytest.fixture
def word_file(tmp_path, shapes):
    words = shapes.vocabulary.attributes + shapes.vocabulary.objects
    vectors = torch.randn(len(words), 8, generator=torch.Generator().manual_seed(0)).tolist()
    lines = [f"{w} {' '.join(map(str, v))}\n" for w, v in zip(words, vectors, strict=True)]
    (path := tmp_path / "words.txt").write_text("".join(lines))
    return str(path)


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The settings that name a tiny random one."""
    from tests.protoprop.backbones.repositories import save_with_text

    save_with_text("siglip", folder := tmp_path_factory.mktemp("siglip"))
    return {"backbone": str(folder), "weights": "torchvision", "freeze": "all"}
