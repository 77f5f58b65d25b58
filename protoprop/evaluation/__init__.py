"""Turns a model's scores into metrics, calibrated probabilities and ensembles.

An image is called seen or unseen as its true pair is. With several attribute columns, each column
has pairs of its own, and is scored and calibrated by itself. Accuracies, harmonic means (HM) and
areas under the curve (AUC) are fractions from 0 to 1, and never percentages.
"""
