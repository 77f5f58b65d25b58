"""Journals of formats 1 and 2, as today's records. It happens in memory, at each reading.

Those formats stored no defaults: the keys' are below, the settings' in `released.json`. Without a
budget they also stopped trials for good, and chose the winner by the seeds that measured it.
"""

import statistics
from typing import Any

from pydantic import ValidationError

from protoprop.settings.released import RELEASED
from search.space import Space
from search.space.sections import EarlyTerminate, Finalists
from search.state.ranking import leaderboard, score
from search.state.records import Decision, Run, Trial

_KEYS = {
    "metric": {"name": "val_hm"},
    "seed": 0,
    "method": "surrogate",
    "early_terminate": {"type": "asha", "min_epochs": "auto", "eta": 3},
    "finalists": {"top": "auto", "seeds": "auto"},
}
_LATER_KEYS = {"validation": {"folds": 0}, "ensemble": 1, "recipe": None}
_KEYS_WITHOUT_BUDGET = {
    "method": "random",
    "early_terminate": {"type": "asha", "min_epochs": "auto", "eta": 4},
    "finalists": {"top": 3, "seeds": 5},
}


def stored_space(record: dict[str, Any]) -> Space:
    """Format 1 set no limits on some keys, so a run beyond today's opens as it was stored."""
    record["defaults"] = _LATER_KEYS | record["defaults"]
    for section, values in RELEASED.items():  # for those that are newer than the run
        record["defaults"][section] = values | record["defaults"].get(section, {})
    try:
        return Space.model_validate(record)
    except ValidationError:
        beyond = {
            "run_cap": int(record["run_cap"]),
            "finalists": Finalists.model_construct(**record["finalists"]),
            "early_terminate": EarlyTerminate.model_construct(**record["early_terminate"]),
        }
        rest = {key: value for key, value in record.items() if key not in beyond}
        return Space.model_validate(rest).model_copy(update=beyond)


def migrate_records(head: dict[str, Any], trials: list[dict[str, Any]]) -> None:
    space = head["space"]
    space["defaults"] = _KEYS | ({} if space.get("budget") else _KEYS_WITHOUT_BUDGET)
    for trial in trials:
        trial.pop("reached", None)


def migrate_run(run: Run) -> None:
    if run.space.budget is not None or run.kind != "search":
        return
    for trial in run.search_trials[1:]:
        if trial.state != "complete":
            passed = trial.epochs if trial.state == "pruned" else None
            trial.until = passed or next((r for r in run.rungs if r > trial.epochs), None)
    run.decision = _decision(run)


def _decision(run: Run) -> Decision | None:
    """Its finalists count as a race with no held-out seeds. Blank terms let the search go on."""
    groups: dict[int, list[Trial]] = {}
    for trial in run.trials:
        if trial.source is not None and run.space.finalists.top:
            groups.setdefault(trial.source, []).append(trial)

    def merit(source: int) -> tuple[float, ...]:
        seeds = groups[source]
        scores = [score(s, run.metric) for s in seeds if s.evaluations and s.state != "failed"]
        means = (statistics.fmean(part) for part in zip(*scores, strict=True))
        return bool(scores), len(scores) == len(seeds), *means

    leaders = [trial.number for trial in leaderboard(run)[:1]]
    ended = all(trial.finished for trial in run.trials)
    ended = ended and bool(leaders) and (leaders[0] in groups or not run.space.finalists.top)
    done = [source for source, seeds in groups.items() if all(seed.finished for seed in seeds)]
    winner = max(done, key=merit, default=leaders[0] if ended else None)
    return None if winner is None else Decision(run.terms if ended else "", winner, 0, 0)
