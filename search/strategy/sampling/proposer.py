"""The next configuration: a `study.ask` on a study that is rebuilt from the trials so far."""

import inspect
import itertools
import json
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import util
from typing import Any

import numpy as np
import optuna
from optuna import samplers
from optuna.samplers import BaseSampler

from protoprop.support.errors import InputError
from search.space import Params, Space
from search.space.grid import grid, size
from search.state.records import Trial
from search.strategy.sampling.axes import Axes
from search.strategy.sampling.study import StudyBuilder, quiet_optuna
from search.strategy.sampling.surrogate import DRAWS, SurrogateSampler

# A sampler that repeats a configuration is asked again, with its answers left in the study.
_ASKS = 8
# Then the grid is gone through, this far beyond the number of trials.
_FURTHER_POINTS = 1000
# Those that need the same parameters in every trial. `guided` is in stored runs alone.
_DENSE = "surrogate", "guided", "tpe", "gp", "qmc"
# They keep a random state, so each suggestion gets a new one, seeded by the search so far.
_RESEEDED: dict[str, Any] = {
    "tpe": samplers.TPESampler,
    "gp": samplers.GPSampler,
    "random": samplers.RandomSampler,
    "grid": samplers.BruteForceSampler,
}


class Proposer:
    """The priors come first, and no configuration twice.

    With our samplers and Optuna's, a new Proposer gives the same answer, so a resumed search goes
    on as the uninterrupted one would have.

    among: for `surrogate`, the only configurations to choose from.
    """

    def __init__(self, space: Space, rungs: Sequence[float], among: Sequence[Params] = ()) -> None:
        self._space, self._axes = space, Axes(space, dense=space.sampler in _DENSE)
        self._studies = StudyBuilder(self._axes, rungs)
        self._among = among
        self._lasting: BaseSampler | None = None

    def propose(
        self, trials: Sequence[Trial], within_means: Callable[[Params], Params] = dict
    ) -> Trial | None:
        """Return the trial to follow `trials`, or None when the space has no other configuration.

        Args:
            trials: The search trials so far.
            within_means: Maps a configuration that costs too much to a cheaper one.
        """
        space, tried = self._space, {frozenset(trial.params.items()) for trial in trials}
        seed = int(np.random.SeedSequence([space.seed, len(trials)]).generate_state(1)[0])

        def is_new(params: Params) -> bool:
            return frozenset(params.items()) not in tried

        with quiet_optuna(), _blaming(space):
            study = self._studies.build(trials, self._sampler(seed), tell=space.own_sampler)
            before = dict(_kept(study))
            if is_new(priors := space.default_params()):
                study.enqueue_trial(self._axes.encode(priors))
            for attempt in range(2 * _ASKS):
                if attempt == _ASKS:
                    study.sampler = samplers.RandomSampler(seed)
                if is_new(params := within_means(self._axes.suggest(study.ask()))):
                    return Trial(len(trials), params, space.seed, notes=_notes(study, before))
        points = itertools.islice(grid(space), len(trials) + _FURTHER_POINTS)
        last = next(filter(is_new, map(within_means, points)), None)
        return None if last is None else Trial(len(trials), last, space.seed)

    def _sampler(self, seed: int) -> BaseSampler:
        """The one that `sampler` names, for a suggestion with this seed."""
        space = self._space
        if space.sampler in _RESEEDED:
            return _RESEEDED[space.sampler](seed=seed)
        if space.sampler == "qmc":
            return samplers.QMCSampler(scramble=True, seed=space.seed)
        if self._lasting is None:
            own = space.own_sampler
            self._lasting = _own(space, seed) if own else _surrogate(self._axes, self._among)
        return self._lasting


def _kept(study: optuna.Study) -> dict[str, Any]:
    return study._storage.get_study_system_attrs(study._study_id)  # as every sampler reads it


def _notes(study: optuna.Study, before: dict[str, Any]) -> dict[str, Any]:
    """What the sampler has left in Optuna's storage for its later self, as the journal keeps it."""
    own = study.get_trials(deepcopy=False)[-1].system_attrs
    notes = {
        "trial": {name: value for name, value in own.items() if name != "fixed_params"},
        "study": {name: value for name, value in _kept(study).items() if before.get(name) != value},
    }
    return json.loads(json.dumps({part: values for part, values in notes.items() if values}))


def _surrogate(axes: Axes, among: Sequence[Params]) -> BaseSampler:
    space = axes.space
    small = not among and size(space, 2 * DRAWS) < 2 * DRAWS
    return SurrogateSampler(
        seed=space.seed,
        candidates=[axes.encode(params) for params in (grid(space) if small else among)],
        canonical=lambda point: axes.encode(axes.decode(point)),
    )


def _own(space: Space, seed: int) -> BaseSampler:
    name = space.sampler.rpartition(":")[2]
    if space.sampler_file:
        spec = util.spec_from_file_location("protoprop_sampler", space.sampler_file)
        assert spec and spec.loader
        module = sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        cls = getattr(module, name)
    else:
        cls = pkgutil.resolve_name(space.sampler)
    if not (isinstance(cls, type) and issubclass(cls, BaseSampler)):
        raise TypeError(f"{name} is not a subclass of optuna.samplers.BaseSampler")
    make: Any = cls
    return make(seed=seed) if "seed" in inspect.signature(cls).parameters else make()


@contextmanager
def _blaming(space: Space) -> Iterator[None]:
    """An error of a user's sampler is bad input, and shows their line."""
    try:
        yield
    except Exception as error:
        if not space.own_sampler:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename == space.sampler_file][-1:]
        place = "".join(f"\n  {f.filename}:{f.lineno}: {f.line}" for f in own)
        raise InputError(
            f"sampler {space.sampler}: {type(error).__name__}: {error}{place}"
        ) from None
