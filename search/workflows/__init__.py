"""This package holds what each command does, from checked input to files on disk."""
