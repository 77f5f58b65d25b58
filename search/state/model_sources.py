"""Which of a run's trainings `best/` is chosen from."""

from typing import NamedTuple

from protoprop.support.hashing import checksum
from search.state.ranking import leaderboard, winner
from search.state.records import Role, Run, Trial


class ConfigurationTrials(NamedTuple):
    """One configuration's trainings.

    Args:
        models: Those on the data's own split, best first.
        folds: Those on pair folds.
    """

    models: list[Trial]
    folds: list[Trial]


def final_model_sources(run: Run) -> list[ConfigurationTrials]:
    """Return the winner, and then every other configuration whose weights were kept."""
    if (best := winner(run)) is None:
        return []
    found = []
    for trial in best.trial, *(t for t in leaderboard(run) if t is not best.trial and t.model):
        models = list(best.seeds) if trial is best.trial else []
        for each in trial, *run.repeats(trial.number, Role.EVALUATION):
            usable = each.state == "complete" or (each is trial and trial is not best.trial)
            if usable and each.model and not any(each is model for model in models):
                models.append(each)
        folds = [
            t for t in run.repeats(trial.number, Role.FOLD) if t.state != "pruned" and t.scores
        ]
        found.append(ConfigurationTrials(models, folds))
    return found


def made_from(run: Run) -> str:
    """Return a digest that changes whenever `best/` may."""
    digest = trainings_digest(run)
    return run.earlier_digests.get(digest, digest)


def trainings_digest(run: Run) -> str:
    """Return a digest of the candidates' files, and of the keys that choose among them."""
    files = [
        [file and file.sha256 for file in (*(t.model for t in models), *(t.scores for t in folds))]
        for models, folds in final_model_sources(run)
    ]
    return checksum([run.space.ensemble, run.space.limits.model_dump(), files])
