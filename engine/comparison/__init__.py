"""Comparing runs, and judging gates."""
