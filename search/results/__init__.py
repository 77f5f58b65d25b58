"""This package turns a finished search into its final model, its test and its tables."""
