"""With this folder on PYTHONPATH, every Python process gets `simgpu` when it imports torch.

If SIMGPU_LOG names a file, each process notes there on which devices it has run a convolution over
a batch. One image alone does not count, as building a backbone measures it on a blank one.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def note_convolutions(log):
    import torch

    noted = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and len(inputs[0]) > 1:
            device = inputs[0].device.type
            if device not in noted:
                noted.add(device)
                with log.open("a") as file:
                    print(device, file=file)

    torch.nn.modules.module.register_module_forward_pre_hook(note)


class AfterTorch:
    """Waits for torch's import, which most of Ray's processes never need."""

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_simulate(module):
            execute(module)
            import simgpu

            simgpu.install()
            if "SIMGPU_LOG" in os.environ:
                note_convolutions(Path(os.environ["SIMGPU_LOG"]))

        spec.loader.exec_module = execute_and_simulate
        return spec


sys.meta_path.insert(0, AfterTorch())
