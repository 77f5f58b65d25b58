"""`search.Trainable`: our training, for a Ray Tune experiment that you wire yourself."""

import math
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

from ray import tune

from protoprop.data import open_dataset
from protoprop.data.images.batches import limit_resident_rows
from protoprop.methods.plugins.loading import find_plugin
from protoprop.model.assembly import Candidate, Trained, assemble
from protoprop.model.card import Member, Recipe
from protoprop.settings import BUILTIN_ROOT, METHODS, DataConfig, Settings
from protoprop.support.errors import InputError
from protoprop.training.loop import DivergedError, Trainer
from search.space.sections import MetricName
from search.state.records import Evaluation

_TRAINING_STATE = "training.pt"


class Trainable(tune.Trainable):
    """Trains one configuration under Ray Tune, from one validation to the next in each step.

    The config is flat. It holds any of the settings in docs/settings.md, and two more keys:

    - `data`: an absolute path, or a mapping with the keys of a space's `data` section. The
      default is the built-in shapes. Every node must have the data at that path.
    - `seed`: the training's seed, 0 by default.

    Each result has `epoch`, `val_hm`, `val_auc` and the other validation metrics, and `loss` with
    its terms. A training that diverges ends with `diverged` true, scores of 0 and an infinite loss,
    as ASHA would never stop a trial whose score is NaN. No test image is scored.

    A checkpoint resumes the training exactly, and is also a model that `protoprop.load` opens.

    Example:
        examples/ray_tune.py runs it under Tune's `OptunaSearch`, `ASHAScheduler` and MLflow.
    """

    def setup(self, config: dict[str, Any]) -> None:
        """Open the data and build the model that `config` describes."""
        values = dict(config)
        data, seed = _data_config(values.pop("data", BUILTIN_ROOT)), values.pop("seed", 0)
        self._recipe = Recipe(_settings(values), data, seed)
        if resources := self.trial_resources:
            limit_resident_rows(resources.required_resources.get("GPU", 0))
        self._trainer = Trainer(self._recipe.settings, open_dataset(data), data, seed)
        self._diverged = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Start another trial in this process, which `reuse_actors=True` asks for."""
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """Train up to the next validation, and return its results."""
        trainer = self._trainer
        try:
            result = trainer.advance()
        except DivergedError:
            self._diverged = True
            epoch = trainer.plan[trainer.validations]
            worst = dict.fromkeys(get_args(MetricName), 0.0) | {"loss": math.inf}
            return worst | {"epoch": epoch, "diverged": True, "done": True}
        found = Evaluation(result.epoch, result.metrics.as_dict(), result.losses, result.seconds)
        return found.by_name() | {"diverged": False, "done": trainer.done}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Write the training's state, and the model as it is now."""
        trainer, folder = self._trainer, Path(checkpoint_dir)
        (folder / _TRAINING_STATE).write_bytes(trainer.checkpoint())
        if trainer.validations and not self._diverged:
            member = Member(self._recipe, epoch=trainer.plan[trainer.validations - 1])
            candidate = Candidate([Trained(member, trainer.weights())])
            assemble([candidate], trainer.dataset, {"epoch": member.epoch}).save(folder)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Go on from the folder that `save_checkpoint` wrote."""
        self._trainer.restore(Path(checkpoint, _TRAINING_STATE).read_bytes())


def _data_config(data: str | PathLike[str] | Mapping[str, Any]) -> DataConfig:
    keys = dict(data) if isinstance(data, Mapping) else {"root": data}
    root = fspath(keys.get("root", BUILTIN_ROOT))
    if root != BUILTIN_ROOT and not Path(root).exists():
        raise InputError(
            f"data: there is no {root} on this node. Give an absolute path, as Tune runs each "
            "trial in a folder of its own."
        )
    return DataConfig.from_dict(keys | {"root": root})


def _settings(values: dict[str, Any]) -> Settings:
    model = values.get("model", Settings.model)
    plugins = () if model in METHODS else (find_plugin(model, [Path()]),)
    return Settings.extended(plugins).from_dict(values)
