"""Naming of concepts and neurons with an image–text model."""
