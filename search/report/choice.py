"""How the winner was chosen and measured, as tables. The terminal prints the first too."""

from protoprop.support.wording import counted
from search.report.tables import MISSING, Table, metric_text, percent
from search.report.text import metric_name
from search.state.ranking import finalists, race_score, raced, score
from search.state.records import Run, Trial
from search.state.result import SearchResult


def race_table(run: Run) -> Table:
    """A column for each round, so that the figures in one column can be compared."""
    entrants = {trial.number: own for trial in finalists(run) if (own := raced(run, trial))}
    counts, chosen = sorted(set(map(len, entrants.values()))), run.decision and run.decision.winner

    def mean(number: int, count: int) -> str:
        own = entrants[number][:count]
        ended = len(own) == count and all(training.finished for training in own)
        return percent(race_score(run, run.trials[number], count)) if ended else MISSING

    def outcome(number: int) -> str:
        if run.decision is None:
            return MISSING
        if number == chosen:
            return "wins"
        return "loses" if len(entrants[number]) == counts[-1] else "dropped"

    rows = [
        [f"{number}{' (default)' * (number == 0)}", mean(number, 0)]
        + [mean(number, count) for count in counts]
        + [outcome(number)]
        for number in sorted(entrants, key=lambda number: number != chosen)
    ]
    means = (f"Mean with {counted(count, 'seed')}" for count in counts)
    return Table(["Trial", f"Validation {metric_name(run.metric)}", *means, "Outcome"], rows)


def seeds_table(result: SearchResult) -> Table:
    """The seeds that measure the winner and the priors."""
    run, best, priors = result.run, result.winner, result.default
    sides = {"Winner": best, "Default": priors if best and best.trial.number else None}

    def listed(seeds: tuple[Trial, ...]) -> str:
        return ", ".join(percent(score(seed, run.metric)[0]) for seed in seeds)

    return Table.of(
        {"Settings": f"{name} (trial {side.trial.number})", "Each seed": listed(side.seeds)}
        | {f"Validation {metric_name(run.metric)}": metric_text(side.val, run.metric)}
        for name, side in sides.items()
        if side and best and best.reseeded
    )
