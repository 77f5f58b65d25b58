"""All metrics on a C-GQA-sized score matrix, against one `max(dim=1)` over it.

Also the time and peak memory of an open-world evaluation of that size, each in a fresh process.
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
    torch.manual_seed(0)
    seen = synthetic.vocabulary(*synthetic.C_GQA).seen
    scores, labels = torch.randn(IMAGES, len(seen)), torch.randint(len(seen), (IMAGES,))
    scores[torch.arange(IMAGES), labels] += 3
    works = lambda: scores.max(dim=1), lambda: evaluate(scores, labels, seen)
    rounds = np.array([[timeit.timeit(work, number=1) for work in works] for _ in range(ROUNDS)])
    bare, ours = np.median(rounds, axis=0)
    return {"ratio": round(bare / ours, 3), "max_s": round(bare, 4), "ours_s": round(ours, 4)}


def open_world(activation: str) -> dict[str, float]:
    vocabulary = synthetic.vocabulary(*synthetic.C_GQA)
    settings = Settings(weights="none", graph_activation=activation, known_pairs="listed")
    model = build_model(settings, vocabulary, 224)
    with synthetic.scratch_folder() as folder:
        split = synthetic.dataset(folder, vocabulary, 8, 0, IMAGES).val
    started = time.perf_counter()
    blocks = scoring.score_blocks(model, torch.randn(IMAGES, 512), "open")
    scoring.measure(blocks, vocabulary, split, "open", 1)
    # Not getrusage, whose peak a new process inherits from its parent.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"s": round(time.perf_counter() - started, 1), "peak_gb": round(int(peak) * 1024e-9, 2)}


def main() -> None:
    result: dict[str, object] = dict(closed_world())
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        result["open_linear"], result["open_relu"] = pool.map(open_world, ["none", "relu"])
    print(json.dumps(result | {"hardware": synthetic.hardware(torch.device("cpu"))}))


if __name__ == "__main__":
    main()
