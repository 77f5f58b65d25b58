"""The space file, which says what to search, how, and on which data.

`load_space` reads one into a `Space`, whose docstring describes each key.
"""

from search.space.loading import load_space
from search.space.parameters import Parameter, Params, Value
from search.space.schema import Space

__all__ = ["Parameter", "Params", "Space", "Value", "load_space"]
