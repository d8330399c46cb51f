"""Detectors, segmenters and regressors: find their outputs, and decode each layout to one canonical form."""
