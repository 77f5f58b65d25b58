"""Migration of journals in formats 1 to 3 to today's records, in memory, each time one is read.

Formats 1 and 2 stored no defaults. Those of the space's keys are below, and those of the settings
are in `protoprop/compat/released.json`. Without a budget, these formats also stopped trials for
good, and chose the winner by the same seeds that measured it.

Format 3 chose the winner by cross-validation on pair folds, and made `best/` from the candidates of
that selection.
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

# These are the defaults of the space's keys in formats 1 and 2.
_EARLY_DEFAULTS = {
    "metric": {"name": "val_hm"},
    "seed": 0,
    "method": "surrogate",
    "early_terminate": {"type": "asha", "min_epochs": "auto", "eta": 3},
    "finalists": {"top": "auto", "seeds": "auto"},
}
_EARLY_DEFAULTS_WITHOUT_BUDGET = {
    "method": "random",
    "early_terminate": {"type": "asha", "min_epochs": "auto", "eta": 4},
    "finalists": {"top": 3, "seeds": 5},
}
# A run that is older than one of these keys gets the value that means "as before".
_DEFAULTS_OF_LATER_KEYS = {"validation": {"folds": 0}, "ensemble": 1, "recipe": None}


def stored_space(record: dict[str, Any]) -> Space:
    """Build the space of a stored run, in any format.

    Keys and settings that are newer than the run get the value that means "as before". Format 1 set
    no limits on some keys, so a run that exceeds today's limits opens as it was stored.

    Args:
        record: The space as the journal stores it. Its `defaults` are completed in place.

    Returns:
        The space.
    """
    record["defaults"] = _DEFAULTS_OF_LATER_KEYS | record["defaults"]
    for section, values in RELEASED_DEFAULTS.items():
        record["defaults"][section] = values | record["defaults"].get(section, {})
    try:
        return Space.model_validate(record)
    except ValidationError:
        unchecked = {
            "run_cap": int(record["run_cap"]),
            "finalists": Finalists.model_construct(**record["finalists"]),
            "early_terminate": EarlyTerminate.model_construct(**record["early_terminate"]),
        }
        rest = {key: value for key, value in record.items() if key not in unchecked}
        return Space.model_validate(rest).model_copy(update=unchecked)


def migrate_records(
    version: int, run_record: dict[str, Any], trial_records: list[dict[str, Any]]
) -> None:
    """Give the JSON records of an earlier format today's keys, in place.

    Args:
        version: The journal's format, from 1 to 3.
        run_record: The record in the table `run`.
        trial_records: The records in the table `trials`.
    """
    space = run_record["space"]
    decision = run_record.get("decision") or {}
    if version < 3:
        overrides = {} if space.get("budget") else _EARLY_DEFAULTS_WITHOUT_BUDGET
        space["defaults"] = _EARLY_DEFAULTS | overrides
    for keys in space, space["defaults"]:
        if "method" in keys:
            keys["sampler"] = keys.pop("method")
    challenger = decision.pop("challenger", None)
    if challenger is not None:
        decision["fold_race"] = {"challenger": challenger}
    for trial in trial_records:
        trial.pop("reached", None)
        role = Role.EVALUATION if trial.pop("held_out", False) else Role.SELECTION
        trial |= {"role": Role.SEARCH if trial.get("source") is None else role, "scores": None}
        if trial.get("fold") is not None:
            trial |= {"role": Role.FOLD, "scores": trial["model"], "model": None}


def migrate_run(version: int, run: Run) -> None:
    """Fill in what today's records state, and an earlier format's only implied.

    Args:
        version: The journal's format, from 1 to 3.
        run: The run, decoded after `migrate_records`. It is changed in place.
    """
    if version < 3:
        _migrate_search_without_budget(run)
    if run.decision and run.decision.fold_race:
        challenger = run.decision.fold_race["challenger"]
        comparison = _compare_on_folds(run, challenger, run.decision.winner)
        run.decision = replace(run.decision, fold_race=comparison)
    # This keeps `best/` and its test current until the search goes on.
    run.earlier_digests = {made_from(run): _made_from_in_format_3(run)}


def parse_command(command: str) -> Invocation | None:
    """Parse the command of a launch that stored it as text alone.

    Args:
        command: A shell command, or a Python call such as `search.tune(...)`.

    Returns:
        The command as data, or None if it cannot be parsed, as when masking a credential removed a
        quotation mark.
    """
    try:
        if command.startswith("search."):
            return _parse_python_call(command)
        _, name, *tokens = shlex.split(command)
    except (SyntaxError, ValueError):
        return None
    values_by_flag: dict[str, list[str | bool]] = {}
    while tokens:
        flag, equals_sign, inline_value = tokens.pop(0).partition("=")
        if not flag.startswith("--"):
            return None  # No command that stored a launch took a positional argument.
        value: str | bool
        if equals_sign:
            value = inline_value
        elif not tokens or tokens[0].startswith("--"):
            value = True
        else:
            value = tokens.pop(0)
        values_by_flag.setdefault(flag.removeprefix("--"), []).append(value)
    arguments = {
        flag: values[0] if len(values) == 1 else values for flag, values in values_by_flag.items()
    }
    return Invocation(name, arguments)


def _parse_python_call(command: str) -> Invocation:
    call = ast.parse(command, mode="eval").body
    assert isinstance(call, ast.Call)
    nodes = [("space", node) for node in call.args]
    nodes += [(str(keyword.arg), keyword.value) for keyword in call.keywords]
    name = ast.unparse(call.func).removeprefix("search.")
    return Invocation(name, {key: ast.literal_eval(node) for key, node in nodes}, is_python=True)


def _compare_on_folds(run: Run, challenger: int, chosen: int) -> dict[str, Any] | None:
    """Return a candidate's gain over the default configuration on the folds that both finished."""

    def scores_by_fold(source: int) -> dict[int | None, float]:
        return {
            trial.fold: max(score(trial, run.metric)[0], 0)
            for trial in run.repeats(source, Role.FOLD)
            if trial.finished
        }

    challenger_scores = scores_by_fold(challenger)
    default_scores = scores_by_fold(0)
    folds = challenger_scores.keys() & default_scores.keys()
    if not folds:
        return None
    gain = t_test(
        [challenger_scores[fold] for fold in folds],
        [default_scores[fold] for fold in folds],
        paired=True,
    )
    return {
        "challenger": challenger,
        "folds": len(run.repeats(challenger, Role.FOLD)),
        "gain": gain.difference,
        "gain_se": gain.error,
        "priors_won": chosen == 0,
    }


def _made_from_in_format_3(run: Run) -> str:
    """Return the digest of the trainings behind `best/`, as format 3 computed it."""
    best = winner(run)
    if best is None:
        return ""

    def selection_trainings(trial: Trial) -> list[Trial]:
        folds = run.repeats(trial.number, Role.FOLD)
        seeds = run.repeats(trial.number, Role.SELECTION)
        return sorted(folds + seeds, key=lambda training: (training.fold or 0, training.number))

    def standing(trial: Trial) -> tuple[int, float]:
        trainings = [trial, *selection_trainings(trial)]
        scores = [max(score(training, run.metric)[0], 0) for training in trainings]
        return len(scores), statistics.fmean(scores)

    sources = {trial.source for trial in run.trials}
    candidates = [trial for trial in run.search_trials if trial.number in sources]
    candidates.sort(key=standing, reverse=True)
    runners_up = [trial for trial in candidates if trial is not best.trial]
    is_single_model = run.space.ensemble == 1
    checksums = []
    for trial in best.trial, *runners_up:
        models = list(best.seeds) if trial is best.trial else []
        for training in trial, *run.repeats(trial.number, Role.EVALUATION):
            if training.state == "complete" and training.model and training not in models:
                models.append(training)
        if not models:
            continue
        files = [training.model for training in (models[:1] if is_single_model else models)]
        for training in selection_trainings(trial):
            if training.finished and training.scores:
                files.append(training.scores)
        checksums.append([file.sha256 if file else None for file in files])
    return checksum([run.space.ensemble, checksums[:1] if is_single_model else checksums])


def _migrate_search_without_budget(run: Run) -> None:
    """Give the trials their rungs and the run its decision, which formats 1 and 2 did not store."""
    if run.space.budget is not None or run.kind != "search":
        return
    for trial in run.search_trials[1:]:
        if trial.state == "pruned" and trial.epochs:
            trial.until = trial.epochs
        elif trial.state != "complete":
            trial.until = next((rung for rung in run.rungs if rung > trial.epochs), None)
    run.decision = _implied_decision(run)


def _implied_decision(run: Run) -> Decision | None:
    """Return the decision that the finalists imply, as a final selection with no evaluation seeds.

    If the search has not ended, the decision has blank terms, which lets the next launch go on.
    """
    seeds_by_source: dict[int, list[Trial]] = {}
    for trial in run.trials:
        if trial.source is not None and run.space.finalists.top:
            seeds_by_source.setdefault(trial.source, []).append(trial)

    def standing(source: int) -> tuple[float, ...]:
        seeds = seeds_by_source[source]
        scores = [
            score(seed, run.metric) for seed in seeds if seed.evaluations and seed.state != "failed"
        ]
        means = (statistics.fmean(values) for values in zip(*scores, strict=True))
        return bool(scores), len(scores) == len(seeds), *means

    leaders = leaderboard(run)
    leader = leaders[0].number if leaders else None
    has_ended = (
        all(trial.finished for trial in run.trials)
        and leader is not None
        and (leader in seeds_by_source or not run.space.finalists.top)
    )
    measured = [
        source for source, seeds in seeds_by_source.items() if all(seed.finished for seed in seeds)
    ]
    chosen = max(measured, key=standing, default=leader if has_ended else None)
    if chosen is None:
        return None
    return Decision(terms=run.terms if has_ended else "", winner=chosen, seeds=0, priors_seeds=0)
