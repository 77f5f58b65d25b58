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
`max_hours` is the example to follow; look for the uses of `Run.out_of_hours`.

1. Write the rule as a function of the `Run`, such as "no better score in the last 20 search
   trials". A counter in memory would be lost on a resume. The phases are still asked during the
   final selection, so the rule should stay true then: read `Run.search_trials`, not all trials.
2. Return no actions from `SamplingPhase.next_actions` once it holds, and from
   `PortfolioPhase.next_actions` if it should end the portfolio too.
3. Check it in `Scheduler._is_extended`. Otherwise each launch reopens a search without a budget
   that has room for more trials.
4. The final selection may spend whatever budget the search leaves. To save that instead, reduce
   `Budget.total`, as is done for `max_hours`.
5. To give it a key in the space file, add a field to `search.space.Space` whose default turns it
   off. If a user may change it on a resume, add it to `_CHANGEABLE_KEYS` in
   `search.workflows.resume`, and to `Run.terms`. Leave it out of those terms while it is off, or a
   search that was decided without it looks extended.
6. Name the new reason where `search.terminal.plan` says why a search ended early.
"""
