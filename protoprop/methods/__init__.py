"""The learning methods, each of which embeds an image, scores the pairs and defines its losses.

Start with `base.Model`, which every method subclasses. `protoprop/` holds the paper's method,
`baselines/` the other built-in ones, and `plugins/` loads a user's own.

Tensor shapes in this package use these names:

- `pairs`: the attribute-object pairs of one world. If the data has several attribute columns, all
  the pairs of the first column come first, then those of the second, and so on.
- `primitives`: all the attributes, followed by all the objects.
- `classes`: the attributes of one column, or the objects, or the pairs, as the function says.
"""
