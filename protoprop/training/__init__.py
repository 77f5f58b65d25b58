"""Train one configuration: the loop, the optimizer, the files that it reads and its cost."""
