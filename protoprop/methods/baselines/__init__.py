"""The other built-in methods, with a module for each. docs/baselines.md describes them.

To add one, follow "Adding a baseline" in docs/development.md. `compcos.py` is the
shortest example that has a setting of its own. All these classes take the arguments of `Model`.
"""
