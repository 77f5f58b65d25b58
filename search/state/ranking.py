"""The leaderboard and the winner of a search. Only validation scores are read here."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from search.space import Params
from search.state.records import Role, Run, Score, Trial

# A trial without an evaluation has this score, which is below every other.
NO_SCORE: Score = (-math.inf, -math.inf)


@dataclass(frozen=True)
class ScoredConfiguration:
    """A configuration and the trainings that it is judged by.

    Args:
        trial: The search trial that first trained it.
        seeds: The trainings that it is judged by, best first. They need not include `trial`.
        val: The mean over `seeds` of each one's best validation metrics; see `mean_and_error`.
        is_unbiased: Whether no choice has looked at these seeds, so that none inflates `val`.
    """

    trial: Trial
    seeds: tuple[Trial, ...]
    val: dict[str, float]
    is_unbiased: bool = False

    @property
    def params(self) -> Params:
        """The configuration's parameters."""
        return self.trial.params

    @property
    def has_fresh_seeds(self) -> bool:
        """Whether it is judged by any training on a fresh seed, not just by its search trial."""
        return any(seed.is_finalist for seed in self.seeds)


def mean_and_error(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average the metrics of several trainings.

    Args:
        rows: The metrics of each training. There is at least one, and all have the first's keys.

    Returns:
        Each key's mean and, given two rows or more, its standard error as `<key>_se`.
    """
    result = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        result[key] = statistics.fmean(values)
        if len(values) > 1:
            result[f"{key}_se"] = statistics.stdev(values) / math.sqrt(len(values))
    return result


def score(trial: Trial, metric: str) -> Score:
    """Return a trial's best validation score so far.

    Args:
        trial: The trial.
        metric: The validation metric, such as "hm".

    Returns:
        The metric and the exact AUC that breaks ties, or `NO_SCORE` if it has no evaluation.
    """
    best = trial.best(metric)
    return best.score(metric) if best else NO_SCORE


def leaderboard(run: Run) -> list[Trial]:
    """Rank the search trials by their best validation score so far.

    Args:
        run: The search.

    Returns:
        The search trials that have a score, best first, without those that diverged or failed. If
        there are none, as when time is short, the probe with the most images stands in alone.
    """
    scored = [
        trial
        for trial in run.trials
        if trial.evaluations and trial.state not in ("diverged", "failed")
    ]
    search_trials = [trial for trial in scored if trial.is_search_trial]
    if search_trials:
        return sorted(search_trials, key=lambda trial: score(trial, run.metric), reverse=True)
    probes = [trial for trial in scored if trial.role == Role.PROBE]
    probes.sort(key=lambda probe: (probe.sample, score(probe, run.metric)), reverse=True)
    return probes[:1]


def selection_seeds(run: Run, source: Trial) -> list[Trial]:
    """Return a candidate's trainings in the final selection.

    Args:
        run: The search.
        source: The candidate's search trial.

    Returns:
        Its trainings on fresh seeds, in any state, in the order in which they were added.
    """
    return run.repeats(source.number, Role.SELECTION)


def selection_score(run: Run, trial: Trial, count: int | None = None) -> float:
    """Return the mean score by which the final selection ranks a candidate.

    Args:
        run: The search.
        trial: The candidate's search trial.
        count: How many of its first selection seeds to include, or None for all.

    Returns:
        The mean of the best validation metric over the search trial and those seeds. A training
        without a score counts as 0.
    """
    trainings = [trial, *selection_seeds(run, trial)[:count]]
    return statistics.fmean(max(score(training, run.metric)[0], 0) for training in trainings)


def selection_candidates(run: Run) -> list[Trial]:
    """Return the search trials that have entered the final selection.

    Args:
        run: The search.

    Returns:
        The candidates, those with the most selection seeds first, and then by `selection_score`.
    """
    numbers = {trial.source for trial in run.trials if trial.role == Role.SELECTION}
    candidates = [trial for trial in run.trials if trial.number in numbers]
    return sorted(
        candidates,
        key=lambda trial: (len(selection_seeds(run, trial)), selection_score(run, trial)),
        reverse=True,
    )


def next_seed(run: Run, source: int) -> int:
    """Return a random seed on which a configuration has not been trained.

    Args:
        run: The search.
        source: The number of the configuration's search trial.

    Returns:
        One more than the highest seed of that trial and its finalists.
    """
    return 1 + max(trial.seed for trial in run.trials if source in (trial.number, trial.source))


def missing_trainings(run: Run) -> list[tuple[Trial, Role]]:
    """Return the evaluation seeds and folds that the decision asks for, and that have no trial yet.

    Args:
        run: The search.

    Returns:
        For each such training, the search trial to repeat and the role. It is empty until the
        winner is chosen.
    """
    decision = run.decision
    if decision is None:
        return []
    wanted_counts = {
        (decision.winner, Role.EVALUATION): decision.seeds,
        (decision.winner, Role.FOLD): decision.folds,
    }
    if decision.winner != 0:
        wanted_counts[0, Role.EVALUATION] = decision.priors_seeds
    return [
        (run.trials[source], role)
        for (source, role), count in wanted_counts.items()
        for _ in range(count - len(run.repeats(source, role)))
    ]


def unfinished_count(run: Run) -> int:
    """Count the trainings that must still end before the winner is final.

    Args:
        run: The run.

    Returns:
        A lower bound, since the scheduler may add trials. It is at least 1 while a search has a
        score but no decision, or has an open request, so 0 means that there is nothing to wait for.
    """
    count = sum(not trial.finished for trial in run.trials) + len(missing_trainings(run))
    is_undecided = run.kind == "search" and run.decision is None and bool(leaderboard(run))
    return max(count, int(is_undecided or has_open_request(run)))


def has_open_request(run: Run) -> bool:
    """Return whether a configuration that `--try` asked for still has to be dealt with.

    Args:
        run: The search.

    Returns:
        True if one has yet to be trained to its end or, after the decision, to be compared with
        the winner.
    """
    if run.decision:
        return run.decision.requests < len(run.requested)
    trials = map(run.trial_of, run.requested)
    return any(trial is None or trial.state == "pruned" or not trial.finished for trial in trials)


def winner(run: Run) -> ScoredConfiguration | None:
    """Return the winning configuration or, until that is chosen and measured, the leading one.

    The winner is judged by its evaluation seeds if it has any. A seed that diverged counts with its
    best score before that, since a user would keep that model.

    Args:
        run: The search, which need not have ended.

    Returns:
        The configuration with its trainings, or None if no trial has a score.
    """
    decision = run.decision
    if decision and not missing_trainings(run):
        trial = run.trials[decision.winner]
        if not (trial.active or any(finalist.active for finalist in run.finalist_trials)):
            seeds = _testable_seeds(run, trial, Role.EVALUATION)
            if decision.unopposed:
                seeds = [trial, *seeds]
            configuration = _score_configuration(run, trial, seeds, is_unbiased=True)
            if configuration is None:
                # The choice stands even if no evaluation seed gave a score.
                biased_seeds = _testable_seeds(run, trial, Role.SELECTION) or [trial]
                configuration = _score_configuration(run, trial, biased_seeds)
            if configuration is not None:
                return configuration
    leaders = leaderboard(run)
    return _score_configuration(run, leaders[0], leaders[:1]) if leaders else None


def default_configuration(run: Run) -> ScoredConfiguration | None:
    """Return the default configuration, which is trial 0, judged in the same way as the winner.

    Args:
        run: The search, which need not have ended.

    Returns:
        The configuration with its trainings, or None if none of them has a score.
    """
    best = winner(run)
    if best is None or best.trial.number == 0:
        return best
    default_trial = run.trials[0]
    if best.has_fresh_seeds and not best.is_unbiased:
        biased_seeds = _testable_seeds(run, default_trial, Role.SELECTION)
        if biased_seeds:
            return _score_configuration(run, default_trial, biased_seeds)
    # No choice favoured its first seed, so that counts too.
    seeds = [default_trial, *_testable_seeds(run, default_trial, Role.EVALUATION)]
    return _score_configuration(run, default_trial, seeds, is_unbiased=True)


def _testable_seeds(run: Run, source: Trial, role: Role) -> list[Trial]:
    """Return a search trial's finalists in one role that have ended and could be tested.

    The seeds of the final selection have weights only in journal formats 1 and 2.
    """
    repeats = run.repeats(source.number, role)
    ended = [seed for seed in repeats if seed.finished and seed.state != "pruned"]
    return [seed for seed in ended if role == Role.EVALUATION or seed.model]


def _score_configuration(
    run: Run, trial: Trial, seeds: list[Trial], is_unbiased: bool = False
) -> ScoredConfiguration | None:
    """Return a configuration as judged by those `seeds` that have a score, or None if none has."""
    scored = [seed for seed in seeds if seed.evaluations and seed.state != "failed"]
    scored.sort(key=lambda seed: score(seed, run.metric), reverse=True)
    best_evaluations = [seed.best(run.metric) for seed in scored]
    metrics = [evaluation.val for evaluation in best_evaluations if evaluation]
    if not metrics:
        return None
    return ScoredConfiguration(trial, tuple(scored), mean_and_error(metrics), is_unbiased)
