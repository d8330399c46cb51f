"""TCAV: concept activation vectors (CAVs) and their permutation test against random concepts."""
