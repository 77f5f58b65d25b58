"""Each CUDA fast path against the plain one. These need only `protoprop` and a GPU."""

import gc

import numpy as np
import pytest
import torch

from protoprop import evaluate
from protoprop.data.images import batches
from protoprop.model.assembly import single_model
from protoprop.model.card import Recipe
from protoprop.model.predictor import Predictor
from protoprop.training.loop import DivergedError
from protoprop.training.probe import measure_cost
from tests.protoprop.backbones.repositories import FAMILIES, save_repository
from tests.protoprop.conftest import DATA

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def on_gpu(make_trainer):
    return lambda **settings: make_trainer(device="cuda", **{"precision": "float32"} | settings)


def test_the_gpu_computes_what_the_cpu_does(make_trainer, on_gpu):
    gpu, cpu = on_gpu(augmentation="crop"), make_trainer(augmentation="crop")
    assert gpu.train_to(1) == pytest.approx(cpu.train_to(1), rel=5e-3)


@pytest.mark.parametrize(
    "method", [{"model": "additive"}, {"model": "crm"}, {"pair_constants": "crm"}], ids=str
)
def test_what_is_solved_on_the_gpu_is_the_cpus(make_trainer, on_gpu, method, tmp_path):
    save_repository("dinov2", tmp_path / "dinov2")
    settings = {"backbone": str(tmp_path / "dinov2"), "weights": "torchvision", "freeze": "all"}
    gpu, cpu = (make(**settings, **method).advance() for make in (on_gpu, make_trainer))
    assert gpu.metrics.auc_exact == pytest.approx(cpu.metrics.auc_exact, abs=0.01)


@pytest.mark.parametrize(
    "variant",
    [
        {"schedule": "cosine", "hsic_warmup": 1, "augmentation": "flip_shift"},
        {"precision": "bfloat16"},
        {"precision": "float16"},
        {"model": "cge"},
        {"model": "independent"},
        {"model": "crm", "head_epochs": 1, "patch_features": True},
        {"freeze": "all"},
        {"freeze": "stage2", "augmentation": "flip"},
        {"image_mlp": True, "ema_decay": 0.8, "optimizer": "adamw", "graph_bias": True},
        {"softmax_pairs": "seen", "label_smoothing": 0.1, "head_weight": 1},
        {"cluster_metric": "score", "hsic_bandwidth": "median_squared", "drop_last": False},
        {"scales": 3, "similarity": "cosine", "class_score": "pooled"},
    ],
    ids=str,
)
def test_a_captured_step_trains_as_a_plain_one(on_gpu, word_file, variant):
    captured, plain = (on_gpu(word_vectors=word_file, **variant) for _ in range(2))
    plain.optimizer.graph = None
    for _ in range(2):
        ours, theirs = captured.advance(), plain.advance()
        assert ours.losses == pytest.approx(theirs.losses, rel=0.02)


@pytest.mark.parametrize("part", [{}, {"adapter": "lora"}, {"tuned_blocks": 1}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_captured_repository_trains_as_a_plain_one(on_gpu, shapes, tmp_path, family, part):
    save_repository(family, tmp_path)
    options = {"backbone": str(tmp_path), "weights": "torchvision", "pooling": "token_mean"}
    captured, plain = (on_gpu(**options, **part) for _ in range(2))
    plain.optimizer.graph = None
    losses = []
    for trainer in captured, plain:
        torch.manual_seed(0)  # some families drop paths at random
        losses.append(trainer.train_to(2))
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    stored = single_model(Recipe(captured.settings, DATA), shapes, captured.weights(), {})
    assert stored.evaluate(shapes.val).auc_exact == pytest.approx(
        captured.validate().auc_exact, abs=0.01
    )


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_stays_close_to_float32(on_gpu, precision):
    assert on_gpu(precision=precision).train_to(0.2) == pytest.approx(
        on_gpu().train_to(0.2), rel=0.03
    )


def test_a_step_never_waits_for_the_gpu(on_gpu):
    trainer = on_gpu(precision="auto", augmentation="crop")
    trainer.optimizer.graph = None
    trainer.train_to(1)
    rows = next(trainer.train_inputs.rows.batches(np.arange(32), 32))
    labels, windows = torch.zeros(32, dtype=torch.long).cuda(), torch.ones(32, 4).cuda()
    before = trainer.weights()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.optimizer.step(5, rows, labels, windows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.weights() != before


def test_prefetched_batches_equal_resident_ones(on_gpu, monkeypatch):
    resident = on_gpu()
    monkeypatch.setattr(batches, "_RESIDENT_SHARE", 0)
    prefetched = on_gpu()
    assert resident.train_inputs.rows.resident and not prefetched.train_inputs.rows.resident
    assert prefetched.train_to(2) == pytest.approx(resident.train_to(2), rel=5e-3)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_resumes_on_either_device(make_trainer, first, second):
    whole, resumed = (
        make_trainer(device=device, precision="float32", schedule="cosine")
        for device in (first, second)
    )
    whole.advance()
    resumed.restore(whole.checkpoint())
    assert resumed.advance().losses == pytest.approx(whole.advance().losses, rel=5e-3)


def test_a_compiled_backbone_trains_as_a_plain_one(on_gpu):
    if torch.cuda.get_device_name() == "Simulated GPU":
        pytest.skip("the compiler writes kernels for a real GPU")
    assert on_gpu(compile=True).train_to(2) == pytest.approx(on_gpu().train_to(2), rel=0.02)


def test_a_timm_backbone_trains(on_gpu):
    trainer = on_gpu(backbone="test_vit", precision="auto")
    assert trainer.advance().losses["loss"] > trainer.advance().losses["loss"]


def test_divergence_is_noticed(on_gpu):
    with pytest.raises(DivergedError):
        on_gpu(lr=1e30).advance()


@pytest.mark.parametrize("activation", ["none", "relu"])
def test_a_model_trained_on_the_gpu_predicts_the_same_on_the_cpu(on_gpu, shapes, activation):
    trainer = on_gpu(graph_activation=activation)
    trainer.train_to(2)
    gpu = single_model(Recipe(trainer.settings, DATA), shapes, trainer.weights(), {})
    cpu = Predictor(gpu.card, trainer.weights(), "cpu")
    files = [shapes.val.path(index) for index in range(0, 200, 20)]
    ours, theirs = ([p.probability for (p,) in m.predict(files, world="open")] for m in (gpu, cpu))
    assert gpu.device.type == "cuda"
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_metrics_of_gpu_tensors_equal_the_cpus():
    case = torch.randn(500, 30), torch.arange(500) % 30, torch.arange(30) < 20
    assert evaluate(*(part.cuda() for part in case), topk=2) == evaluate(*case, topk=2)


def test_finished_trials_give_their_memory_back(on_gpu, shapes):
    held = []
    for _ in range(4):
        on_gpu().train_to(2)
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] <= held[1]
    assert measure_cost(on_gpu().settings, shapes, DATA).peak_bytes > held[-1]
