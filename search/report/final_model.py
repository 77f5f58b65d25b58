"""The members, size and latency of the final model, as sentences, a table and a chart."""

from collections import Counter

from protoprop.support.wording import counted
from search.report import plot
from search.report.plot import Chart
from search.report.tables import Table, percent
from search.state.records import FinalModel, Run
from search.state.result import SearchResult


def describe_costs(model: FinalModel) -> str:
    """Say what the final model costs to use.

    Args:
        model: The record of `best/`.

    Returns:
        A phrase such as "3 members, 182 MB, 51 ms an image on one CPU thread".
    """
    members = counted(len(model.members), "member")
    size = _rounded(model.size_mb)
    latency = _rounded(model.latency_ms)
    return f"{members}, {size} MB, {latency} ms an image on one CPU thread"


def trial_name(run: Run, number: int | None) -> str:
    """Name the training that a member of the final model comes from.

    Args:
        run: The search.
        number: The member's trial number, or None if that was not recorded.

    Returns:
        A phrase such as "trial 7", or "trial 7, seed 2 (--trial 21)" for a further seed of trial
        7. With no number it is "the winner".
    """
    if number is None:
        return "the winner"
    trial = run.trials[number]
    if trial.is_finalist:
        return f"trial {trial.source}, {trial.seed_or_fold} (--trial {number})"
    return f"trial {number}"


def describe_members(run: Run, model: FinalModel) -> str:
    """Say which trials' best checkpoints the final model holds.

    Args:
        run: The search.
        model: The record of its `best/`.

    Returns:
        A phrase such as "an ensemble of the best checkpoints of trial 7 (3 seeds), trial 2".
    """
    numbers = [member["trial"] for member in model.members]
    if len(numbers) == 1:
        return f"the best checkpoint of {trial_name(run, numbers[0])}"
    trials = (run.trials[number] for number in numbers if number is not None)
    seeds = Counter(trial.number if trial.source is None else trial.source for trial in trials)
    parts = (
        f"trial {number} ({count} seeds)" if count > 1 else f"trial {number}"
        for number, count in seeds.items()
    )
    return f"an ensemble of the best checkpoints of {', '.join(parts)}"


def members_table(result: SearchResult) -> Table:
    """Tabulate the members of the final model.

    Args:
        result: The search's result.

    Returns:
        A row for each member, with its trial, method, backbone, image size and weight. There are
        no rows if the search has no up-to-date final model.
    """
    model = result.final_model
    members = model.members if model else []
    return Table.of(
        {
            "Checkpoint of": trial_name(result.run, member["trial"]),
            "Method": member["method"],
            "Backbone": member["backbone"],
            "Image size": str(member["image_size"]),
            "Weight (%)": percent(member["weight"]),
        }
        for member in members
    )


def latency_chart(run: Run, model: FinalModel) -> Chart:
    """Draw validation AUC against the time for one image.

    Args:
        run: The search.
        model: The record of its `best/`.

    Returns:
        A chart with a dot for the final model, and one for each trial that could be a member.
    """
    member_trials = {member["trial"] for member in model.members}
    member_trials |= {run.trials[number].source for number in member_trials if number is not None}

    member_points = []
    other_points = []
    for candidate in model.candidates:
        hover_text = _describe_trial(run, candidate["trial"])
        point = (candidate["latency_ms"], 100 * candidate["auc"], hover_text)
        if candidate["trial"] in member_trials:
            member_points.append(point)
        else:
            other_points.append(point)
    final_point = (model.latency_ms, 100 * model.val["auc_exact"], "best/")
    return plot.chart(
        [
            plot.dots(other_points, "Not in best/", color=plot.STOPPED, size=7),
            plot.dots(member_points, "Members", color=plot.COMPLETE, size=8),
            plot.dots([final_point], "best/", color=plot.WINNER, size=13, symbol="diamond"),
        ],
        plot.titled_axis("Time for one image (ms)", type="log"),
        plot.titled_axis("Validation AUC (%)"),
    )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _describe_trial(run: Run, number: int) -> str:
    settings = run.space.settings(run.trials[number].params)
    image_size = run.space.data.with_image_size_of(settings).image_size
    return f"trial {number}: {settings.model} on {settings.backbone} at {image_size} px"
