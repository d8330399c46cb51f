"""Synthetic scenes and a small model that learned a shortcut."""
