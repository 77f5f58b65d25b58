"""The race: successive halving of the search's leaders over fresh pair folds, or else fresh seeds.

Seeds that are held out to measure a winner are never looked at here, so no choice inflates them.
"""

from search.state.cost import price
from search.state.ranking import leaderboard, race_score, raced
from search.state.records import Run, Trial
from search.state.verdict import beats_priors
from search.strategy.quotas import entrants, rounds


def race(run: Run, size: int, money: float) -> tuple[list[Trial], list[Trial]]:
    """Who is left, the leader first; and whom to train once more, none while a round is under way.

    size: how many trainings the whole race has. money: what can still be spent on it.
    """
    left = field(run, size)
    # On folds the priors stay to the end, as the winner must beat them there.
    priors = [t for t in left if t.number == 0 and run.space.validation.folds]
    rivals = [trial for trial in left if trial not in priors]
    for count, kept in rounds(run.space, len(rivals), len(priors), size):
        own = [(trial, raced(run, trial)[:count]) for trial in priors + rivals]
        missing = [trial for trial, have in own for _ in range(count - len(have))]
        if missing and sum(price(trial, run.space) for trial in missing) > money + 1e-9:
            break
        if missing or any(training.active for _, have in own for training in have):
            return left, missing
        rivals.sort(key=lambda trial: race_score(run, trial, count), reverse=True)
        del rivals[kept:]
    ahead = rivals and priors and beats_priors(run, rivals[0])
    return (rivals + priors if ahead else priors + rivals), []


def field(run: Run, size: int) -> list[Trial]:
    """Who enters a race of that many trainings."""
    leaders, count = leaderboard(run), entrants(run.space, size)
    if not run.space.validation.folds or size < 2:
        return leaders[:count]
    rivals = [trial for trial in leaders if trial.number][:count]
    return [trial for trial in leaders if trial.number == 0] + rivals
