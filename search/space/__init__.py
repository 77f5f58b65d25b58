"""The space file: what to search, how, and on which data. docs/spaces.md describes each key."""

from search.space.loading import load_space
from search.space.parameters import Parameter, Params, Value
from search.space.schema import Space

__all__ = ["Parameter", "Params", "Space", "Value", "load_space"]
