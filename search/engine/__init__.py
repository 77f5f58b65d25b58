"""The engine trains a search's trials, and journals each decision before it takes effect.

**The parts.** The driver is the process that runs the command, and a launch is one start of that
command on a run folder. On the driver, the `Coordinator` asks the scheduler (`search.strategy`)
what to train, and hands out a `Job` for each trial. An executor gets the jobs trained: `tune` on
Ray's workers, or `inline` in the driver itself. Each of those two modules has one public function,
`execute`. Wherever a job runs, a `TrialRunner` trains it from one validation to the next, and
answers each step with a `StepReport`, which the coordinator writes to the journal.

**The life of a trial.** The scheduler adds it as `pending`, and it is `running` once a worker has
its job. At a rung it stores a checkpoint, gives up its worker and is `paused`, until the scheduler
either promotes it, which makes it `pending` again, or ends it as `pruned`. Otherwise it ends as
`complete`, `diverged` or `failed`.

**What survives a kill.** Only the journal and the checkpoint store hold state. The scheduler and
the sampler decide from the journal's records alone, and Ray Tune and MLflow are trusted with none.
Each step is made durable in this order, so that the driver may be killed at any moment:

1. The worker writes any checkpoint or weights to the store, under a new name.
2. The coordinator commits the evaluation and the names of those files in one transaction.
3. Only then does it delete the files that they replace.

A kill thus leaves at worst a file that the journal does not name, and never a name without a file.

**How a killed search resumes.** The user runs the same command again. Every launch takes these
steps, and a new search only has an empty journal.

1. `search.workflows.resume` locks the run folder, reads the journal, and checks that the space and
   the data are still the same. `search.workflows.launch` then builds a `Coordinator`.
2. The coordinator queues every trial that the journal has as `pending` or `running`, and deletes
   the files that the journal does not name. Paused and ended trials stay as they are.
3. `Coordinator.next_job` gives each queued trial a job with its seed, its latest checkpoint, and
   the number of evaluations that the journal has of it.
4. The `TrialRunner` restores the checkpoint, or starts from the seed if there is none or it is
   damaged. A checkpoint is not stored at every validation, so it may be behind the journal. The
   runner trains through the difference without validating, and no evaluation is recorded twice.
5. Once the queue is empty, the coordinator asks the scheduler for more. That sees the same records
   as it would have seen without the kill. A budget in trainings does not count the repeated work.
   One in wall time counts each launch up to its last sign of life, and not the time in between.
6. `search.tracking` finds the search's MLflow runs by the run's id, and adds what they lack.

A trial whose worker dies, and one that is promoted from a rung, go through steps 3 and 4 too.
docs/searching.md says when the result is exactly that of an uninterrupted search.
"""
