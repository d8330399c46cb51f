"""Concept extraction: regions, and ACE's clusters of segments. Importing their modules registers them."""

from . import ace, regions

__all__ = ["ace", "regions"]
