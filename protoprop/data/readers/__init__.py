"""Readers that turn a data set's files into rows of labels.

`layouts.read_labels` is the entry point. It detects the layout, and calls its reader:
`labels_table`, `folders`, `aoclevr` or `natural`. The other modules serve those readers.
"""
