"""Who leads and who wins. Only validation scores are read here."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from search.space import Params
from search.state.records import Role, Run, Score, Trial

NO_SCORE: Score = (-math.inf, -math.inf)


@dataclass(frozen=True)
class ScoredConfiguration:
    """A configuration and the trainings that it is judged by.

    trial: the search trial that proposed it. seeds: those trainings, best first.
    val: the mean over `seeds` of each one's best validation; see `mean_and_error`.
    is_unbiased: no choice has looked at these seeds, so none inflates `val`.
    """

    trial: Trial
    seeds: tuple[Trial, ...]
    val: dict[str, float]
    is_unbiased: bool = False

    @property
    def params(self) -> Params:
        return self.trial.params

    @property
    def reseeded(self) -> bool:
        return any(seed.is_finalist for seed in self.seeds)


def mean_and_error(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each key's mean and, given two rows or more, its standard error as `<key>_se`."""
    result = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        result[key] = statistics.fmean(values)
        if len(values) > 1:
            result[f"{key}_se"] = statistics.stdev(values) / math.sqrt(len(values))
    return result


def score(trial: Trial, metric: str) -> Score:
    best = trial.best(metric)
    return best.score(metric) if best else NO_SCORE


def leaderboard(run: Run) -> list[Trial]:
    """Return the search trials by their best validation, without those that diverged or failed.

    Where the time allowed none on all the images, the probe with the most images stands in.
    """
    scored = [t for t in run.trials if t.evaluations and t.state not in ("diverged", "failed")]
    if competing := [trial for trial in scored if trial.competes]:
        return sorted(competing, key=lambda trial: score(trial, run.metric), reverse=True)
    probes = [trial for trial in scored if trial.role == Role.PROBE]
    return sorted(probes, key=lambda t: (t.sample, score(t, run.metric)), reverse=True)[:1]


def selection_seeds(run: Run, source: Trial) -> list[Trial]:
    """Return that search trial's trainings in the final selection."""
    return run.repeats(source.number, Role.SELECTION)


def selection_score(run: Run, trial: Trial, count: int | None = None) -> float:
    """The mean over its own validation and its first trainings in the race. No score is 0."""
    trainings = trial, *selection_seeds(run, trial)[:count]
    return statistics.fmean(max(score(each, run.metric)[0], 0) for each in trainings)


def selection_candidates(run: Run) -> list[Trial]:
    """Return the search trials that entered the race; those that stayed longest first."""
    numbers = {trial.source for trial in run.trials if trial.role == Role.SELECTION}
    entered = [trial for trial in run.trials if trial.number in numbers]
    return sorted(
        entered, key=lambda t: (len(selection_seeds(run, t)), selection_score(run, t)), reverse=True
    )


def next_seed(run: Run, source: int) -> int:
    """One on which that search trial's configuration has not been trained."""
    return 1 + max(trial.seed for trial in run.trials if source in (trial.number, trial.source))


def missing_trainings(run: Run) -> list[tuple[Trial, Role]]:
    """Return the source and the role of each training that the decision still asks to begin."""
    if (decision := run.decision) is None:
        return []
    wanted = {
        (decision.winner, Role.EVALUATION): decision.seeds,
        (decision.winner, Role.FOLD): decision.folds,
    }
    if decision.winner:
        wanted[0, Role.EVALUATION] = decision.priors_seeds
    return [
        (run.trials[source], role)
        for (source, role), count in wanted.items()
        for _ in range(count - len(run.repeats(source, role)))
    ]


def unfinished_count(run: Run) -> int:
    """How many trainings must still end before the winner is decided; at least so many."""
    known = sum(not trial.finished for trial in run.trials) + len(missing_trainings(run))
    undecided = run.kind == "search" and run.decision is None and bool(leaderboard(run))
    return max(known, undecided, has_open_request(run))


def has_open_request(run: Run) -> bool:
    """Return whether a configuration of `--try` is still to be trained, or to meet the winner."""
    if run.decision:
        return run.decision.requests < len(run.requested)
    trials = map(run.trial_of, run.requested)
    return any(trial is None or trial.state == "pruned" or not trial.finished for trial in trials)


def winner(run: Run) -> ScoredConfiguration | None:
    """The race's, once its seeds have ended. Until then, the leading search trial.

    A seed that diverged counts with its best score before that, as a user would keep that model.
    """
    if (decision := run.decision) and not missing_trainings(run):
        trial = run.trials[decision.winner]
        if not (trial.active or any(t.active for t in run.finalist_trials)):
            seeds = [trial] * decision.unopposed + _seeds(run, trial, Role.EVALUATION)
            # The race stands even if no held-out seed gave a score.
            old = _seeds(run, trial, Role.SELECTION)
            found = _judged(run, trial, seeds, is_unbiased=True) or _judged(
                run, trial, old or [trial]
            )
            if found:
                return found
    leaders = leaderboard(run)
    return _judged(run, leaders[0], leaders[:1]) if leaders else None


def default_configuration(run: Run) -> ScoredConfiguration | None:
    """Trial 0, the priors, judged in the same way as the winner."""
    best = winner(run)
    if best is None or best.trial.number == 0:
        return best
    first = run.trials[0]
    if best.reseeded and not best.is_unbiased and (old := _seeds(run, first, Role.SELECTION)):
        return _judged(run, first, old)
    # No choice favoured its first seed.
    return _judged(run, first, [first, *_seeds(run, first, Role.EVALUATION)], is_unbiased=True)


def _seeds(run: Run, source: Trial, role: Role) -> list[Trial]:
    """Return those that could be tested. A race's seeds have weights only in formats 1 and 2."""
    ended = [t for t in run.repeats(source.number, role) if t.finished and t.state != "pruned"]
    return [seed for seed in ended if role == Role.EVALUATION or seed.model]


def _judged(
    run: Run, trial: Trial, seeds: list[Trial], is_unbiased: bool = False
) -> ScoredConfiguration | None:
    scored = [seed for seed in seeds if seed.evaluations and seed.state != "failed"]
    scored.sort(key=lambda seed: score(seed, run.metric), reverse=True)
    vals = [best.val for seed in scored if (best := seed.best(run.metric))]
    return (
        ScoredConfiguration(trial, tuple(scored), mean_and_error(vals), is_unbiased)
        if vals
        else None
    )
