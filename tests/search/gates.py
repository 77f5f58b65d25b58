"""A ProtoProp that stops at an epoch which the test names, so that no test races a training."""

from pathlib import Path

_SOURCE = """
import os, sys, time
from pathlib import Path
from protoprop import ProtoProp

class Gated(ProtoProp):
    def before_step(self, step, steps):
        super().before_step(step, steps)
        if "search.engine.trial_runner" not in sys.modules:
            return  # this is the driver's check of the method
        try:
            gate = float(Path({folder!r}, "gate").read_text())
        except FileNotFoundError:
            return
        if step * self.settings.epochs >= gate * steps:
            held = Path({folder!r}, f"held-{{os.getpid()}}")
            held.touch()
            while held.exists():
                time.sleep(0.02)
"""
MODEL = "model=gated.py:Gated"


def write_method(folder, gate_folder=None):
    """gate_folder: where the trainings look for their `Gate`, if they see it elsewhere."""
    (folder / "gated.py").write_text(_SOURCE.format(folder=str(gate_folder or folder)))


class Gate:
    def __init__(self, folder):
        self.folder = Path(folder)

    def close_after(self, epoch):
        """Trainings stop once that epoch is behind them. Those that are held stay held."""
        (draft := self.folder / "gate.draft").write_text(str(epoch))
        draft.replace(self.folder / "gate")

    def remove(self):
        (self.folder / "gate").unlink()

    def held(self):
        """The ids of the processes that have stopped here."""
        return {int(path.name.removeprefix("held-")) for path in self.folder.glob("held-*")}

    def open(self):
        self.remove()
        for path in self.folder.glob("held-*"):
            path.unlink()
