"""Confidence intervals, hypothesis tests and scores, computed from NumPy arrays."""
