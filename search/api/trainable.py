"""`search.Trainable`: our training, for a Ray Tune experiment that you wire yourself."""

import math
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, get_args

from ray import tune
from typing_extensions import override

from protoprop.data import open_dataset
from protoprop.data.images.batches import limit_resident_rows
from protoprop.methods.plugins.loading import find_plugin
from protoprop.model.assembly import Candidate, TrainedModel, assemble
from protoprop.model.card import Member, Recipe
from protoprop.settings import BUILTIN_ROOT, METHODS, DataConfig, Settings
from protoprop.support.errors import InputError
from protoprop.training.loop import DivergedError, Trainer
from search.space.sections import MetricName
from search.state.records import Evaluation

_TRAINING_STATE_FILE = "training.pt"


class Trainable(tune.Trainable):
    """A Ray Tune trainable that trains one configuration, up to the next validation in each step.

    Tune's config is flat. It holds any of the settings in docs/settings.md, and two more keys:

    - `data`: an absolute path, or a mapping with the keys of a space's `data` section. The
      default is the built-in shapes. Every node must have the data at that path.
    - `seed`: the training's seed, 0 by default.

    Each result has `epoch`, `val_hm`, `val_auc` and the other validation metrics as fractions, and
    `loss` with its terms. A training that diverges ends with `diverged` true, scores of 0 and an
    infinite loss, as ASHA would never stop a trial whose score is NaN. No test image is scored.

    A checkpoint resumes the training exactly, and is also a model that `protoprop.load` opens.
    Tune's `reuse_actors=True` is supported. What a search adds is not there: the budget,
    promotion, resuming after a kill, the ensemble and the recorded test. examples/ray_tune.py runs
    this class under Tune's `OptunaSearch`, `ASHAScheduler` and MLflow.

    Example:
        >>> from ray import tune
        >>> import search
        >>> tuner = tune.Tuner(
        ...     search.Trainable,
        ...     param_space={"data": "/data/labels.csv", "lr": tune.loguniform(1e-4, 1e-2)},
        ...     tune_config=tune.TuneConfig(metric="val_hm", mode="max", num_samples=8),
        ... )
        >>> tuner.fit().get_best_result().config
    """

    _opened: DataConfig | None = None

    @override
    def setup(self, config: dict[str, Any]) -> None:
        values = dict(config)
        data = _data_config(values.pop("data", BUILTIN_ROOT))
        seed = values.pop("seed", 0)
        self._recipe = Recipe(_settings_from(values), data, seed)
        resources = self.trial_resources
        if resources:
            limit_resident_rows(resources.required_resources.get("GPU", 0))
        if data != self._opened:  # A reused actor keeps its data set.
            self._dataset = open_dataset(data)
            self._opened = data
        self._trainer = Trainer(self._recipe.settings, self._dataset, data, seed)
        self._diverged = False

    @override
    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    @override
    def step(self) -> dict[str, Any]:
        trainer = self._trainer
        try:
            result = trainer.advance()
        except DivergedError:
            self._diverged = True
            epoch = trainer.plan[trainer.validations]
            worst_result = dict.fromkeys(get_args(MetricName), 0.0) | {"loss": math.inf}
            return worst_result | {"epoch": epoch, "diverged": True, "done": True}
        metrics = result.metrics.as_dict()
        evaluation = Evaluation(result.epoch, metrics, result.losses, result.seconds)
        return evaluation.by_name() | {"diverged": False, "done": trainer.done}

    @override
    def save_checkpoint(self, checkpoint_dir: str) -> None:
        trainer = self._trainer
        folder = Path(checkpoint_dir)
        (folder / _TRAINING_STATE_FILE).write_bytes(trainer.checkpoint())
        # Beside the training's state goes the model as it is now, for `protoprop.load`.
        if trainer.validations and not self._diverged:
            member = Member(self._recipe, epoch=trainer.plan[trainer.validations - 1])
            candidate = Candidate([TrainedModel(member, trainer.weights())])
            assemble([candidate], trainer.dataset, {"epoch": member.epoch}).save(folder)

    @override
    def load_checkpoint(self, checkpoint: Any) -> None:
        self._trainer.restore(Path(checkpoint, _TRAINING_STATE_FILE).read_bytes())


def _data_config(data: str | PathLike[str] | Mapping[str, Any]) -> DataConfig:
    keys = dict(data) if isinstance(data, Mapping) else {"root": data}
    root = fspath(keys.get("root", BUILTIN_ROOT))
    if root != BUILTIN_ROOT and not Path(root).exists():
        raise InputError(
            f"data: there is no {root} on this node. Give an absolute path, as Tune runs each "
            "trial in a folder of its own."
        )
    return DataConfig.from_dict(keys | {"root": root})


def _settings_from(values: dict[str, Any]) -> Settings:
    """Validate the settings, after loading the user's method that `model` may name."""
    model = values.get("model", Settings.model)
    plugins = () if model in METHODS else (find_plugin(model, [Path()]),)
    return Settings.with_plugins(plugins).from_dict(values)
