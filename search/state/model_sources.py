"""The trainings of a run from which the final model, `best/`, is chosen."""

from typing import NamedTuple

from protoprop.support.hashing import checksum
from search.state.ranking import leaderboard, winner
from search.state.records import Role, Run, Trial


class ConfigurationTrials(NamedTuple):
    """The trainings of one configuration.

    Args:
        models: Those on the data's own split. For the winner, the seeds that it is judged by come
            first, best first.
        folds: Those on pair folds.
    """

    models: list[Trial]
    folds: list[Trial]


def final_model_sources(run: Run) -> list[ConfigurationTrials]:
    """Collect the trainings from which the final model may be made.

    Args:
        run: The search.

    Returns:
        Those of the winner, and then those of every other configuration whose weights were kept,
        in the order of the leaderboard. It is empty if no trial has a score.
    """
    best = winner(run)
    if best is None:
        return []
    runners_up = [trial for trial in leaderboard(run) if trial is not best.trial and trial.model]
    sources = []
    for trial in best.trial, *runners_up:
        is_winner = trial is best.trial
        models = list(best.seeds) if is_winner else []
        for training in trial, *run.repeats(trial.number, Role.EVALUATION):
            # A runner-up's search trial will do even if it was stopped early.
            is_usable = training.state == "complete" or (training is trial and not is_winner)
            if is_usable and training.model and not any(training is model for model in models):
                models.append(training)
        folds = [
            fold
            for fold in run.repeats(trial.number, Role.FOLD)
            if fold.state != "pruned" and fold.scores
        ]
        sources.append(ConfigurationTrials(models, folds))
    return sources


def made_from(run: Run) -> str:
    """Return the digest that the final model and its test must have stored to be up to date.

    Args:
        run: The search.

    Returns:
        `trainings_digest` or, where that is known to give the same model as an earlier digest did,
        the earlier one. It changes whenever `best/` may.
    """
    digest = trainings_digest(run)
    return run.earlier_digests.get(digest, digest)


def trainings_digest(run: Run) -> str:
    """Return a digest of everything that the choice of the final model depends on.

    Args:
        run: The search.

    Returns:
        A digest of the files of `final_model_sources`, and of the keys `ensemble` and `limits`.
    """
    checksums = []
    for models, folds in final_model_sources(run):
        files = [trial.model for trial in models] + [trial.scores for trial in folds]
        checksums.append([file.sha256 if file else None for file in files])
    return checksum([run.space.ensemble, run.space.limits.model_dump(), checksums])
