"""Locating concepts in images, and scoring that against ground truth."""
