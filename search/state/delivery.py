"""Which of a run's trainings `best/` may be made of."""

from typing import NamedTuple

from protoprop.support.files import checksum
from search.state.ranking import finalists, raced, winner
from search.state.records import Run, Trial


class Source(NamedTuple):
    """One configuration: its trainings on all training images, best first, and those on folds."""

    models: list[Trial]
    folds: list[Trial]


def sources(run: Run) -> list[Source]:
    """The winner, then the other finalists whose weights were kept."""
    if (best := winner(run)) is None:
        return []
    found = []
    for trial in [best.trial, *(t for t in finalists(run) if t is not best.trial)]:
        seeds = [t for t in run.trials if t.source == trial.number and t.held_out]
        first = list(best.seeds) if trial is best.trial else []
        whole = [t for t in (trial, *seeds) if t.state == "complete" and t.model]
        models = first + [t for t in whole if not any(t is seed for seed in first)]
        folds = [t for t in raced(run, trial) if t.fold is not None and t.finished and t.model]
        found += [Source(models, folds)] if models else []
    return found if run.space.ensemble != 1 else [Source(found[0].models[:1], found[0].folds)]


def made_from(run: Run) -> str:
    """Changes whenever `best/` would."""
    files = [[t.model and t.model.sha256 for t in (*s.models, *s.folds)] for s in sources(run)]
    return checksum([run.space.ensemble, files])
