"""The next configuration, from `study.ask` on a study that is rebuilt from the trials so far."""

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
from search.space.grid import count_configurations, grid
from search.state.records import Trial
from search.strategy.sampling.axes import Axes
from search.strategy.sampling.study import StudyBuilder, quiet_optuna
from search.strategy.sampling.surrogate import DRAW_COUNT, SurrogateSampler

# A sampler that repeats a configuration is asked again, with its answers left in the study. After
# so many attempts, a random sampler gets as many.
_MAX_ATTEMPTS = 8
# As a last resort the grid is gone through, this far beyond the number of trials.
_EXTRA_GRID_POINTS = 1000
# These samplers need the same parameters in every trial. `guided` occurs only in stored runs.
_DENSE_SAMPLERS = "surrogate", "guided", "tpe", "gp", "qmc"
# These keep a random state, so each proposal gets a new instance, seeded by the search so far.
_RESEEDED_SAMPLERS: dict[str, Any] = {
    "tpe": samplers.TPESampler,
    "gp": samplers.GPSampler,
    "random": samplers.RandomSampler,
    "grid": samplers.BruteForceSampler,
}


class Proposer:
    """Proposes configurations by the sampler that a space names.

    The default configuration comes first, and no configuration comes twice. With a sampler that
    is built in by name, a new `Proposer` gives the same answer for the same trials, so a resumed
    search goes on as the uninterrupted one would have. One that is named as a class is made anew.

    Args:
        space: The search space, with its `sampler` and `seed`.
        rungs: The epochs of the run's rungs.
        configurations: For the surrogate sampler, the only configurations to choose from. If empty,
            it chooses from the whole space.
    """

    def __init__(
        self, space: Space, rungs: Sequence[float], configurations: Sequence[Params] = ()
    ) -> None:
        self._space = space
        self._axes = Axes(space, dense=space.sampler in _DENSE_SAMPLERS)
        self._study_builder = StudyBuilder(self._axes, rungs)
        self._configurations = configurations
        self._reused_sampler: BaseSampler | None = None

    def propose(
        self, trials: Sequence[Trial], make_affordable: Callable[[Params], Params] = dict
    ) -> Trial | None:
        """Propose the next search trial.

        Args:
            trials: The search trials so far, in any state.
            make_affordable: Maps a configuration that costs too much to a cheaper one, and any
                other to itself.

        Returns:
            A pending trial with an untried configuration, or None if the space has no other.

        Raises:
            InputError: A user's own sampler could not be loaded, or raised an error.
        """
        space = self._space
        tried = {frozenset(trial.params.items()) for trial in trials}
        seed = int(np.random.SeedSequence([space.seed, len(trials)]).generate_state(1)[0])

        def is_new(params: Params) -> bool:
            return frozenset(params.items()) not in tried

        with quiet_optuna(), _translate_user_sampler_errors(space):
            study = self._study_builder.build(
                trials, self._sampler(seed), tell=space.has_custom_sampler
            )
            attributes_before = dict(_system_attributes(study))
            default_params = space.default_params()
            if is_new(default_params):
                study.enqueue_trial(self._axes.encode(default_params))
            for attempt in range(2 * _MAX_ATTEMPTS):
                if attempt == _MAX_ATTEMPTS:
                    study.sampler = samplers.RandomSampler(seed)
                params = make_affordable(self._axes.suggest(study.ask()))
                if is_new(params):
                    notes = _sampler_notes(study, attributes_before)
                    return Trial(len(trials), params, space.seed, notes=notes)
        for grid_params in itertools.islice(grid(space), len(trials) + _EXTRA_GRID_POINTS):
            params = make_affordable(grid_params)
            if is_new(params):
                return Trial(len(trials), params, space.seed)
        return None

    def _sampler(self, seed: int) -> BaseSampler:
        """Return the sampler that the space names, for a proposal with this seed."""
        space = self._space
        if space.sampler in _RESEEDED_SAMPLERS:
            return _RESEEDED_SAMPLERS[space.sampler](seed=seed)
        if space.sampler == "qmc":
            return samplers.QMCSampler(scramble=True, seed=space.seed)
        if self._reused_sampler is None:
            if space.has_custom_sampler:
                self._reused_sampler = _load_user_sampler(space, seed)
            else:
                self._reused_sampler = _create_surrogate(self._axes, self._configurations)
        return self._reused_sampler


def _system_attributes(study: optuna.Study) -> dict[str, Any]:
    # These attributes are private, but this is how every Optuna sampler reads them.
    return study._storage.get_study_system_attrs(study._study_id)


def _sampler_notes(study: optuna.Study, attributes_before: dict[str, Any]) -> dict[str, Any]:
    """Return what the sampler has just left in Optuna's storage, as the journal will keep it."""
    trial_attributes = study.get_trials(deepcopy=False)[-1].system_attrs
    trial_notes = {
        name: value for name, value in trial_attributes.items() if name != "fixed_params"
    }
    study_notes = {
        name: value
        for name, value in _system_attributes(study).items()
        if attributes_before.get(name) != value
    }
    notes = {"trial": trial_notes, "study": study_notes}
    # The trip through JSON gives the sampler the same values before a resume as after it.
    return json.loads(json.dumps({part: values for part, values in notes.items() if values}))


def _create_surrogate(axes: Axes, configurations: Sequence[Params]) -> BaseSampler:
    """Return a surrogate sampler. In a space smaller than its draws, it scores every point."""
    space = axes.space
    is_small = not configurations and count_configurations(space, 2 * DRAW_COUNT) < 2 * DRAW_COUNT
    candidates = grid(space) if is_small else configurations
    return SurrogateSampler(
        seed=space.seed,
        candidates=[axes.encode(params) for params in candidates],
        canonical=lambda point: axes.encode(axes.decode(point)),
    )


def _load_user_sampler(space: Space, seed: int) -> BaseSampler:
    """Import the sampler class that the space names, which runs its code, and instantiate it."""
    name = space.sampler.rpartition(":")[2]
    if space.sampler_file:
        spec = util.spec_from_file_location("protoprop_sampler", space.sampler_file)
        assert spec and spec.loader
        module = util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
        sampler_class = getattr(module, name)
    else:
        sampler_class = pkgutil.resolve_name(space.sampler)
    if not (isinstance(sampler_class, type) and issubclass(sampler_class, BaseSampler)):
        raise TypeError(f"{name} is not a subclass of optuna.samplers.BaseSampler")
    takes_seed = "seed" in inspect.signature(sampler_class).parameters
    arguments = {"seed": seed} if takes_seed else {}
    return sampler_class(**arguments)


@contextmanager
def _translate_user_sampler_errors(space: Space) -> Iterator[None]:
    """Turn an error of a user's sampler into an `InputError` that shows their line of code."""
    try:
        yield
    except Exception as error:
        if not space.has_custom_sampler:
            raise
        message = f"sampler {space.sampler}: {type(error).__name__}: {error}"
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if frame.filename == space.sampler_file]
        if user_frames:
            frame = user_frames[-1]
            message += f"\n  {frame.filename}:{frame.lineno}: {frame.line}"
        raise InputError(message) from None
