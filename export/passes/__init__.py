"""Graph passes, one per module. `normalize_classifier` runs those that produce the canonical form."""
