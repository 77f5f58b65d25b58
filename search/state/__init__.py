"""The stored state of a run, and what is derived from it. It imports neither torch nor Ray.

A run is one search and its folder. Its state is kept in two places:

- The journal (`journal`) is an SQLite file with the records that `records` defines: the run, its
  trials, their evaluations, its launches and its tests. It is the only source of truth.
- The checkpoint store (`store`) has the large files that those records point at.

The standings (`ranking`, `result`), the budget spent (`cost`) and `summary.json` (`summary`) are
computed from the records whenever they are needed. So is the next trial; see `search.strategy`.

How a killed search resumes
---------------------------
Three rules leave the state consistent wherever the process dies:

- Each of the scheduler's actions is committed to the journal before a worker hears of it.
- An evaluation, the trial's new state and the pointers to its new files are one transaction.
- A file is written under a new name before its pointer is committed, and the file that it replaces
  is deleted afterwards.

So there is nothing to repair. Running the same command again starts a new launch, in these steps:

1. `search.workflows.resume` takes the run's lock, which the operating system released when the
   process died. It reads the journal, and checks that the space and the data are the same.
2. The coordinator (`search.engine.coordinator`) queues every trial that is still pending or
   running, and deletes the files in the store that no trial points at.
3. A worker restores such a trial from `Trial.checkpoint`, or starts it again if it has no intact
   one. It trains past the evaluations that the journal has already, without reporting them again.
   Training is seeded, so the trial reaches the same result, and the repeated work is not charged
   to a budget in trainings. Paused trials stay paused, and finished ones keep their results.
4. A new `search.strategy.scheduler.Scheduler` goes on from the records. It works out ASHA's rungs
   and rebuilds the Optuna study from the trials, so neither has a state of its own to restore.
"""
