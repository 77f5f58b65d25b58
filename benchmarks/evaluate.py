"""Time all the metrics on a score matrix of C-GQA's size, against one `max(dim=1)` over it.

It also measures the time and the peak memory of an open-world evaluation of that size, each in a
fresh process.
"""

import json
import multiprocessing
import re
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import synthetic
from protoprop import Settings, evaluate
from protoprop.evaluation import loop as scoring
from protoprop.methods.registry import build_model

IMAGES = 5098
ROUNDS = 9


def closed_world() -> dict[str, float]:
    """Return the median times of a bare maximum and of `evaluate`, and their ratio."""
    torch.manual_seed(0)
    seen = synthetic.vocabulary(*synthetic.C_GQA).seen
    scores = torch.randn(IMAGES, len(seen))
    labels = torch.randint(len(seen), (IMAGES,))
    scores[torch.arange(IMAGES), labels] += 3
    rounds = []
    for _ in range(ROUNDS):
        max_seconds = timeit.timeit(lambda: scores.max(dim=1), number=1)
        evaluate_seconds = timeit.timeit(lambda: evaluate(scores, labels, seen), number=1)
        rounds.append([max_seconds, evaluate_seconds])
    bare, ours = np.median(rounds, axis=0)
    return {"ratio": round(bare / ours, 3), "max_s": round(bare, 4), "ours_s": round(ours, 4)}


def open_world(activation: str) -> dict[str, float]:
    """Return the time and peak memory of an open-world evaluation with that `graph_activation`."""
    vocabulary = synthetic.vocabulary(*synthetic.C_GQA)
    settings = Settings(weights="none", graph_activation=activation, known_pairs="listed")
    model = build_model(settings, vocabulary, 224)
    with synthetic.scratch_folder() as folder:
        split = synthetic.dataset(folder, vocabulary, 8, 0, IMAGES).val
    started = time.perf_counter()
    blocks = scoring.model_score_blocks(model, torch.randn(IMAGES, 512), "open")
    scoring.metrics_from_blocks(blocks, vocabulary, split, "open", 1)
    # getrusage would not do, as a new process inherits its parent's peak there.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"s": round(time.perf_counter() - started, 1), "peak_gb": round(int(peak) * 1024e-9, 2)}


def main() -> None:
    """Print the closed world's and the open world's figures as JSON."""
    result: dict[str, object] = dict(closed_world())
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        result["open_linear"], result["open_relu"] = pool.map(open_world, ["none", "relu"])
    print(json.dumps(result | {"hardware": synthetic.hardware(torch.device("cpu"))}))


if __name__ == "__main__":
    main()
