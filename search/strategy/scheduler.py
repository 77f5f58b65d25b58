"""What a search does next: sample and promote, race, then measure the winner.

Every choice is a function of the run as its journal has it. A budget, `run_cap` and `max_hours`
are limits on it; without a budget, money is infinite.
"""

import json
import math
from collections.abc import Sequence
from typing import Protocol

from search.space import Params
from search.space.grid import size
from search.state.cost import START, allowance, committed, full_epochs, price, seconds_left
from search.state.ranking import leaderboard, missing_seeds, next_seed, raced
from search.state.records import Decision, Run, Trial
from search.strategy.promotion import Ladder, Move
from search.strategy.quotas import FINAL_SHARE, Final, plan_final
from search.strategy.race import field, race
from search.strategy.sampling.proposer import Proposer

# A higher budget reopens a decided search if it leaves this many trainings.
_LEAST_EXTENSION = 0.5


class Ledger(Protocol):
    """Makes the scheduler's choices last, each before it takes effect."""

    def add(self, trial: Trial) -> None:
        """Appends it to the run's trials."""

    def save(self, trial: Trial) -> None: ...

    def prune(self, trial: Trial) -> None:
        """Ends a paused trial, and deletes its checkpoint."""

    def save_run(self) -> None: ...


class Scheduler:
    """among: the only configurations that may be tried, where the space has others."""

    def __init__(self, run: Run, ledger: Ledger, among: Sequence[Params] = ()) -> None:
        self._run, self._ledger, self._space = run, ledger, run.space
        self._proposer, self._ladder = Proposer(run.space, run.rungs, among), Ladder(run)
        self._size = len(among) or size(run.space, run.space.run_cap + len(run.trials))
        self._unlimited = run.space.budget is None
        if run.decision and self._is_extended(run.decision):
            run.decision = None
            ledger.save_run()

    def next(self) -> Trial | None:
        """A trial that is now pending; None if there is none, or none until others have ended."""
        run = self._run
        if not run.trials:
            return self._make(Move(None, None))
        if run.decision is None:
            if trial := self._search():
                return trial
            # The only configuration has won already, and its seeds need not wait for it.
            certain = self._unlimited and len(run.search_trials) == 1 and not self._room()
            if certain and not self._space.validation.folds:
                self._decide(run.trials[0], self._final())
            elif any(trial.active for trial in run.search_trials):
                return self._meanwhile()
        for trial in run.trials:  # after the decision too, as a trial may be trained again
            if trial.state == "paused":
                self._ledger.prune(trial)
        if run.decision is None and (trial := self._race()):
            return trial
        for source, seed in missing_seeds(run):
            params = run.trials[source].params
            return self._add(Trial(len(run.trials), params, seed, source, held_out=True))
        return None

    def _is_extended(self, decision: Decision) -> bool:
        was, now = json.loads(decision.terms or "{}"), json.loads(self._run.terms)
        if not self._unlimited:
            return was != now and self._left() >= _LEAST_EXTENSION
        # Another `run_cap` counts only if it leaves room for a trial.
        changed = was | {"run_cap": now["run_cap"]} != now
        return changed or (self._room() > 0 and not self._run.out_of_hours)

    def _search(self) -> Trial | None:
        run = self._run
        if run.out_of_hours:
            return None
        if not self._unlimited and allowance(run) is None:  # no training has shown its speed yet
            cheap = run.rungs or not any(trial.active for trial in run.trials)
            go = cheap and self._room() and (seconds_left(run) or 0) > 0
            return self._make(Move(None, min(run.rungs, default=None))) if go else None
        outlook = self._ladder.look(self._search_money(), self._room())
        for trial in outlook.idle:
            if not (outlook.move and outlook.move.trial is trial):
                self._ledger.prune(trial)
        return self._make(outlook.move) if outlook.move else None

    def _make(self, move: Move) -> Trial | None:
        run, trial = self._run, move.trial
        if trial is None:
            if (trial := self._proposer.propose(run.search_trials)) is None:
                self._size = 0
                return self._search()
            trial.number, trial.until = len(run.trials), move.until
            return self._add(trial)
        if trial.origin:  # it was free, and is now trained from its start at this run's cost
            trial.origin, trial.starts, trial.repeated = None, 0, 0.0
        elif trial.checkpoint is None:
            trial.repeated += trial.epochs
        trial.state, trial.until, trial.ended = "pending", move.until, None
        trial.starts += 1
        self._ledger.save(trial)
        return trial

    def _race(self) -> Trial | None:
        """The race's next training. If it needs no more, this decides the winner."""
        run, final, each = self._run, self._final(), self._seed_price()
        money, size = self._left() - self._seeds_owed(final) * each, final.race
        if not self._unlimited:  # it takes what the search has left
            sizes = range(int((money + self._raced(run.search_trials)) / each + 1e-9), 0, -1)
            # After an extension, the seeds of those who have left the field buy nothing.
            fits = (n for n in sizes if n * each <= money + self._raced(field(run, n)) + 1e-9)
            size = next(fits, 0)
        left, missing = race(run, size if final.winner else 0, money)
        if missing:
            source, taken = missing[0], {trial.fold for trial in raced(run, missing[0])}
            trial = Trial(
                len(run.trials), source.params, next_seed(run, source.number), source.number
            )
            if self._space.validation.folds:
                trial.fold = min(set(range(len(taken) + 1)) - taken)
            return self._add(trial)
        if any(trial.active and not trial.held_out for trial in run.trials):
            return self._meanwhile()
        if left:
            self._decide(left[0], final, next((t.number for t in left if t.number), None))
        return None

    def _meanwhile(self) -> Trial | None:
        """For a worker that would wait: a seed of the priors, which is needed whoever wins."""
        run, first, final = self._run, self._run.trials[0], self._final()
        if first.state != "complete" or self._seeds_owed(final) == final.winner:
            return None
        seed = next_seed(run, 0)
        return self._add(Trial(len(run.trials), first.params, seed, 0, held_out=True))

    def _decide(self, winner: Trial, final: Final, challenger: int | None = None) -> None:
        """The winner's seeds come first. What the priors' then leave over goes to it too."""
        run, left = self._run, self._left() + 1e-9
        held, unopposed = [t.source for t in run.trials if t.held_out], len(run.search_trials) == 1

        def buy(count: int, each: float) -> int:
            nonlocal left
            count = int(max(min(count, left / each), 0))
            left -= count * each
            return count

        seeds, priors, each = held.count(winner.number), held.count(0), price(winner, self._space)
        seeds += buy(final.winner - unopposed - seeds, each)
        if winner.number and run.trials[0].state != "failed":
            priors += buy(final.priors - priors, 1 + START)
        if final.winner and run.space.finalists.seeds == "auto" and not self._unlimited:
            seeds += buy(2 * final.winner + 1 - seeds, each)
        run.decision = Decision(run.terms, winner.number, seeds, priors, unopposed, challenger)
        self._ledger.save_run()

    def _add(self, trial: Trial) -> Trial:
        trial.starts = int(trial.number > 0)
        self._ledger.add(trial)
        return trial

    def _allowance(self) -> float:
        """Where `max_hours` has cut the search short, the final shrinks in proportion."""
        run, whole = self._run, allowance(self._run) or 0
        if self._unlimited:
            return math.inf
        if not run.out_of_hours:
            return whole
        spent = committed(run.search_trials, self._space)
        cut = whole - spent - plan_final(run.space, whole).total * self._seed_price() >= 1
        share = FINAL_SHARE * (2 if self._space.validation.folds else 1)
        return min(whole, spent / (1 - share)) if cut else whole

    def _final(self) -> Final:
        return plan_final(self._run.space, self._allowance())

    def _seed_price(self) -> float:
        """Of a fresh seed. Where `epochs` is searched, that of the longest likely winner."""
        run, space = self._run, self._space
        lengths = {space.epochs(trial.params) for trial in run.trials}
        likely = [trial for trial in run.trials if trial.state == "complete"]
        likely += leaderboard(run)[:1] if lengths != {full_epochs(space)} else []
        return max((price(trial, space) for trial in likely), default=1 + START)

    def _left(self) -> float:
        return self._allowance() - committed(self._run.trials, self._space)

    def _raced(self, leaders: Sequence[Trial]) -> float:
        """What their seeds in the race have cost."""
        numbers = {trial.number for trial in leaders}
        seeds = [t for t in self._run.trials if t.source in numbers and not t.held_out]
        return committed(seeds, self._space)

    def _seeds_owed(self, final: Final) -> int:
        """The winner may be a new one, but the priors keep their seeds through an extension."""
        have = sum(trial.held_out and trial.source == 0 for trial in self._run.trials)
        return final.winner + max(final.priors - have, 0)

    def _search_money(self) -> float:
        run, final, each = self._run, self._final(), self._seed_price()
        begun = len(run.trials) > len(run.search_trials)
        raced = self._raced(field(run, final.race)) if begun else 0
        return self._left() - max(final.race * each - raced, 0) - self._seeds_owed(final) * each

    def _room(self) -> int:
        trials = self._run.search_trials
        own = sum(trial.origin is None for trial in trials)
        return max(0, min(self._size - len(trials), self._run.space.run_cap - own))
