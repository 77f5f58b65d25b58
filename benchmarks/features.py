"""Time the computation of a frozen backbone's features, against ONNX Runtime on the same network.

`ratio` is our images a second in float32 against ONNX Runtime's, on one thread each. Both give the
pooled features and the map of spaces/utzappos-laptop.yaml. They take turns by the batch, and each
figure is the median. It needs facebook/dinov2-small: run `make models`.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

sys.path[0] = str(Path(__file__).parents[1])

from benchmarks import synthetic
from protoprop.backbones.base import Backbone
from protoprop.backbones.build import build_backbone
from protoprop.data.images.transforms import eval_batch_size
from protoprop.support.devices import cpu_has_bfloat16, keep_freed_memory
from search.space import load_space

TURNS = 7


class FixedFeatures(nn.Module):
    """A module whose forward pass is a backbone's `fixed_features`, so that it can be exported."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the backbone's fixed features of the images."""
        return tuple(self.backbone.fixed_features(images))


def onnx_runtime_pass(network: FixedFeatures, images: Tensor) -> Callable[[], object]:
    """Export the network, check its output, and return a function that runs it on the images."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/network.onnx"
        torch.onnx.export(network, (images,), path, input_names=["images"], verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    outputs = [torch.tensor(array) for array in session.run(None, {"images": images.numpy()})]
    torch.testing.assert_close(outputs, list(network(images)), atol=1e-2, rtol=1e-3)
    return lambda: session.run(None, {"images": images.numpy()})


def main() -> None:
    """Print each runtime's images a second, and the ratio, as JSON."""
    torch.set_num_threads(1)
    keep_freed_memory()
    space = load_space("utzappos-laptop", data="builtin:shapes")
    cpu = torch.device("cpu")
    size = space.data.image_size
    network = FixedFeatures(build_backbone(space.settings(space.default_params()), size)).eval()
    images = 255 * torch.rand(eval_batch_size(size, cpu), 3, size, size)
    passes = {"ours": lambda: network(images), "onnx_runtime": onnx_runtime_pass(network, images)}
    if cpu_has_bfloat16():
        passes["ours_bfloat16"] = torch.autocast("cpu", torch.bfloat16)(passes["ours"])
    rates: dict[str, list[float]] = {name: [] for name in passes}
    for _ in range(TURNS):
        for name, run in passes.items():
            started = time.process_time()
            run()
            rates[name].append(len(images) / (time.process_time() - started))
    medians = {name: round(statistics.median(turns), 2) for name, turns in rates.items()}
    ratio = round(medians["ours"] / medians["onnx_runtime"], 2)
    print(json.dumps({"ratio": ratio, **medians, "hardware": synthetic.hardware(cpu)}))


if __name__ == "__main__":
    main()
