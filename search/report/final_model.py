"""What `best/` is made of and what it costs to use: a sentence, a table and a chart."""

from collections import Counter

from protoprop.support.wording import counted
from search.report import plot
from search.report.plot import Chart
from search.report.tables import Table, percent
from search.state.records import FinalModel, Run
from search.state.result import SearchResult


def costs(model: FinalModel) -> str:
    """Return such as "3 members, 182 MB, 51 ms an image on one CPU thread"."""
    size, latency = (
        f"{n:,.0f}" if n >= 10 else f"{n:.2g}" for n in (model.size_mb, model.latency_ms)
    )
    members = counted(len(model.members), "member")
    return f"{members}, {size} MB, {latency} ms an image on one CPU thread"


def trial_name(run: Run, number: int | None) -> str:
    """Return such as "trial 7", or "trial 7, seed 2 (--trial 21)" for a further seed of one."""
    trial = None if number is None else run.trials[number]
    if trial is None:
        return "the winner"
    if trial.is_finalist:
        return f"trial {trial.source}, {trial.variation} (--trial {number})"
    return f"trial {number}"


def composition(run: Run, model: FinalModel) -> str:
    """Return which trials' best checkpoints the final model holds."""
    numbers = [member["trial"] for member in model.members]
    if len(numbers) == 1:
        return f"the best checkpoint of {trial_name(run, numbers[0])}"
    trials = (run.trials[number] for number in numbers if number is not None)
    seeds = Counter(trial.number if trial.source is None else trial.source for trial in trials)
    parts = (
        f"trial {n}" + (f" ({count} seeds)" if count > 1 else "") for n, count in seeds.items()
    )
    return f"an ensemble of the best checkpoints of {', '.join(parts)}"


def members_table(result: SearchResult) -> Table:
    """Return a row for each member of `best/`."""
    run, model = result.run, result.final_model
    return Table.of(
        {
            "Checkpoint of": trial_name(run, member["trial"]),
            "Method": member["method"],
            "Backbone": member["backbone"],
            "Image size": str(member["image_size"]),
            "Weight (%)": percent(member["weight"]),
        }
        for member in (model.members if model else [])
    )


def latency_chart(run: Run, model: FinalModel) -> Chart:
    """Return the validation AUC of each candidate and of `best/`, against its time for an image."""
    chosen = {member["trial"] for member in model.members}
    chosen |= {run.trials[number].source for number in chosen if number is not None}

    def marks(members: bool) -> list[tuple[float, float, str]]:
        return [
            (each["latency_ms"], 100 * each["auc"], _label(run, each["trial"]))
            for each in model.candidates
            if (each["trial"] in chosen) == members
        ]

    final = [(model.latency_ms, 100 * model.val["auc_exact"], "best/")]
    return plot.chart(
        [
            plot.dots(marks(False), "Not in best/", color=plot.STOPPED, size=7),
            plot.dots(marks(True), "Members", color=plot.COMPLETE, size=8),
            plot.dots(final, "best/", color=plot.WINNER, size=13, symbol="diamond"),
        ],
        plot.titled("Time for one image (ms)", type="log"),
        plot.titled("Validation AUC (%)"),
    )


def _label(run: Run, number: int) -> str:
    settings = run.space.settings(run.trials[number].params)
    size = run.space.data.sized_for(settings).image_size
    return f"trial {number}: {settings.model} on {settings.backbone} at {size} px"
