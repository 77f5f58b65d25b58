"""Plot test AUC against wall time, from the results of suite.py, and say when we pass stock Tune.

Our curve has a point for each budget, as a search has its final model only when it ends. The stock
curve is the test AUC of the trial that leads on validation at each moment, and 0 before any does.

    python benchmarks/score_over_time.py reports/custom/stock.jsonl --out reports/custom/stock.png
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STOCK_PREFIX = "stock:"
DEFAULT_ALONE = "default"
SEARCH_KEYS = ["data", "seed"]


def stock_curves(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the leading trial's AUC with a row for each second, and a column for each search."""
    stock = rows[rows.budget.str.startswith(STOCK_PREFIX)]
    changes = stock.pivot_table("auc", np.ceil(stock.seconds), SEARCH_KEYS, aggfunc="last")
    return changes.reindex(np.arange(changes.index.max() + 1)).ffill().fillna(0)


def our_means(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the mean seconds and AUC of each of our budgets, the quickest first."""
    ours = rows[~rows.budget.str.startswith(STOCK_PREFIX)]
    return ours.groupby("budget")[["seconds", "auc"]].mean().sort_values("seconds")


def draw(axes: Axes, title: str, rows: pd.DataFrame) -> None:
    """Draw the means as lines, and each search seed's mean over the data sets more faintly."""
    by_seed = [(seed_rows, 0.25) for _, seed_rows in rows.groupby("seed")]
    for shown, alpha in *by_seed, (rows, 1.0):
        means = our_means(shown)
        timed = means.drop(DEFAULT_ALONE)
        default = means.loc[[DEFAULT_ALONE]]
        stock = stock_curves(shown).mean(axis=1)
        lines = [
            *axes.plot(timed.seconds, timed.auc, "o-", color="C0", alpha=alpha),
            *axes.step(stock.index, stock, where="post", color="C1", alpha=alpha),
            *axes.plot(default.seconds, default.auc, "s", color="C2", alpha=alpha),
        ]
    # The stock curve rises from 0, which would leave little room for the rest.
    axes.set_ylim(bottom=rows.groupby([*SEARCH_KEYS, "budget"]).auc.last().min() - 10)
    axes.set(title=title, xlabel="Wall time in seconds")
    if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
        axes.set_ylabel("Test AUC")
        axes.legend(lines, ["protoprop-search", "Stock Ray Tune", "Default configuration"])


def describe(title: str, rows: pd.DataFrame) -> str:
    """Return the stock search's final AUC, and the first of our budgets that reaches it."""
    stock = stock_curves(rows).mean(axis=1)
    timed = our_means(rows).drop(DEFAULT_ALONE)
    reached = timed[timed.auc >= stock.iloc[-1]]
    ours = f"in {reached.seconds.iloc[0]:.0f} s" if len(reached) else "with none of our budgets"
    return f"{title}: stock has {stock.iloc[-1]:.1f} after {stock.index[-1]:.0f} s, reached {ours}."


def main() -> None:
    """Write the plot, with a panel for the mean and one for each data set."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=Path("score_over_time.png"))
    options = parser.parse_args()
    rows = pd.read_json(options.results, lines=True)
    rows["auc"] *= 100
    panels = {"Mean": rows} | {
        Path(str(data)).parts[0]: part for data, part in rows.groupby("data")
    }
    figure = Figure(figsize=(3.2 * len(panels), 3.4), layout="constrained")
    for axes, (title, part) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        draw(axes, title, part)
        print(describe(title, part))
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
