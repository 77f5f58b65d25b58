"""The decisions of a search: which configuration to train next, how far, and when to stop.

Nothing here trains or writes to disk. Whenever a worker is free, the coordinator in `search.engine`
asks `scheduler.Scheduler` for the next `actions`, applies them to the run, and journals them. The
scheduler asks its `phases` in order, and the first that has something to do decides:

1. `DefaultPhase` trains the default configuration, as trial 0.
2. `RequestedPhase` trains the configurations that `--try` asks for.
3. `PortfolioPhase` trains the configurations that the space lists.
4. `SamplingPhase` trains Optuna's proposals (`sampling`) as far as ASHA (`asha`) promotes them.
5. `SelectionPhase` trains the leaders on fresh seeds, and stores the winner in `Run.decision`.
6. `EvaluationPhase` then measures the winner on evaluation seeds and on pair folds.

`budget` says what may still be spent, `pricing` what a configuration costs, and `allocation` how
the budget is divided. `plan` forecasts all this for the terminal.

The current phase is not stored anywhere. Each answer is worked out from the run's records, which is
why a killed search resumes with a new scheduler and nothing else; `search.state` has the steps.

How a search ends
-----------------
No action stops a search. Instead, the first four phases return no more actions, because the budget
is spent, `run_cap` or `max_hours` is reached, or every configuration has been tried. Once the last
search trial has stopped training, `SelectionPhase` prunes the paused ones and chooses the winner.
The launch ends when no phase has an action and no trial is active. Only the deadline of a budget
in wall time, `Budget.is_past_deadline`, interrupts the trials that are under way.

Adding a rule that stops a search
---------------------------------
`max_hours` is the example to follow. The phases, the budget and the terminal all read
`Run.stop_reason`, so a rule needs these steps:

1. Return its reason from `Run.stop_reason`. It must be a function of the records, as a counter in
   memory would be lost on a resume. It must also stay true once the search has ended, so leave out
   the finalists and the trials of `Role.REQUESTED`, which come later.
2. Decide how it counts trials that are running, failed, carried over (`Trial.origin`) or paused.
   Most trials pause at an early rung, so compare scores at one rung (`curves.scores_by_rung`), or
   count complete trials only. Once the rule holds, promotions end too.
3. `Budget.total` then shrinks the finalists' share in proportion to what was spent, so a search
   that stops very early gets no evaluation seeds or folds. Change that to keep them.
4. To give it a key in the space file, add a field to `search.space.Space` whose default turns it
   off. Search for `max_hours` to find where else such a key belongs: the plan and its estimates,
   the keys that may change on a resume, and those that an ablation or a sweep drops. Leave it out
   of `Run.terms` while it is off, or a search that was decided without it looks extended. Do not
   add it to the names that a plug-in may not use, since stored plug-ins must still load.

Test it with made-up scores, as `test_stopping_anywhere_changes_no_decision` does in
tests/search/engine/test_coordinator.py.
"""
