"""HINT: attribution of concepts to neurons, and localization of concepts in images."""
