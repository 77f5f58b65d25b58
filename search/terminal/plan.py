"""What a search says before it starts, and after it has ended."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace

from protoprop.data import Dataset
from protoprop.data.check import cost_of_hiding
from protoprop.data.splits.folds import pair_fold
from protoprop.support.wording import counted
from search.cluster import default_runs_folder
from search.privacy import redact
from search.report.final_model import composition
from search.report.headline import spending
from search.report.notices import demo
from search.report.run_tables import domain
from search.report.text import assignments, duration, metric_name, value_text
from search.space import Space
from search.space.grid import size
from search.space.sections import MOST_TRIALS, seconds
from search.state.cost import cost
from search.state.records import Run
from search.state.result import SearchResult
from search.strategy.allocation import plan_finalists
from search.strategy.plan import first_plan
from search.terminal.console import say

_SAMPLERS = {
    "surrogate": "a Gaussian-process sampler",
    "guided": "a Gaussian-process sampler",
    "tpe": "Optuna's TPE sampler",
    "gp": "Optuna's GP sampler",
    "random": "random search",
    "qmc": "quasi-random search",
    "grid": "grid search",
}


def print_plan(run: Run, dataset: Dataset, stored: Run | None, in_full: bool) -> None:
    """Print the data, the search and the budget; `in_full` adds every setting and its range."""
    space, rungs = run.space, (stored or run).rungs
    say(*demo(run))
    words, seen = dataset.vocabulary, dataset.vocabulary.seen.sum()
    say(
        f"Data:     {dataset.name} ({run.fingerprint}): {len(words.attributes)} attributes, "
        f"{len(words.objects)} objects, {seen:,} seen and {len(words.seen) - seen:,} unseen "
        f"pairs; {len(dataset.train):,} training and {len(dataset.val):,} validation images"
    )
    if words.column_sizes:
        say(f"Groups:   {', '.join(words.column_sizes)}. {cost_of_hiding(dataset)}")
    if words.column_sizes and space.validation.folds:
        fewer = pair_fold(dataset, 0).vocabulary
        hidden, lost = seen - fewer.seen.sum(), fewer.has_unseen(dataset.train.labels).sum()
        say(
            f"Folds:    the first hides {hidden:,} more pairs, which costs {lost:,} training images"
        )
    if space.recipe:
        own = space.settings(space.default_params())
        kind = "bfloat16" if own.precision == "bfloat16" else "float32"
        network, side = "frozen " * own.frozen_backbone + own.backbone, space.data.sized_for(own)
        say(f"Recipe:   with no GPU, {network} at {side.image_size} px, in {kind}")
    say(*(f"Warning:  {warning}" for warning in run.data_warnings))
    say(f"Search:   {_method(space, rungs)}")
    if in_full:
        fixed = {p.name: space.prior(p.name) for p in space.parameters.values() if p.fixed}
        say(f"Fixed:    {assignments(fixed, ' ') or 'the defaults'}")
        for index, p in enumerate(space.searched):
            prior = value_text(space.prior(p.name))
            say(f"{'' if index else 'Searched:':10}{p.name}: {domain(p)} (default {prior})")
    elif space.searched:
        names = ", ".join(parameter.name for parameter in space.searched)
        say(f"Searched: {names} (--dry-run lists their ranges)")
    if ignored := [parameter.name for parameter in space.ignored]:
        say(f"Ignored:  {', '.join(ignored)}: not read by the model")
    if space.portfolio:
        say(f"First:    a portfolio of {len(space.portfolio)} configurations, as far as they fit")
    say(*(f"Note:     {note}" for note in _unread_tuning(space)))
    say(f"Budget:   {spending(replace(stored, space=space)) if stored else _plan(run)}")
    say(f"Folder:   {run.folder}{' (resumed)' if stored else ''}")


def _method(space: Space, rungs: tuple[float, ...]) -> str:
    sampler = _SAMPLERS.get(space.sampler, f"the sampler {space.sampler}")
    text = f"Maximising validation {metric_name(space.metric.key)} with {sampler}"
    if space.run_cap != MOST_TRIALS or space.max_hours:
        text += f", in up to {counted(space.run_cap, 'trial')}"
        text += f" or {space.max_hours:g} hours" if space.max_hours else ""
    if not rungs:
        return f"{text}. No trial is stopped early."
    return f"{text}. Weak trials stop at epoch {', '.join(f'{rung:g}' for rung in rungs)}."


def _unread_tuning(space: Space) -> Iterator[str]:
    """Say which of the searched methods pass over a backbone's tuning that the space fixes."""
    if space.settings(space.default_params()).frozen_backbone:
        return
    frozen = {s.model for s in space.variants(["model"]) if s.frozen_backbone}
    if frozen:
        yield f"the backbone is tuned, except by {', '.join(sorted(frozen))}, which never tunes one"


def _plan(run: Run) -> str:
    if isinstance(budget := run.space.budget, str):
        return f"{budget} of wall time, divided as the trainings show their speed"
    plan = first_plan(run, size(run.space, run.space.run_cap))
    quotas, final = plan.quotas, plan.final
    parts = ["1 for the default configuration"]
    if plan.portfolio:
        parts.append(f"{len(plan.portfolio)} of the portfolio")
    if quotas[0]:
        parts.append(f"about {counted(quotas[0], 'trial')}, {quotas[-1]} of them to the end")
    shares = {
        "the final selection": final.race,
        "the winner": final.winner,
        "the default": final.priors,
    }
    if fresh := [f"{count} for {name}" for name, count in shares.items() if count]:
        parts.append(f"then fresh seeds, {', '.join(fresh)}")
    if final.folds:
        parts.append(f"{counted(final.folds, 'fold')} for the calibration")
    whole = f"{budget:g}" if budget else f"none; about {plan.total:.0f}"
    return f"{whole} full trainings: {'; '.join(parts)}"


def print_estimate(run: Run, dataset: Dataset) -> None:
    from search.workflows.estimate import estimate

    guess = estimate(run, dataset)
    search, finalists = (duration(3600 * h) for h in (guess.search_hours, guess.finalist_hours))
    then = f" and {finalists} for finalists" if guess.finalist_hours else ""
    basis = f"on {guess.device}, from a few steps of the priors"
    if isinstance(budget := run.space.budget, str):
        one = 3600 * guess.training_hours
        buys = f"buys {guess.trainings:.1f}" if seconds(budget) > one else "cannot finish one"
        say(f"Time:     a training takes roughly {duration(one)} {basis}; {budget} {buys}")
    else:
        say(f"Time:     roughly {search}{then} {basis}")
    if guess.feature_hours:
        say(f"Features: roughly {duration(3600 * guess.feature_hours)} once, unless cached")
    for index, (trial, hours) in enumerate(guess.portfolio):
        settings = run.space.settings(trial.params)
        network = f"{'frozen' if settings.frozen_backbone else 'fine-tuned'} {settings.backbone}"
        side = run.space.data.sized_for(settings).image_size
        what = f"{settings.model} on {network} at {side} px"
        say(f"{'' if index else 'Then:':10}{what}: {duration(3600 * hours)} of one worker")
    say(
        f"Disk:     about {_size(guess.run_bytes)} for the run, and {_size(guess.cache_bytes)} of "
        "cache on each node"
    )


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _print_unspent(run: Run) -> None:
    space, trials = run.space, sum(trial.origin is None for trial in run.search_trials)
    reason = "max_hours is spent" if run.out_of_hours else "every configuration has been tried"
    if space.budget is None and trials < space.run_cap:
        say(f"\nThe search ended after {counted(trials, 'trial')}: {reason}.")
    if isinstance(space.budget, float) and space.budget - cost(run).spent >= 1:
        won = (
            run.decision and run.decision.winner == 0 and plan_finalists(space, space.budget).priors
        )
        if trials >= space.run_cap:
            reason = f"run_cap allows {space.run_cap} trials"
        elif won and not run.out_of_hours:
            reason = "the priors won, so they need no seeds beside the winner's"
        say(f"\nThe search ended with {spending(run)}: {reason}.")


def print_ending(run: Run, page: str | None) -> None:
    from search.tracking import tracking_uri

    _print_unspent(run)
    model = SearchResult(run).final_model
    contents = f" is the model to use: {composition(run, model)}" if model else ""
    say(f"\nModel:    {run.folder / 'best'}{contents}")
    say(f"Report:   {run.folder / 'report.html'}")
    if page:
        uri = redact(tracking_uri()).rstrip("/")
        home = default_runs_folder().parent
        where = f" in {home}" if home.is_absolute() else ""
        if os.environ.get("MLFLOW_TRACKING_URI"):
            where = f" --backend-store-uri {shlex.quote(uri)}"
        allow = "MLFLOW_ALLOW_FILE_STORE=true " if uri.startswith("file:") else ""
        local = f"run {allow}mlflow ui{where}, then open http://127.0.0.1:5000"
        say(f"MLflow:   {uri if uri.startswith('http') else local}/{page}")
    if not SearchResult(run).test:
        command = shlex.join(["protoprop", "test", str(run.folder)])
        say(f"Next:     when you have finished searching, {command}")
    say(*demo(run))
