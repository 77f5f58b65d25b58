"""What a phase of the search can ask for. The coordinator journals each before it takes effect."""

import time
from dataclasses import dataclass

from search.state.records import Decision, Run, Trial


@dataclass(frozen=True)
class Add:
    """Adds a trial to the run. It is trained next, if it is pending."""

    trial: Trial

    def apply(self, run: Run) -> None:
        """Change the run's records."""
        self.trial.number = len(run.trials)
        self.trial.starts = int(self.trial.number > 0)
        run.trials.append(self.trial)


@dataclass(frozen=True)
class Resume:
    """Trains a stopped trial further: up to the rung `until`, or to its end if that is None."""

    trial: Trial
    until: float | None

    def apply(self, run: Run) -> None:
        """Change the run's records."""
        trial = self.trial
        if trial.origin:  # it was free, and is now trained from its start at this run's cost
            trial.origin, trial.starts, trial.repeated = None, 0, 0.0
        elif trial.checkpoint is None:
            trial.repeated += trial.epochs
        trial.state, trial.until, trial.ended = "pending", self.until, None
        trial.starts += 1


@dataclass(frozen=True)
class Prune:
    """Ends a paused trial, and lets go of its checkpoint."""

    trial: Trial

    def apply(self, run: Run) -> None:
        """Change the run's records."""
        self.trial.state, self.trial.ended, self.trial.checkpoint = "pruned", time.time(), None


@dataclass(frozen=True)
class Decide:
    """Names the winner or, with None, opens the search again."""

    decision: Decision | None

    def apply(self, run: Run) -> None:
        """Change the run's records."""
        run.decision = self.decision


Action = Add | Resume | Prune | Decide
