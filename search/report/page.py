"""Writing a run's report.

The Jinja templates in `templates/` choose what to show, and call the modules that draw it.
"""

import json
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from typing_extensions import override

from protoprop.support.errors import InputError
from protoprop.support.files import DISK_FULL
from search.effects import estimate_effects
from search.report import (
    evidence_charts,
    final_model,
    final_model_scores,
    mistakes,
    notices,
    search_charts,
    settings,
)
from search.report.headline import (
    METRICS_LEGEND,
    describe_compute,
    describe_spending,
    describe_trial_states,
    headline,
)
from search.report.run_tables import describe_protocol, search_tables, tables_of_test
from search.report.tables import write_or_remove
from search.report.text import metric_name
from search.state.audit import read_audit
from search.state.evidence import UnusableEvidenceError, read_evidence, restore_test_files
from search.state.ranking import leaderboard
from search.state.records import Run
from search.state.result import SearchResult
from search.strategy.sampling.export import build_study

# The templates call functions of these modules by name, so renaming one means editing them too.
_TEMPLATE_MODULES = {
    "evidence_charts": evidence_charts,
    "final_model": final_model,
    "final_model_scores": final_model_scores,
    "mistakes": mistakes,
    "notices": notices,
    "search_charts": search_charts,
    "settings": settings,
}


def write_report(run: Run, to: Path | None = None) -> Path:
    """Write a run's `report.html`, `tables/` and `optuna-study.log`.

    It reads the run's folder and nothing else, so it needs no data. When it writes to the run's
    own folder, it also restores the files in `test/` from the journal.

    Args:
        run: The search, which need not have ended.
        to: The folder to write to. By default it is the run's.

    Returns:
        The path of `report.html`.

    Raises:
        InputError: The folder cannot be written to.
    """
    folder = to or run.folder
    result = SearchResult(run)
    tables = search_tables(result)
    effects = estimate_effects(run)
    tables["importances"] = settings.importance_table(effects)
    tables["effects"] = settings.effects_table(effects)
    evidence = None
    evidence_error = None
    if run.tests:
        tables |= tables_of_test(run)
        try:
            evidence = read_evidence(run.folder, run.tests[-1].time)
            for column_evidence in (evidence, *evidence.others):
                tables |= mistakes.mistake_tables(column_evidence)
        except UnusableEvidenceError as error:
            evidence_error = str(error)
    best = result.winner
    markers = search_charts.TrialMarkers(run, best.trial) if best and leaderboard(run) else None
    try:
        for name, table in tables.items():
            table.save(folder / "tables", name)
        _write_optuna_study(run, folder / "optuna-study.log")
        if run.tests and folder == run.folder:
            restore_test_files(folder)
        return write_page(
            folder / "report.html",
            **_TEMPLATE_MODULES,
            run=run,
            result=result,
            metric=metric_name(run.metric),
            headline=headline(result),
            metrics_legend=METRICS_LEGEND,
            spent=f"{describe_spending(run)}; {describe_compute(run)}.",
            effects=effects,
            states=describe_trial_states(run),
            tables={name: table for name, table in tables.items() if table.rows},
            test_is_current=result.test is not None,
            protocol=describe_protocol(run.tests[-1]) if run.tests else None,
            model_scores=result.final_model_scores,
            model=result.final_model,
            audit=read_audit(run.folder),
            evidence=evidence,
            evidence_error=evidence_error,
            markers=markers,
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
    """Render an HTML page from its template, and write it.

    Args:
        path: The file to write. The template is the one in `templates/` with the same file name.
        **context: The template's variables. Their values are escaped as HTML.

    Returns:
        The same path.
    """
    environment = Environment(
        loader=PackageLoader("search.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    write_or_remove(path, environment.get_template(path.name).render(**context))
    return path


def _write_optuna_study(run: Run, path: Path) -> None:
    """Write the search trials in Optuna's journal format, which optuna-dashboard opens."""
    backend = _InMemoryBackend()
    build_study(run, JournalStorage(backend))
    write_or_remove(path, "".join(f"{json.dumps(log)}\n" for log in backend.logs))


class _InMemoryBackend(BaseJournalBackend):
    """Collects a study's log, as Optuna's file backend would lock and sync once for each trial."""

    def __init__(self) -> None:
        self.logs: list[dict[str, Any]] = []

    @override
    def read_logs(self, log_number_from: int) -> Iterable[dict[str, Any]]:
        return self.logs[log_number_from:]

    @override
    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += logs
