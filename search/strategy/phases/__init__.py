"""The phases of a search. The docstring of `search.strategy` lists them in their order.

A phase is a subclass of `base.Phase`, and the `Scheduler` has the list of those that it asks.
Phases overlap in time: a later one gets a free worker whenever all the earlier ones have nothing to
do for it.
"""
