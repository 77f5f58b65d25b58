"""Journals of formats 1 to 3, as today's records. It happens in memory, at each reading.

Formats 1 and 2 stored no defaults: the keys' are below, the settings' in `released.json`. Without a
budget they also stopped trials for good, and chose the winner by the seeds that measured it.
Format 3 chose the winner by a race on pair folds, and made `best/` of that race's entrants.
"""

import ast
import shlex
import statistics
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from protoprop.compat import RELEASED_DEFAULTS
from protoprop.support.hashing import checksum
from search.space import Space
from search.space.sections import EarlyTerminate, Finalists
from search.state.invocation import Invocation
from search.state.model_sources import made_from
from search.state.ranking import leaderboard, score, winner
from search.state.records import Decision, Role, Run, Trial
from search.state.significance import t_test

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
    for section, values in RELEASED_DEFAULTS.items():  # for those that are newer than the run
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


def migrate_records(version: int, head: dict[str, Any], trials: list[dict[str, Any]]) -> None:
    """Give the stored records of an earlier format today's keys."""
    space, decision = head["space"], head.get("decision") or {}
    if version < 3:
        space["defaults"] = _KEYS | ({} if space.get("budget") else _KEYS_WITHOUT_BUDGET)
    for keys in space, space["defaults"]:
        if "method" in keys:
            keys["sampler"] = keys.pop("method")
    challenger = decision.pop("challenger", None)
    if challenger is not None:
        decision["fold_race"] = {"challenger": challenger}
    for trial in trials:
        trial.pop("reached", None)
        role = Role.EVALUATION if trial.pop("held_out", False) else Role.SELECTION
        trial |= {"role": Role.SEARCH if trial.get("source") is None else role, "scores": None}
        if trial.get("fold") is not None:
            trial |= {"role": Role.FOLD, "scores": trial["model"], "model": None}


def migrate_run(version: int, run: Run) -> None:
    """Work out what today's records state, and an earlier format's only implied."""
    if version < 3:
        _migrate_search_without_budget(run)
    if run.decision and run.decision.fold_race:
        race = _fold_race(run, run.decision.fold_race["challenger"], run.decision.winner)
        run.decision = replace(run.decision, fold_race=race)
    # So that `best/` and its test stay current until the search goes on.
    run.earlier_digests = {made_from(run): _made_from_in_format_3(run)}


def parse_command(command: str) -> Invocation | None:
    """Return a command that was stored as text alone; None if masking a credential cut a quote."""
    try:
        if command.startswith("search."):
            call = ast.parse(command, mode="eval").body
            assert isinstance(call, ast.Call)
            given = [("space", value) for value in call.args]
            given += [(str(keyword.arg), keyword.value) for keyword in call.keywords]
            name = ast.unparse(call.func).removeprefix("search.")
            return Invocation(name, {key: ast.literal_eval(v) for key, v in given}, is_python=True)
        _, name, *words = shlex.split(command)
    except (SyntaxError, ValueError):
        return None
    arguments: dict[str, Any] = {}
    while words:
        flag, has_value, value = words.pop(0).partition("=")
        if not flag.startswith("--"):
            return None  # no command that stored a launch took a positional argument
        is_switch = not has_value and (not words or words[0].startswith("--"))
        given_value = True if is_switch else value if has_value else words.pop(0)
        arguments.setdefault(flag.removeprefix("--"), []).append(given_value)
    return Invocation(name, {flag: v[0] if len(v) == 1 else v for flag, v in arguments.items()})


def _fold_race(run: Run, challenger: int, chosen: int) -> dict[str, Any] | None:
    ours, theirs = (
        {t.fold: max(score(t, run.metric)[0], 0) for t in run.repeats(n, Role.FOLD) if t.finished}
        for n in (challenger, 0)
    )
    if not (folds := ours.keys() & theirs.keys()):
        return None
    gain = t_test([ours[fold] for fold in folds], [theirs[fold] for fold in folds], paired=True)
    return {
        "challenger": challenger,
        "folds": len(run.repeats(challenger, Role.FOLD)),
        "gain": gain.difference,
        "gain_se": gain.error,
        "priors_won": not chosen,
    }


def _made_from_in_format_3(run: Run) -> str:
    if (best := winner(run)) is None:
        return ""

    def raced(trial: Trial) -> list[Trial]:
        own = run.repeats(trial.number, Role.FOLD) + run.repeats(trial.number, Role.SELECTION)
        return sorted(own, key=lambda each: (each.fold or 0, each.number))

    def place(trial: Trial) -> tuple[int, float]:
        scores = [max(score(each, run.metric)[0], 0) for each in (trial, *raced(trial))]
        return len(scores), statistics.fmean(scores)

    entered = [t for t in run.search_trials if any(s.source == t.number for s in run.trials)]
    others = [t for t in sorted(entered, key=place, reverse=True) if t is not best.trial]
    files = []
    for trial in best.trial, *others:
        models = list(best.seeds) if trial is best.trial else []
        for each in trial, *run.repeats(trial.number, Role.EVALUATION):
            if each.state == "complete" and each.model and each not in models:
                models.append(each)
        folds = [each.scores for each in raced(trial) if each.finished and each.scores]
        if models:
            kept = [each.model for each in (models[:1] if run.space.ensemble == 1 else models)]
            files.append([file and file.sha256 for file in (*kept, *folds)])
    return checksum([run.space.ensemble, files[:1] if run.space.ensemble == 1 else files])


def _migrate_search_without_budget(run: Run) -> None:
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
