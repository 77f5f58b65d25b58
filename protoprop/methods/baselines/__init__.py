"""The other built-in methods, with a module for each. docs/baselines.md describes them.

To add one, follow the steps at the top of `protoprop/settings/methods.py`. `compcos.py` is the
shortest example that has a setting of its own. All these classes take the arguments of `Model`.
"""
