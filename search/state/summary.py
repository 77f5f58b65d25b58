"""`summary.json`: a run's standings. Loads neither torch nor Ray."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from protoprop.evaluation.answers import nested
from protoprop.support.files import atomic_write
from search.state.cost import cost
from search.state.ranking import ScoredConfiguration
from search.state.records import FinalModel, Run, Trial
from search.state.result import SearchResult
from search.state.warnings import search_warnings

FORMAT = 1


def summarize(run: Run) -> dict[str, Any]:
    result = SearchResult(run)
    test = result.test
    return {
        "format": FORMAT,
        "name": run.space.name,
        "delivered": result.delivered,
        "model": _describe_model(result.final_model),
        "dataset": {"name": run.dataset_name, "fingerprint": run.fingerprint},
        "left_out": run.left_out | (test.details.get("left_out", {}) if test else {}),
        "digests": run.digests,
        "metric": run.space.metric.name,
        "trials": _count_states(run.search_trials),
        "finalists": _count_states(run.finalist_trials),
        "cost": asdict(cost(run)),
        "best": _describe(result.winner),
        "interval": result.interval,
        "priors": _describe(result.default),
        "selection": run.decision and run.decision.fold_race,
        "test": nested(test.test) if test else None,
        "test_interval": test.details.get("interval") if test else None,
        "test_uses": run.test_uses,
        "trial_tests": [
            {"trial": use.trial, "test": nested(use.test), "delivered": use.delivered}
            for use in run.trial_tests
        ],
        "warnings": [*search_warnings(run), *run.data_warnings],
        "git": asdict(git) if run.launches and (git := run.launches[-1].git) else None,
    }


def write_summary(run: Run) -> None:
    if run.kind == "search":
        with atomic_write(run.folder / "summary.json") as scratch:
            scratch.write_text(json.dumps(summarize(run), indent=2) + "\n", encoding="utf-8")


def _count_states(trials: Iterable[Trial]) -> dict[str, int]:
    """A trial that waits for a worker, a promotion or the next launch counts as running."""
    counts = Counter(trial.state if trial.finished else "running" for trial in trials)
    return {s: counts[s] for s in ("complete", "pruned", "diverged", "failed", "running")}


def _describe(contender: ScoredConfiguration | None) -> dict[str, Any] | None:
    if contender is None:
        return None
    seeds = [seed.seed for seed in contender.seeds]
    trial = contender.trial
    return {
        "trial": trial.number,
        "params": trial.params,
        "val": nested(contender.val),
        "seeds": seeds,
    }


def _describe_model(model: FinalModel | None) -> dict[str, Any] | None:
    if model is None:
        return None
    costs = {"size_mb": model.size_mb, "latency_ms": model.latency_ms}
    return costs | {"members": model.members, "val": nested(model.val)}
