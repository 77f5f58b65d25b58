"""How the winner was chosen, as a table and a sentence. The terminal prints both too."""

from protoprop.support.wording import counted
from search.report.tables import MISSING, Table, metric_text, percent, points
from search.report.text import metric_name
from search.state.ranking import baseline, finalists, race_score, raced, score, winner
from search.state.records import Run, Trial
from search.state.selection import selection
from search.state.verdict import fold_gain


def race_table(run: Run) -> Table:
    """A column for each round, so that the figures in one column can be compared."""
    entrants = {trial.number: own for trial in finalists(run) if (own := raced(run, trial))}
    counts, chosen = sorted(set(map(len, entrants.values()))), run.decision and run.decision.winner
    unit = "fold" if run.space.validation.folds else "seed"

    def mean(number: int, count: int) -> str:
        own = entrants[number][:count]
        ended = len(own) == count and all(training.finished for training in own)
        return percent(race_score(run, run.trials[number], count)) if ended else MISSING

    def outcome(number: int) -> str:
        if run.decision is None:
            return MISSING
        last = len(entrants[number]) == counts[-1]
        if number == chosen:
            return "wins"
        if not last:
            return "dropped"
        if chosen or (gain := fold_gain(run, run.trials[number])) is None:
            return "loses"
        return "within noise" if gain.difference > 0 else "behind on folds"

    rows = [
        [f"{number}{' (priors)' * (number == 0)}", mean(number, 0)]
        + [mean(number, count) for count in counts]
        + [outcome(number)]
        for number in sorted(entrants, key=lambda number: number != chosen)
    ]
    means = (f"Mean with {counted(count, unit)}" for count in counts)
    return Table(["Trial", f"Validation {metric_name(run.metric)}", *means, "Outcome"], rows)


def choice(run: Run) -> str:
    """Whether the priors were beaten. Empty where no folds have said."""
    if (found := selection(run)) is None:
        return ""
    gain, error, name = found["gain"], found["gain_se"], metric_name(run.metric)
    folds = (
        f"{points(gain, error)} {name} on {counted(found['folds'], 'fold')} of other unseen pairs"
    )
    rival = found["challenger"]
    if error is None:
        side = "The priors win" if found["priors_won"] else f"Trial {rival} wins"
        return f"{side} by the mean. Trial {rival} has {folds}, too few to show their noise."
    if found["priors_won"]:
        return f"The priors win: trial {rival} has {folds}, no lead beyond its standard error."
    return f"Trial {rival} beats the priors by {folds}, more than its standard error."


def seeds_table(run: Run) -> Table:
    """The seeds that measure the winner and the priors."""
    best, priors = winner(run), baseline(run)
    sides = {"Winner": best, "Priors": priors if best and best.trial.number else None}

    def listed(seeds: tuple[Trial, ...]) -> str:
        return ", ".join(percent(score(seed, run.metric)[0]) for seed in seeds)

    return Table.of(
        {"Settings": f"{name} (trial {side.trial.number})", "Each seed": listed(side.seeds)}
        | {f"Validation {metric_name(run.metric)}": metric_text(side.val, run.metric)}
        for name, side in sides.items()
        if side and best and best.reseeded
    )
