"""What each searched setting does to the score, from trials that trained for unequal lengths.

docs/search-method.md describes the model, and how well it agrees with full-length trainings.
"""

from search.effects.estimation import Effect, Effects, estimate_effects

__all__ = ["Effect", "Effects", "estimate_effects"]
