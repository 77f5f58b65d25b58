"""Replay searches on recorded learning curves, to compare tuners without training anything."""
