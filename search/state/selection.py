"""How the winner was chosen, as `summary.json` has it."""

from typing import Any

from search.state.records import Run
from search.state.verdict import fold_gain


def selection(run: Run) -> dict[str, Any] | None:
    """Of the race's last rival against the priors. None until a race on folds has been decided."""
    if run.decision is None or run.decision.challenger is None:
        return None
    rival = run.trials[run.decision.challenger]
    if (gain := fold_gain(run, rival)) is None:
        return None
    folds = sum(t.source == rival.number and t.fold is not None for t in run.trials)
    return {
        "challenger": rival.number,
        "folds": folds,
        "gain": gain.difference,
        "gain_se": gain.error,
        "priors_won": not run.decision.winner,
    }
