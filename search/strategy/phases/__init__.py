"""The phases of a search, in the order in which they get a free worker."""
