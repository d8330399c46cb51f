"""Refitting a model's last layer on balanced groups and counterfactual images, and validating the result."""
