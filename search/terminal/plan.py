"""What a search prints before it starts, and after it has ended."""

import math
import os
import shlex
from collections.abc import Iterator
from dataclasses import replace

from protoprop.data import Dataset
from protoprop.data.check import describe_unseen_pairs
from protoprop.data.splits.folds import pair_fold
from protoprop.support.wording import counted
from search.cluster import default_runs_folder
from search.privacy import redact
from search.report.final_model import describe_members
from search.report.headline import describe_spending
from search.report.notices import demo_notices
from search.report.run_tables import describe_domain
from search.report.text import assignments, duration, metric_name, value_text
from search.space import Space
from search.space.grid import count_configurations
from search.space.sections import MOST_TRIALS, budget_seconds
from search.state.cost import cost
from search.state.records import Run
from search.state.result import SearchResult
from search.strategy.allocation import plan_finalists
from search.strategy.plan import forecast_search
from search.terminal.console import say

_SAMPLER_NAMES = {
    "surrogate": "a Gaussian-process sampler",
    "guided": "a Gaussian-process sampler",
    "tpe": "Optuna's TPE sampler",
    "gp": "Optuna's GP sampler",
    "random": "random search",
    "qmc": "quasi-random search",
    "grid": "grid search",
}


def print_plan(run: Run, dataset: Dataset, stored: Run | None, in_full: bool) -> None:
    """Print a search's data, its method, its settings and the division of its budget.

    Args:
        run: The search as it is asked for now, with no trials.
        dataset: Its data.
        stored: The run that it resumes, or None for a new search.
        in_full: Whether to list the fixed settings and the searched ones' ranges too.
    """
    space = run.space
    say(*demo_notices(run))
    _print_data(run, dataset)
    if space.recipe:
        say(f"Recipe:   with no GPU, {_describe_recipe(space)}")
    for warning in run.data_warnings:
        say(f"Warning:  {warning}")
    say(f"Search:   {_describe_method(space, (stored or run).rungs)}")
    _print_parameters(space, in_full)
    if space.portfolio:
        say(f"First:    a portfolio of {len(space.portfolio)} configurations, as far as they fit")
    for note in _fine_tuning_notes(space):
        say(f"Note:     {note}")
    if stored:
        say(f"Budget:   {describe_spending(replace(stored, space=space))}")
        say(f"Folder:   {run.folder} (resumed)")
    else:
        say(f"Budget:   {_describe_budget(run)}")
        say(f"Folder:   {run.folder}")


def print_estimate(run: Run, dataset: Dataset) -> None:
    """Estimate and print a search's time and disk space, which trains a few steps on this machine.

    Args:
        run: The search as it is asked for now, with no trials.
        dataset: Its data.
    """
    from search.workflows.estimate import estimate

    guess = estimate(run, dataset)
    basis = f"on {guess.device}, from a few steps of the default configuration"
    budget = run.space.budget
    if isinstance(budget, str):
        one_training = 3600 * guess.training_hours
        is_enough = budget_seconds(budget) > one_training
        buys = f"buys {guess.trainings:.1f}" if is_enough else "cannot finish one"
        say(f"Time:     a training takes roughly {duration(one_training)} {basis}; {budget} {buys}")
    else:
        times = duration(3600 * guess.search_hours)
        if guess.finalist_hours:
            times += f" and {duration(3600 * guess.finalist_hours)} for finalists"
        say(f"Time:     roughly {times} {basis}")
    if guess.feature_hours:
        say(f"Features: roughly {duration(3600 * guess.feature_hours)} once, unless cached")
    for index, (trial, hours) in enumerate(guess.portfolio):
        settings = run.space.settings(trial.params)
        network = f"{'frozen' if settings.frozen_backbone else 'fine-tuned'} {settings.backbone}"
        image_size = run.space.data.with_image_size_of(settings).image_size
        training = f"{settings.model} on {network} at {image_size} px"
        label = "Then:" if index == 0 else ""
        say(f"{label:10}{training}: {duration(3600 * hours)} of one worker")
    say(
        f"Disk:     about {_bytes_text(guess.run_bytes)} for the run, and "
        f"{_bytes_text(guess.cache_bytes)} of cache on each node"
    )


def print_ending(run: Run, mlflow_page: str | None) -> None:
    """Print why a search ended early if it did, where its results are, and what to do next.

    Args:
        run: The search, which has ended.
        mlflow_page: The path of its page on an MLflow server, or None if it was not logged.
    """
    _print_why_unspent(run)
    model = SearchResult(run).final_model
    contents = f" is the model to use: {describe_members(run, model)}" if model else ""
    say(f"\nModel:    {run.folder / 'best'}{contents}")
    say(f"Report:   {run.folder / 'report.html'}")
    if mlflow_page:
        say(f"MLflow:   {_mlflow_address()}/{mlflow_page}")
    if not SearchResult(run).test:
        command = shlex.join(["protoprop", "test", str(run.folder)])
        say(f"Next:     when you have finished searching, {command}")
    say(*demo_notices(run))


def _print_data(run: Run, dataset: Dataset) -> None:
    vocabulary = dataset.vocabulary
    seen_pairs = vocabulary.seen.sum()
    unseen_pairs = len(vocabulary.seen) - seen_pairs
    say(
        f"Data:     {dataset.name} ({run.fingerprint}): {len(vocabulary.attributes)} attributes, "
        f"{len(vocabulary.objects)} objects, {seen_pairs:,} seen and {unseen_pairs:,} unseen "
        f"pairs; {len(dataset.train):,} training and {len(dataset.val):,} validation images"
    )
    if not vocabulary.column_sizes:  # The data has only one attribute column.
        return
    say(f"Columns:  {', '.join(vocabulary.column_sizes)}. {describe_unseen_pairs(dataset)}")
    if run.space.validation.folds:
        fold_vocabulary = pair_fold(dataset, 0).vocabulary
        hidden_pairs = seen_pairs - fold_vocabulary.seen.sum()
        lost_images = fold_vocabulary.has_unseen(dataset.train.labels).sum()
        say(
            f"Folds:    the first hides {hidden_pairs:,} more pairs, which costs {lost_images:,} "
            "training images"
        )


def _describe_recipe(space: Space) -> str:
    """Return the default configuration's backbone, image size and precision."""
    settings = space.settings(space.default_params())
    network = f"frozen {settings.backbone}" if settings.frozen_backbone else settings.backbone
    image_size = space.data.with_image_size_of(settings).image_size
    precision = "bfloat16" if settings.precision == "bfloat16" else "float32"
    return f"{network} at {image_size} px, in {precision}"


def _describe_method(space: Space, rungs: tuple[float, ...]) -> str:
    sampler = _SAMPLER_NAMES.get(space.sampler, f"the sampler {space.sampler}")
    text = f"Maximising validation {metric_name(space.metric.key)} with {sampler}"
    if space.run_cap != MOST_TRIALS or space.max_hours:
        text += f", in up to {counted(space.run_cap, 'trial')}"
    if space.max_hours:
        text += f" or {space.max_hours:g} hours"
    if not rungs or not any(settings.takes_steps for settings in space.variants(["model"])):
        return f"{text}. No trial is stopped early."
    return f"{text}. Weak trials stop at epoch {', '.join(f'{rung:g}' for rung in rungs)}."


def _print_parameters(space: Space, in_full: bool) -> None:
    if in_full:
        fixed = {
            parameter.name: space.prior(parameter.name)
            for parameter in space.parameters.values()
            if parameter.fixed
        }
        say(f"Fixed:    {assignments(fixed, ' ') or 'the defaults'}")
        for index, parameter in enumerate(space.searched):
            label = "Searched:" if index == 0 else ""
            default = value_text(space.prior(parameter.name))
            say(f"{label:10}{parameter.name}: {describe_domain(parameter)} (default {default})")
    elif space.searched:
        names = ", ".join(parameter.name for parameter in space.searched)
        say(f"Searched: {names} (--dry-run lists their ranges)")
    if space.ignored:
        names = ", ".join(parameter.name for parameter in space.ignored)
        say(f"Ignored:  {names}: not read by the model")


def _fine_tuning_notes(space: Space) -> Iterator[str]:
    """Yield a note if the space fine-tunes the backbone, but some of its methods never do."""
    if space.settings(space.default_params()).frozen_backbone:
        return
    frozen = {settings.model for settings in space.variants(["model"]) if settings.frozen_backbone}
    if frozen:
        yield f"the backbone is tuned, except by {', '.join(sorted(frozen))}, which never tunes one"


def _describe_budget(run: Run) -> str:
    """Return how a new search plans to divide its budget."""
    budget = run.space.budget
    if isinstance(budget, str):
        return f"{budget} of wall time, divided as the trainings show their speed"
    plan = forecast_search(run, count_configurations(run.space, run.space.run_cap))
    rung_sizes = plan.rung_sizes
    final = plan.final
    parts = ["1 for the default configuration"]
    if plan.portfolio:
        parts.append(f"{len(plan.portfolio)} of the portfolio")
    if rung_sizes[0]:
        trials = counted(rung_sizes[0], "trial")
        parts.append(f"about {trials}, {rung_sizes[-1]} of them to the end")
    seeds_by_purpose = {
        "the final selection": final.selection_seeds,
        "the winner": final.winner_seeds,
        "the default": final.default_seeds,
    }
    fresh_seeds = [f"{count} for {purpose}" for purpose, count in seeds_by_purpose.items() if count]
    if fresh_seeds:
        parts.append(f"then fresh seeds, {', '.join(fresh_seeds)}")
    if final.folds:
        parts.append(f"{counted(final.folds, 'fold')} for the calibration")
    total = f"{budget:g}" if budget else f"none; about {plan.total:.0f}"
    return f"{total} full trainings: {'; '.join(parts)}"


def _bytes_text(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _print_why_unspent(run: Run) -> None:
    """Print why the search ended, if it left a training of its budget or a trial of its cap."""
    space = run.space
    trial_count = sum(trial.origin is None for trial in run.search_trials)
    reason = run.stop_reason or "every configuration has been tried"
    if space.budget is None and trial_count < space.run_cap:
        say(f"\nThe search ended after {counted(trial_count, 'trial')}: {reason}.")
    if isinstance(space.budget, float) and space.budget - cost(run).spent >= 1:
        default_won = run.decision is not None and run.decision.winner == 0
        spared_default_seeds = default_won and plan_finalists(space, space.budget).default_seeds > 0
        if trial_count >= space.run_cap:
            reason = f"run_cap allows {space.run_cap} trials"
        elif spared_default_seeds and not run.stop_reason:
            reason = "the default configuration won, so it needs no seeds beside the winner's"
        say(f"\nThe search ended with {describe_spending(run)}: {reason}.")


def _mlflow_address() -> str:
    """Return the MLflow server's URL or, for a local store, how to start a server and its URL."""
    from search.tracking import tracking_uri

    uri = redact(tracking_uri()).rstrip("/")
    if uri.startswith("http"):
        return uri
    command = "MLFLOW_ALLOW_FILE_STORE=true mlflow ui" if uri.startswith("file:") else "mlflow ui"
    store_folder = default_runs_folder().parent
    if os.environ.get("MLFLOW_TRACKING_URI"):
        command += f" --backend-store-uri {shlex.quote(uri)}"
    elif store_folder.is_absolute():
        command += f" in {store_folder}"
    return f"run {command}, then open http://127.0.0.1:5000"
