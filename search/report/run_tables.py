"""The tables of a search and of its test, from the journal alone. The terminal prints some too."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from protoprop import __version__
from protoprop.evaluation.answers import nested
from protoprop.settings import DataConfig
from protoprop.support.wording import counted, short_list
from search.report import delivered, final_model
from search.report.headline import spending
from search.report.tables import MISSING, Table, measures, metric_text, percent
from search.report.text import assignments, capitalised, duration, metric_name, moment, value_text
from search.space import Parameter, Value
from search.state.ranking import (
    leaderboard,
    score,
    selection_candidates,
    selection_score,
    selection_seeds,
)
from search.state.records import ConfigurationTest, Launch, Run, TestUse, Trial
from search.state.result import SearchResult
from search.strategy.curves import scores_by_rung

_LEADERS = 10
_MAIN = ("hm", "auc", "best_seen", "best_unseen", "hm_at_val_bias")
WHOLE = ("accuracy", "new_combination_accuracy")  # with several groups
_FURTHER = ("hm_seen", "hm_unseen", "hm_exact", "auc_exact")
_PROTOCOLS = {"": ""} | {f"_top{k}": f", top {k}" for k in (1, 2, 3)}
_PROTOCOLS |= {f"_{world}": f", {world} world" for world in ("closed", "open")}


def search_tables(result: SearchResult) -> dict[str, Table]:
    run, best = result.run, result.winner
    searched = run.space.searched
    settings = (
        {
            "Parameter": p.name,
            "Winner": _setting(best.params, p.name),
            "Default": _setting(run.trials[0].params, p.name),
            "Searched": domain(p),
        }
        for p in searched
        if best
    )
    leaders = (
        {"Trial": str(trial.number)}
        | measures(_val(run, trial), (run.metric, "hm", "auc"))
        | {"State": trial.state, "Epochs": f"{trial.epochs:.3g}"}
        | _at_rungs(run, trial)
        | {p.name: _setting(trial.params, p.name) for p in searched}
        for trial in leaderboard(run)[:_LEADERS]
    )
    return {
        "settings": Table.of(settings),
        "validation-groups": group_table(best.val if best else {}, _MAIN[:4]),
        "members": final_model.members_table(result),
        "finalists": selection_table(run),
        "seeds": seeds_table(result),
        "leaderboard": Table.of(leaders),
        "test-trials": Table.of(
            {"When": moment(use.time), "Trial": use.trial} | measures(use.test, _MAIN, "test")
            for use in run.trial_tests
        ),
        "failures": _failures(run),
        "record": _record(run),
        "launches": Table.of(map(_launch, run.launches)),
    }


def group_table(figures: Mapping[str, float], keys: Sequence[str] = (*_MAIN, "accuracy")) -> Table:
    groups = nested(figures).get("groups", {})
    return Table.of({"Group": name} | measures(own, keys) for name, own in groups.items())


def _failures(run: Run) -> Table:
    causes: dict[tuple[str, str], list[int]] = {}
    for trial in run.trials:
        if trial.state in ("failed", "diverged"):
            causes.setdefault((trial.state, trial.error or MISSING), []).append(trial.number)
    rows = [
        [short_list(map(str, numbers)), state, error]
        for (state, error), numbers in sorted(causes.items(), key=lambda c: -len(c[1]))
    ]
    return Table(["Trials", "State", "Cause"], rows)


def _record(run: Run) -> Table:
    space, defaults = run.space, asdict(DataConfig())
    data = {
        key: value
        for key, value in asdict(space.data).items()
        if value != defaults[key] or key in ("root", "image_size")
    }
    fixed = {
        name: space.prior(name) for name, p in space.parameters.items() if p not in space.searched
    }
    rungs = ", ".join(f"{rung:.3g}" for rung in run.rungs)
    seeds = sorted({trial.seed for trial in run.finalist_trials})
    places = sorted({_place(trial) for trial in run.trials if trial.device})
    rows = [
        ["Data set", run.dataset_name],
        ["Fingerprint", run.fingerprint],
        ["Data settings", assignments(data)],
        ["Fixed settings", assignments(fixed)],
        ["Recipe", space.recipe or ""],
        ["Sampler", f"{space.sampler}, maximising {space.metric.name}"],
        ["Budget", spending(run)],
        ["Early stopping", f"ASHA with promotion, at epochs {rungs}" if rungs else "none"],
        ["Search seed", str(space.seed)],
        ["Finalists' seeds", ", ".join(map(str, seeds))],
        ["Trained on", "; ".join(places)],
        ["Wall time", duration(run.hours * 3600)],
        ["Run", run.id],
        ["Report by", f"protoprop-search {__version__}"],
    ]
    return Table(["Item", "Value"], [row for row in rows if row[1]])


def _launch(launch: Launch) -> dict[str, str]:
    versions = ", ".join(f"{package} {version}" for package, version in launch.versions.items())
    if git := launch.git:
        versions += f"; git {git.commit[:12]}{', with changes' * git.dirty}"
    return {
        "Started": moment(launch.started),
        "Command": launch.command,
        "Hardware": f"{launch.hardware}; {counted(launch.concurrency, 'trial')} at a time",
        "Versions": versions,
    }


def _at_rungs(run: Run, trial: Trial) -> dict[str, str]:
    scores = scores_by_rung(trial, run.metric, run.rungs)
    return {
        f"At epoch {rung:g}": percent(scores[index]) if index < len(scores) else MISSING
        for index, rung in enumerate(run.rungs)
    }


def _val(run: Run, trial: Trial) -> dict[str, float]:
    best = trial.best(run.metric)
    return best.val if best else {}


def _setting(params: Mapping[str, Value], name: str) -> str:
    return value_text(params[name]) if name in params else MISSING


def domain(parameter: Parameter) -> str:
    parameter = parameter.hull
    if span := parameter.range:
        return f"{value_text(span.low)} to {value_text(span.high)}{', log' if span.log else ''}"
    return ", ".join(map(value_text, parameter.values))


def _place(trial: Trial) -> str:
    return f"{trial.device}" + (f", {counted(trial.threads, 'thread')}" if trial.threads else "")


def result_tables(run: Run) -> dict[str, Table]:
    last = run.tests[-1]
    sides = _sides(last)
    seeds = (
        {"Settings": name, "Seed": seed["seed"]} | measures(seed["test"], _MAIN)
        for name, side in sides.items()
        for seed in side["seeds"]
    )
    metrics = (
        {"Metric": capitalised(metric_name(key)) + note}
        | {name: metric_text(side["test"], key + suffix) for name, side in sides.items()}
        for suffix, note in _PROTOCOLS.items()
        for key in (*_MAIN, *_FURTHER)
        if key + suffix in last.test
    )
    uses = (
        {"When": moment(use.time), "Trials by then": f"{use.trials:,}", "Winner": use.winner}
        | measures(use.test, [run.metric], "test")
        for use in run.tests
    )
    tables = {"test": main_results(last), "test-seeds": Table.of(seeds)}
    tables["test-groups"] = group_table(last.test)
    found = last.details.get("delivered")
    tables["delivered"] = delivered.table(found) if found else Table([], [])
    return tables | {"test-metrics": Table.of(metrics), "test-uses": Table.of(uses)}


def protocol(use: TestUse) -> str:
    """Such as "closed world, top 1"."""
    return f"{use.details['world']} world, top {use.details['topk']}"


def main_results(use: TestUse) -> Table:
    keys = *_MAIN, use.details["metric"], *(key for key in WHOLE if key in use.test)
    return Table.of(
        {"Settings": name, "Seeds": len(side["seeds"])} | measures(side["test"], keys)
        for name, side in _sides(use).items()
    )


def _sides(use: TestUse) -> dict[str, ConfigurationTest]:
    name = f"Winner (trial {use.winner})" if use.winner else "Winner (the default)"
    sides: dict[str, ConfigurationTest] = {name: {"test": use.test, "seeds": use.details["seeds"]}}
    if use.winner and use.details["baseline"]:
        sides["Default (trial 0)"] = use.details["baseline"]
    return sides


def selection_table(run: Run) -> Table:
    """A column for each round, so that the figures in one column can be compared."""
    entrants = {
        trial.number: own
        for trial in selection_candidates(run)
        if (own := selection_seeds(run, trial))
    }
    counts, chosen = sorted(set(map(len, entrants.values()))), run.decision and run.decision.winner

    def mean(number: int, count: int) -> str:
        own = entrants[number][:count]
        ended = len(own) == count and all(training.finished for training in own)
        return percent(selection_score(run, run.trials[number], count)) if ended else MISSING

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
