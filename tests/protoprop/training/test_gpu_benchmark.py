"""benchmarks/gpu.py, cut down to tiny networks and data."""

import json

import pytest
import torch

from benchmarks import gpu
from protoprop import Settings
from search.space import load_space
from tests.protoprop.backbones.repositories import save_repository, save_with_text
from tests.protoprop.data.builders import natural_dataset


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a training to the bit")
def test_slices_give_what_one_call_gives_and_repeat_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "_STEPS_BETWEEN_CLOCK_CHECKS", 2)
    save_repository("resnet", tmp_path / "resnet-18")
    save_repository("dinov2", tmp_path / "dinov2-small")
    save_with_text("siglip", tmp_path / "siglip")
    data = natural_dataset(tmp_path / "data", per_pair=2)
    tiny = json.dumps({"image_size": 32, "epochs": 2, "batch_size": 4})

    def call(out, minutes):
        places = f"--data={data}", f"--weights={tmp_path}", f"--out={tmp_path / out}"
        rows = "--rows", "authors", "vit-lora", "csp", "--seeds=0"
        return gpu.main([*places, *rows, f"--set={tiny}", f"--minutes={minutes}"])

    def results(out):
        (file,) = (tmp_path / out).iterdir()
        return [json.loads(line) | {"seconds": 0} for line in file.read_text().splitlines()]

    assert call("whole", 10) == call("whole", 10) == 0
    slices = next(count for count in range(1, 99) if call("sliced", 0) != gpu.UNFINISHED)
    assert slices > 4
    assert results("sliced") == results("whole")
    assert [(line["row"], len(line["curve"])) for line in results("whole")] == [
        ("authors", 2),
        ("vit-lora", 2),
        ("csp", 2),
    ]


def test_a_missing_model_is_named(tmp_path, capsys):
    data = natural_dataset(tmp_path / "data")
    with pytest.raises(SystemExit):
        gpu.main([f"--data={data}", f"--weights={tmp_path}", f"--out={tmp_path}"])
    assert "resnet-18: no such folder" in capsys.readouterr().err


def test_the_authors_row_is_the_shipped_space(tmp_path):
    space, (crop, values) = load_space("utzappos-authors", data=str(tmp_path)), gpu.ROWS["authors"]
    assert Settings(**values | {"backbone": "resnet18"}) == space.settings(space.default_params())
    assert crop == space.data.crop
