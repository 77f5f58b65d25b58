"""`--warm-start`: carrying an old search's results into a new one.

A result is adopted, and never trained again, where the new search would have got the same one:
same data, seed and metric, and a configuration inside the new space. Other results are not
comparable, so the best of their configurations are merely trained first.
"""

from dataclasses import replace
from pathlib import Path

from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.training.named_files import changed_files
from search.space import Params
from search.state.cost import was_cut_short
from search.state.journal import read_run
from search.state.ranking import leaderboard, score
from search.state.records import Role, Run, StoredFile, Trial
from search.state.store import DamagedFileError, open_store
from search.strategy.pricing import Pricing

_RETRAINED = 3


def read_source(folder: Path) -> Run:
    old = read_run(folder)
    if old.kind != "search":
        raise InputError(f"--warm-start {folder}: it is an {old.kind}. Give a search's folder.")
    return old


def warm_start(run: Run, old: Run) -> str:
    """Fills the new `run` with its first trials, and says what was carried over."""
    space = run.space
    if run.fingerprint == old.fingerprint:
        run.earlier_test_uses = old.test_uses
    adopted = _adoptable(run, old) if _comparable(run, old) else []
    priors = space.default_params()
    # Trial 0 is the priors, trained to the end.
    baseline = next((t for t in adopted if t.params == priors and t.state == "complete"), None)
    run.trials = [baseline or Trial(0, priors, space.seed)]
    run.trials += [trial for trial in adopted if trial.params != priors]
    _copy_models(run, old)

    known = len(run.trials)
    affordable = int(space.budget / 3) if isinstance(space.budget, float) else _RETRAINED
    room = min(_RETRAINED, affordable, space.run_cap - (baseline is None))
    for leader in leaderboard(old)[:room]:
        params = space.nearest(old.space.unlisted | leader.params)
        if all(trial.params != params for trial in run.trials):
            until = max(run.rungs, default=None)
            trial = Trial(0, params, space.seed, until=until if space.takes_steps(params) else None)
            run.trials.append(Pricing(run).priced(trial))
    for number, trial in enumerate(run.trials):
        trial.number = number
    results, again = sum(t.origin is not None for t in run.trials), len(run.trials) - known
    seeds = _adopt_finalists(run, old)
    return (
        f"Warm start from {old.folder}: {results} results "
        + (f"and {seeds} finalists' seeds " if seeds else "")
        + f"carried over, and {again} of its best to be trained again."
    )


def _adopt_finalists(run: Run, old: Run) -> int:
    """Adds the trained seeds of the adopted configurations, and returns how many."""
    space, count = run.space, len(run.trials)
    sources = {_training(run, trial.params): trial for trial in run.trials if trial.origin}
    for seed in old.trials if space.finalists.top else ():
        source = sources.get(_training(old, seed.params))
        if not seed.is_finalist or source is None or seed.state != "complete":
            continue
        seed = replace(seed, number=len(run.trials), params=source.params, source=source.number)
        seed.origin, seed.model = seed.origin or old.id, _copied(seed.model, run, old)
        seed.scores = _copied(seed.scores, run, old)
        if seed.files or seed.role == Role.SELECTION:  # which is never tested
            run.trials.append(seed)
    return len(run.trials) - count


def _training(run: Run, params: Params) -> Settings:
    """Less what acts only on a trained model."""
    settings = run.space.settings(params)
    return replace(settings, feasibility=settings.defaults()["feasibility"])


def _copied(model: StoredFile | None, run: Run, old: Run) -> StoredFile | None:
    try:
        return model and open_store(run).put(model.name, open_store(old).get(model))
    except DamagedFileError:
        return None


def _comparable(run: Run, old: Run) -> bool:
    def terms(of: Run) -> tuple[object, ...]:
        space = of.space
        data = space.data
        framing = data.image_size, data.decode_size, data.crop, data.white, data.label_phrases
        return of.fingerprint, framing, space.seed, space.metric, space.plugins

    return terms(run) == terms(old) and not changed_files(old.digests, run.digests)


def _adoptable(run: Run, old: Run) -> list[Trial]:
    # Under other rungs, a trial that was stopped early might not have been.
    final = (
        ("complete", "diverged", "pruned") if run.rungs == old.rungs else ("complete", "diverged")
    )
    adopted = []
    for trial in old.search_trials:
        params = run.space.nearest(old.space.unlisted | trial.params)
        same = _training(run, params) == _training(old, trial.params)
        if same and trial.state in final and not was_cut_short(trial, old.space):
            # One that was stopped can still be promoted from its rung.
            until = trial.epochs if trial.state == "pruned" else None
            if trial.state == "diverged":
                until = next((rung for rung in run.rungs if rung > trial.epochs), None)
            origin = trial.origin or old.id
            adopted.append(replace(trial, params=params, origin=origin, until=until, entry=None))
    return adopted


def _copy_models(run: Run, old: Run) -> None:
    """Weights come along. Where a leader's or the priors' are gone, it is trained again."""
    for holder in old, run:
        with open_store(holder).checking() as store:
            store.names()  # refuses one that is out of reach
    ranked = sorted(run.trials, key=lambda trial: score(trial, run.metric), reverse=True)
    leaders = [trial for trial in ranked if trial.state in ("complete", "pruned")]
    needed = {id(trial) for trial in [run.trials[0], *leaders[:1]]}
    for index, trial in enumerate(run.trials):
        trial.model, trial.scores = _copied(trial.model, run, old), _copied(trial.scores, run, old)
        if trial.model is None and id(trial) in needed:
            run.trials[index] = replace(trial.restarted(), origin=None)
