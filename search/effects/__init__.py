"""The effect of each searched setting on the score, from trials of unequal lengths.

`estimate_effects` fits the Gaussian process in `model` to a run's learning curves.
docs/search-method.md describes the model, and docs/performance.md gives its accuracy.
"""

from search.effects.estimation import Effect, Effects, estimate_effects

__all__ = ["Effect", "Effects", "estimate_effects"]
