"""Writes a run's report. The templates choose what to draw, and call the parts that draw it."""

import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL
from search.effects import estimate_effects
from search.report import (
    delivered,
    evidence_charts,
    final_model,
    mistakes,
    notices,
    search_charts,
    settings,
)
from search.report.headline import METRICS_LEGEND, compute_spent, headline, spending, states
from search.report.run_tables import protocol, result_tables, search_tables
from search.report.tables import store
from search.report.text import metric_name
from search.state.audit import read_audit
from search.state.evidence import UnusableEvidenceError, read_evidence, restore_test_files
from search.state.ranking import leaderboard
from search.state.records import Run
from search.state.result import SearchResult
from search.strategy.sampling.export import build_study

_PARTS = delivered, evidence_charts, final_model, mistakes, notices, search_charts, settings


def write_report(run: Run, to: Path | None = None) -> Path:
    """Writes `report.html`, `tables/` and the Optuna study to the run's folder, or to `to`.

    It reads the run's folder and nothing else. Returns the page's path.
    """
    folder, result = to or run.folder, SearchResult(run)
    tables, evidence, no_evidence = search_tables(result), None, None
    effects = estimate_effects(run)
    tables["importances"] = settings.importance_table(effects)
    tables["effects"] = settings.effects_table(effects)
    if run.tests:
        tables |= result_tables(run)
        try:
            evidence = read_evidence(run.folder, run.tests[-1].time)
            for own in (evidence, *evidence.others):
                tables |= mistakes.mistake_tables(own)
        except UnusableEvidenceError as error:
            no_evidence = str(error)
    best = result.winner
    try:
        for name, table in tables.items():
            table.save(folder / "tables", name)
        build_study(run, JournalStorage(buffer := _Buffer()))
        store(folder / "optuna-study.log", "".join(f"{json.dumps(log)}\n" for log in buffer.logs))
        if run.tests and folder == run.folder:
            restore_test_files(folder)
        return write_page(
            folder / "report.html",
            **{m.__name__.rpartition(".")[2]: m for m in _PARTS},
            run=run,
            result=result,
            metric=metric_name(run.metric),
            headline=headline(result),
            metrics_legend=METRICS_LEGEND,
            spent=f"{spending(run)}; {compute_spent(run)}.",
            effects=effects,
            states=states(run),
            tables={name: table for name, table in tables.items() if table.rows},
            test_is_current=result.test is not None,
            protocol=run.tests and protocol(run.tests[-1]),
            found=result.delivered,
            model=result.final_model,
            audit=read_audit(run.folder),
            evidence=evidence,
            no_evidence=no_evidence,
            marks=best and leaderboard(run) and search_charts.TrialMarkers(run, best.trial),
            plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        )
    except OSError as error:
        if error.errno in DISK_FULL:
            raise
        raise InputError(
            f"{folder}: the report cannot be written there ({error.strerror}). "
            "Name a writable folder with `protoprop report RUN --to DIR`."
        ) from None


def write_page(path: Path, **context: Any) -> Path:
    """From the template of its name. Every value is escaped."""
    environment = Environment(
        loader=PackageLoader("search.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    store(path, environment.get_template(path.name).render(**context))
    return path


class _Buffer(BaseJournalBackend):
    """Optuna's own file backend would lock and sync the file once for each trial."""

    def __init__(self) -> None:
        self.logs: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return self.logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += logs
