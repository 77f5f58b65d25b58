"""The tables of a search and of its test, made from the journal alone.

The report shows all of them, and the terminal prints some. Scores are in percent.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from protoprop import __version__
from protoprop.evaluation.answers import nest_column_metrics
from protoprop.settings import DataConfig
from protoprop.support.wording import counted, short_list
from search.report import final_model, final_model_scores
from search.report.headline import describe_spending
from search.report.tables import MISSING, Table, metric_cells, metric_text, percent
from search.report.text import (
    assignments,
    capitalised,
    duration,
    metric_name,
    timestamp_text,
    value_text,
)
from search.space import Parameter, Params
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

_LEADERBOARD_ROWS = 10
_PAPER_METRICS = ("hm", "auc", "best_seen", "best_unseen")
_MAIN_METRICS = (*_PAPER_METRICS, "hm_at_val_bias")
_FURTHER_METRICS = ("hm_seen", "hm_unseen", "hm_exact", "auc_exact")
# With several attribute columns, these metrics need every label of an image to be right.
ALL_LABELS_METRICS = ("accuracy", "new_combination_accuracy")
# This maps the suffix of a test metric's key to what follows its title.
_PROTOCOL_SUFFIXES = {
    "": "",
    "_top1": ", top 1",
    "_top2": ", top 2",
    "_top3": ", top 3",
    "_closed": ", closed world",
    "_open": ", open world",
}


def search_tables(result: SearchResult) -> dict[str, Table]:
    """Make the tables that do not need the final test.

    Args:
        result: The search's result.

    Returns:
        Each table by its file name under `tables/`. One with nothing to show has no rows.
    """
    run = result.run
    best = result.winner
    return {
        "settings": _settings_table(result),
        "validation-groups": attribute_columns_table(best.val if best else {}, _PAPER_METRICS),
        "members": final_model.members_table(result),
        "finalists": selection_table(run),
        "seeds": seeds_table(result),
        "leaderboard": _leaderboard_table(run),
        "test-trials": _trial_tests_table(run),
        "failures": _failures_table(run),
        "record": _record_table(run),
        "launches": Table.of(map(_launch_row, run.launches)),
    }


def tables_of_test(run: Run) -> dict[str, Table]:
    """Make the tables of a run's latest test, and the list of all its tests.

    Args:
        run: A search that has been tested at least once.

    Returns:
        Each table by its file name under `tables/`. One with nothing to show has no rows.
    """
    last = run.tests[-1]
    model_scores = last.details.get("delivered")
    model_table = final_model_scores.scores_table(model_scores) if model_scores else Table([], [])
    return {
        "test": main_results_table(last),
        "test-seeds": _test_seeds_table(last),
        "test-groups": attribute_columns_table(last.test),
        "delivered": model_table,
        "test-metrics": _test_metrics_table(last),
        "test-uses": _test_uses_table(run),
    }


def attribute_columns_table(
    metrics: Mapping[str, float], keys: Sequence[str] = (*_MAIN_METRICS, "accuracy")
) -> Table:
    """Tabulate the metrics of each attribute column.

    Args:
        metrics: Flat metrics, in which a column's own have keys such as "colour/hm".
        keys: The metrics to show.

    Returns:
        A row for each attribute column, or no rows if the data has only one.
    """
    by_column = nest_column_metrics(metrics).get("groups", {})
    return Table.of(
        {"Group": name} | metric_cells(column_metrics, keys)
        for name, column_metrics in by_column.items()
    )


def main_results_table(use: TestUse) -> Table:
    """Tabulate a test's main metrics, as means with standard errors over seeds.

    Args:
        use: The test.

    Returns:
        A row for the winner, and one for the default configuration if that is another.
    """
    keys = (
        *_MAIN_METRICS,
        use.details["metric"],
        *(key for key in ALL_LABELS_METRICS if key in use.test),
    )
    return Table.of(
        {"Settings": name, "Seeds": len(tested["seeds"])} | metric_cells(tested["test"], keys)
        for name, tested in _tested_configurations(use).items()
    )


def selection_table(run: Run) -> Table:
    """Tabulate the final selection.

    Args:
        run: The search.

    Returns:
        A row for each candidate, the winner first. Each round has a column with the mean score
        over the seeds so far, so that the figures in one column can be compared.
    """
    seeds_by_candidate = {}
    for trial in selection_candidates(run):
        trainings = selection_seeds(run, trial)
        if trainings:
            seeds_by_candidate[trial.number] = trainings
    seed_counts = sorted(set(map(len, seeds_by_candidate.values())))
    winner_number = run.decision.winner if run.decision else None

    def mean_score(number: int, seed_count: int) -> str:
        trainings = seeds_by_candidate[number][:seed_count]
        if len(trainings) < seed_count or not all(training.finished for training in trainings):
            return MISSING
        return percent(selection_score(run, run.trials[number], seed_count))

    def outcome(number: int) -> str:
        if run.decision is None:
            return MISSING
        if number == winner_number:
            return "wins"
        reached_last_round = len(seeds_by_candidate[number]) == seed_counts[-1]
        return "loses" if reached_last_round else "dropped"

    rows = []
    for number in sorted(seeds_by_candidate, key=lambda number: number != winner_number):
        name = "0 (default)" if number == 0 else str(number)
        means = [mean_score(number, seed_count) for seed_count in (0, *seed_counts)]
        rows.append([name, *means, outcome(number)])
    round_titles = [f"Mean with {counted(seed_count, 'seed')}" for seed_count in seed_counts]
    return Table(["Trial", f"Validation {metric_name(run.metric)}", *round_titles, "Outcome"], rows)


def seeds_table(result: SearchResult) -> Table:
    """Tabulate the validation scores of the seeds that measure the winner and the default.

    Args:
        result: The search's result.

    Returns:
        A row for the winner, and one for the default configuration if that is another. There are
        no rows until the winner has been trained on a fresh seed.
    """
    metric = result.run.metric
    best = result.winner
    if best is None or not best.has_fresh_seeds:
        return Table([], [])
    configurations = {"Winner": best}
    if best.trial.number != 0 and result.default:
        configurations["Default"] = result.default
    rows = []
    for name, scored in configurations.items():
        seed_scores = (percent(score(seed, metric)[0]) for seed in scored.seeds)
        rows.append(
            {
                "Settings": f"{name} (trial {scored.trial.number})",
                "Each seed": ", ".join(seed_scores),
                f"Validation {metric_name(metric)}": metric_text(scored.val, metric),
            }
        )
    return Table.of(rows)


def describe_domain(parameter: Parameter) -> str:
    """Describe the values that a parameter can take, over all its cases.

    Args:
        parameter: The parameter.

    Returns:
        Text such as "5e-5 to 0.005, log" for a range, or "1, 2, 3" for a list.
    """
    parameter = parameter.merged_cases
    span = parameter.range
    if span is None:
        return ", ".join(map(value_text, parameter.values))
    text = f"{value_text(span.low)} to {value_text(span.high)}"
    return f"{text}, log" if span.log else text


def describe_protocol(use: TestUse) -> str:
    """Describe the protocol by which a test scored the single models.

    Args:
        use: The test.

    Returns:
        A phrase such as "closed world, top 1".
    """
    return f"{use.details['world']} world, top {use.details['topk']}"


def _settings_table(result: SearchResult) -> Table:
    run = result.run
    best = result.winner
    if best is None:
        return Table([], [])
    winner_params = run.space.without_unread(best.params)
    default_params = run.space.without_unread(run.trials[0].params)
    return Table.of(
        {
            "Parameter": parameter.name,
            "Winner": _setting_text(winner_params, parameter.name),
            "Default": _setting_text(default_params, parameter.name),
            "Searched": describe_domain(parameter),
        }
        for parameter in run.space.searched
    )


def _leaderboard_table(run: Run) -> Table:
    searched_names = [parameter.name for parameter in run.space.searched]
    rows = []
    for trial in leaderboard(run)[:_LEADERBOARD_ROWS]:
        best = trial.best(run.metric)
        row = {"Trial": str(trial.number)}
        row |= metric_cells(best.val if best else {}, (run.metric, "hm", "auc"))
        row |= {"State": trial.state, "Epochs": f"{trial.epochs:.3g}"}
        row |= _rung_cells(run, trial)
        params = run.space.without_unread(trial.params)
        row |= {name: _setting_text(params, name) for name in searched_names}
        rows.append(row)
    return Table.of(rows)


def _rung_cells(run: Run, trial: Trial) -> dict[str, str]:
    scores = scores_by_rung(trial, run.metric, run.rungs)
    return {
        f"At epoch {rung:g}": percent(scores[index]) if index < len(scores) else MISSING
        for index, rung in enumerate(run.rungs)
    }


def _setting_text(params: Params, name: str) -> str:
    return value_text(params[name]) if name in params else MISSING


def _trial_tests_table(run: Run) -> Table:
    return Table.of(
        {"When": timestamp_text(use.time), "Trial": use.trial}
        | metric_cells(use.test, _MAIN_METRICS, "test")
        for use in run.trial_tests
    )


def _failures_table(run: Run) -> Table:
    """Return a row for each cause of failure or divergence, the commonest first."""
    trials_by_cause: dict[tuple[str, str], list[int]] = {}
    for trial in run.trials:
        if trial.state in ("failed", "diverged"):
            cause = trial.state, trial.error or MISSING
            trials_by_cause.setdefault(cause, []).append(trial.number)
    commonest_first = sorted(trials_by_cause.items(), key=lambda item: -len(item[1]))
    rows = [
        [short_list(map(str, numbers)), state, error] for (state, error), numbers in commonest_first
    ]
    return Table(["Trials", "State", "Cause"], rows)


def _record_table(run: Run) -> Table:
    """Return what is needed to reproduce the search, without the rows that would be empty."""
    space = run.space
    data_defaults = asdict(DataConfig())
    data_keys = {
        key: value
        for key, value in asdict(space.data).items()
        if value != data_defaults[key] or key in ("root", "image_size")
    }
    fixed_settings = {
        name: space.prior(name)
        for name, parameter in space.parameters.items()
        if parameter not in space.searched
    }
    rungs = ", ".join(f"{rung:.3g}" for rung in run.rungs)
    seeds = sorted({trial.seed for trial in run.finalist_trials})
    devices = sorted({_describe_device(trial) for trial in run.trials if trial.device})
    rows = [
        ["Data set", run.dataset_name],
        ["Fingerprint", run.fingerprint],
        ["Data settings", assignments(data_keys)],
        ["Fixed settings", assignments(fixed_settings)],
        ["Recipe", space.recipe or ""],
        ["Sampler", f"{space.sampler}, maximising {space.metric.name}"],
        ["Budget", describe_spending(run)],
        ["Early stopping", f"ASHA with promotion, at epochs {rungs}" if rungs else "none"],
        ["Search seed", str(space.seed)],
        ["Finalists' seeds", ", ".join(map(str, seeds))],
        ["Trained on", "; ".join(devices)],
        ["Wall time", duration(run.hours * 3600)],
        ["Run", run.id],
        ["Report by", f"protoprop-search {__version__}"],
    ]
    return Table(["Item", "Value"], [[item, value] for item, value in rows if value])


def _describe_device(trial: Trial) -> str:
    if trial.threads:
        return f"{trial.device}, {counted(trial.threads, 'thread')}"
    return str(trial.device)


def _launch_row(launch: Launch) -> dict[str, str]:
    versions = ", ".join(f"{package} {version}" for package, version in launch.versions.items())
    if launch.git:
        versions += f"; git {launch.git.commit[:12]}"
        if launch.git.dirty:
            versions += ", with changes"
    return {
        "Started": timestamp_text(launch.started),
        "Command": launch.command,
        "Hardware": f"{launch.hardware}; {counted(launch.concurrency, 'trial')} at a time",
        "Versions": versions,
    }


def _tested_configurations(use: TestUse) -> dict[str, ConfigurationTest]:
    """Return the results of the winner and, if it is another, of the default, by their titles."""
    winner_result: ConfigurationTest = {"test": use.test, "seeds": use.details["seeds"]}
    if use.winner == 0:
        return {"Winner (the default)": winner_result}
    configurations = {f"Winner (trial {use.winner})": winner_result}
    if use.details["baseline"]:
        configurations["Default (trial 0)"] = use.details["baseline"]
    return configurations


def _test_seeds_table(use: TestUse) -> Table:
    return Table.of(
        {"Settings": name, "Seed": seed["seed"]} | metric_cells(seed["test"], _MAIN_METRICS)
        for name, tested in _tested_configurations(use).items()
        for seed in tested["seeds"]
    )


def _test_metrics_table(use: TestUse) -> Table:
    """Return a row for each metric under each protocol, and a column for each configuration."""
    configurations = _tested_configurations(use)
    rows = []
    for key_suffix, title_suffix in _PROTOCOL_SUFFIXES.items():
        for key in (*_MAIN_METRICS, *_FURTHER_METRICS):
            if key + key_suffix not in use.test:
                continue
            row = {"Metric": capitalised(metric_name(key)) + title_suffix}
            for name, tested in configurations.items():
                row[name] = metric_text(tested["test"], key + key_suffix)
            rows.append(row)
    return Table.of(rows)


def _test_uses_table(run: Run) -> Table:
    return Table.of(
        {
            "When": timestamp_text(use.time),
            "Trials by then": f"{use.trials:,}",
            "Winner": use.winner,
            **metric_cells(use.test, [run.metric], "test"),
        }
        for use in run.tests
    )
