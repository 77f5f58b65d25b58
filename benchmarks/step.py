"""Measure training speed over whole epochs, loading included, against a bare ResNet-18 step.

The baseline is channels-last, with fused Adam and our precision, on one ready tensor. A round is
an epoch of each, and each figure is the median round's. Runs on CUDA where there is one; there our
step is a CUDA graph, so `ratio` is against a bare step that is captured too.

On a CPU the two take turns at every step, as a shared host's speed drifts within an epoch by more
than they differ. On CUDA a turn is the whole epoch, since reading the clock drains the queue.
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torchvision.models import resnet18

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import synthetic
from protoprop.settings import DataConfig, Settings
from protoprop.support.devices import default_device, training_dtype
from protoprop.training.loop import Trainer
from protoprop.training.optimizer import GraphedStep

ROUNDS = 5
# Each has a vocabulary, an image size, a batch size, an augmentation and a CPU epoch's steps.
SHAPES = {
    "aoclevr": (synthetic.AO_CLEVR, 96, 64, "none", 12),
    "cgqa": (synthetic.C_GQA, 224, 32, "crop", 5),
}
GPU_STEPS = 100


def bare_step(settings: Settings, size: int, device: torch.device) -> Callable[..., None]:
    """Return a function that takes one training step of a plain ResNet-18, on a fixed batch."""
    net = resnet18(num_classes=24).to(device, memory_format=torch.channels_last)
    adam = torch.optim.Adam(net.parameters(), fused=True, capturable=device.type == "cuda")
    images = torch.randn(settings.batch_size, 3, size, size, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(24, (settings.batch_size,), device=device)
    dtype = training_dtype(settings.precision, device)

    def step(_: object = None) -> None:
        adam.zero_grad()
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        adam.step()

    return step


def wall_seconds(work: Callable[[], object], times: int, device: torch.device) -> float:
    """Call a function so many times, and return the time until the device has finished."""
    started = time.perf_counter()
    for _ in range(times):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure(name: str, folder: Path, device: torch.device) -> dict[str, float]:
    """Return the images a second of ours and the baselines on one of `SHAPES`, and the ratio."""
    shape, size, batch, augmentation, cpu_steps = SHAPES[name]
    steps = GPU_STEPS if device.type == "cuda" else cpu_steps
    values = {"batch_size": batch, "augmentation": augmentation, "epochs": ROUNDS + 1}
    settings = Settings(weights="none", known_pairs="listed", **values)
    data = synthetic.dataset(folder, synthetic.vocabulary(*shape), size, steps * batch, batch)
    trainer = Trainer(settings, data, DataConfig(image_size=size))
    baselines = {"bare": bare_step(settings, size, device)}
    if device.type == "cuda":
        step = bare_step(settings, size, device)
        unused_arguments = [torch.zeros(1, device=device)]
        baselines["bare_graphed"] = partial(GraphedStep(), step, unused_arguments)

    turn = steps if device.type == "cuda" else 1
    rounds: list[dict[str, float]] = [defaultdict(float) for _ in range(ROUNDS + 1)]
    for times in rounds:
        for _ in range(steps // turn):
            for key, baseline in baselines.items():
                times[key] += wall_seconds(baseline, turn, device)
            ours = partial(trainer.train_to, (trainer.step + turn) / steps)
            times["ours"] += wall_seconds(ours, 1, device)
    del rounds[0]  # The first round is a warm-up.
    result = {
        key: steps * batch / statistics.median(times[key] for times in rounds) for key in rounds[0]
    }
    reference = "bare_graphed" if device.type == "cuda" else "bare"
    result["ratio"] = statistics.median(times[reference] / times["ours"] for times in rounds)
    print(name, *(f"{key} {value:.2f}" for key, value in result.items()), sep="  ", flush=True)
    return {key: round(value, 3) for key, value in result.items()}


def main() -> None:
    """Measure each shape, and print the figures and the lowest ratio as JSON."""
    device = default_device()
    with synthetic.scratch_folder() as folder:
        results = {name: measure(name, folder, device) for name in SHAPES}
    ratio = min(result["ratio"] for result in results.values())
    print(json.dumps({"ratio": ratio, **results, "hardware": synthetic.hardware(device)}))


if __name__ == "__main__":
    main()
