"""Plot regret against budget, with a panel for each family of tasks."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_NAMES = {
    "ours_worst_prior": "ours, worst default",
    "asha": "Ray's ASHA",
    "tpe_hyperband": "Optuna's TPE + Hyperband",
    "syne_tune": "Syne Tune's ASHA + CQR",
    "neps": "NePS's PriorBand",
}


def save_plot(summary: dict[str, Any], path: Path) -> None:
    """Draw the summary that regret.py prints as its last line, and save the image at `path`."""
    titles = ["mean", *summary["families"]]
    figure = Figure(figsize=(3 * len(titles), 3.4), layout="constrained")
    panels = figure.subplots(1, len(titles))
    for index, (axes, title) in enumerate(zip(panels, titles, strict=True)):
        for method, means in summary["regret"].items():
            budgets = list(map(int, means))
            if index == 0:
                regrets = list(means.values())
            else:
                regrets = [summary["by_family"][method][budget][index - 1] for budget in means]
            style: dict[str, Any] = {}
            if method.startswith("ours"):
                style = {"color": "black", "linestyle": "-" if method == "ours" else ":"}
            label = _NAMES.get(method, method) if index == 0 else None
            axes.plot(budgets, regrets, marker="o", label=label, **style)
        axes.set(title=title, xscale="log", xlabel="budget, in full trainings", ylim=(0, None))
        axes.set_xticks(budgets, map(str, budgets))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("regret", fontsize="medium")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)
