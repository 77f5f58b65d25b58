"""The actions that a phase can ask for.

`apply` changes only the records in memory. The coordinator then commits the change to the journal,
and only after that does it start a worker or delete a file.
"""

import time
from dataclasses import dataclass

from search.state.records import Decision, Run, Trial


@dataclass(frozen=True)
class Add:
    """Adds a trial to the run.

    Args:
        trial: The new trial. If it is pending, it is trained next.
    """

    trial: Trial

    def apply(self, run: Run) -> None:
        """Give the trial the next number, and append it to the run's trials.

        Args:
            run: The run to change.
        """
        self.trial.number = len(run.trials)
        # Trial 0 is not charged for its start, so that a budget of 1 pays for it exactly.
        self.trial.starts = 1 if self.trial.number > 0 else 0
        run.trials.append(self.trial)


@dataclass(frozen=True)
class Continue:
    """Trains a paused or pruned trial further, as in a promotion.

    Args:
        trial: The trial. If it has no checkpoint, it is trained again from the start.
        until: The epoch of the rung at which it is to pause, or None to train it to its end.
    """

    trial: Trial
    until: float | None

    def apply(self, run: Run) -> None:
        """Make the trial pending, and charge it for the start and for any epochs that it repeats.

        Args:
            run: The run that has the trial.
        """
        trial = self.trial
        if trial.origin:
            # A warm start carried it over for free, and now this run pays for all of its training.
            trial.origin = None
            trial.starts = 0
            trial.repeated = 0.0
        elif trial.checkpoint is None:
            trial.repeated += trial.epochs
        trial.state = "pending"
        trial.until = self.until
        trial.ended = None
        trial.starts += 1


@dataclass(frozen=True)
class Prune:
    """Ends a paused trial.

    Args:
        trial: The trial. It keeps its evaluations, and can still be promoted later.
    """

    trial: Trial

    def apply(self, run: Run) -> None:
        """Mark the trial as pruned, and drop the pointer to its checkpoint.

        Args:
            run: The run that has the trial.
        """
        self.trial.state = "pruned"
        self.trial.ended = time.time()
        self.trial.checkpoint = None


@dataclass(frozen=True)
class Decide:
    """Names the winner, or reopens the search.

    Args:
        decision: The choice of the winner, or None to withdraw it so that the search goes on.
    """

    decision: Decision | None

    def apply(self, run: Run) -> None:
        """Replace the run's decision.

        Args:
            run: The run to change.
        """
        run.decision = self.decision


Action = Add | Continue | Prune | Decide
