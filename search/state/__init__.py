"""The stored state of a run, and what is derived from it. It imports neither torch nor Ray.

A run is one search and its folder. Its state is kept in two places:

- The journal (`journal`) is an SQLite file with the records that `records` defines: the run, its
  trials, their evaluations, its launches and its tests. It is the only source of truth.
- The checkpoint store (`store`) has the large files that those records point at.

The standings (`ranking`, `result`), the budget spent (`cost`) and `summary.json` (`summary`) are
computed from the records whenever they are needed. So is the next trial; see `search.strategy`.
`search.engine` explains how these are written so that a killed search resumes.
"""
