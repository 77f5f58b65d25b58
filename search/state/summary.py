"""The file `summary.json`, which has a run's standings. docs/run-folder.md gives its keys."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from protoprop.evaluation.answers import nest_column_metrics
from protoprop.support.files import atomic_write
from search.state.cost import cost
from search.state.ranking import ScoredConfiguration
from search.state.records import FinalModel, Run, Trial
from search.state.result import SearchResult
from search.state.warnings import search_warnings

FORMAT = 1


def summarize(run: Run) -> dict[str, Any]:
    """Summarise a search, as `summary.json` and `status --json` give it.

    Args:
        run: The search, which need not have ended.

    Returns:
        Plain data that can be written as JSON.
    """
    result = SearchResult(run)
    test = result.test
    git = run.launches[-1].git if run.launches else None
    return {
        "format": FORMAT,
        "name": run.space.name,
        "delivered": result.final_model_scores,
        "model": _describe_model(result.final_model),
        "dataset": {"name": run.dataset_name, "fingerprint": run.fingerprint},
        "left_out": run.left_out | (test.details.get("left_out", {}) if test else {}),
        "digests": run.digests,
        "metric": run.space.metric.name,
        "trials": _count_states(run.search_trials),
        "finalists": _count_states(run.finalist_trials),
        "cost": asdict(cost(run)),
        "best": _describe_configuration(result.winner),
        "interval": result.interval,
        "priors": _describe_configuration(result.default),
        "selection": run.decision.fold_race if run.decision else None,
        "test": nest_column_metrics(test.test) if test else None,
        "test_interval": test.details.get("interval") if test else None,
        "test_uses": run.test_uses,
        "trial_tests": [
            {"trial": use.trial, "test": nest_column_metrics(use.test), "delivered": use.delivered}
            for use in run.trial_tests
        ],
        "warnings": [*search_warnings(run), *run.data_warnings],
        "git": asdict(git) if git else None,
    }


def write_summary(run: Run) -> None:
    """Write `summary.json` to the run's folder, atomically.

    Args:
        run: The run. Nothing is written unless it is a search.
    """
    if run.kind == "search":
        with atomic_write(run.folder / "summary.json") as scratch:
            scratch.write_text(json.dumps(summarize(run), indent=2) + "\n", encoding="utf-8")


def _count_states(trials: Iterable[Trial]) -> dict[str, int]:
    """Count trials by state. One that awaits a worker, a promotion or a launch is "running"."""
    counts = Counter[str](trial.state if trial.finished else "running" for trial in trials)
    states = "complete", "pruned", "diverged", "failed", "running"
    return {state: counts[state] for state in states}


def _describe_configuration(configuration: ScoredConfiguration | None) -> dict[str, Any] | None:
    if configuration is None:
        return None
    return {
        "trial": configuration.trial.number,
        "params": configuration.trial.params,
        "val": nest_column_metrics(configuration.val),
        "seeds": [trial.seed for trial in configuration.seeds],
    }


def _describe_model(model: FinalModel | None) -> dict[str, Any] | None:
    if model is None:
        return None
    return {
        "size_mb": model.size_mb,
        "latency_ms": model.latency_ms,
        "members": model.members,
        "val": nest_column_metrics(model.val),
    }
