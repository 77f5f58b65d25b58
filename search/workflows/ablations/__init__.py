"""Ablations train fixed configurations over seeds, for the paper's Tables 2 and 3 and Figure 4.

The table of baselines is made in the same way.
"""
