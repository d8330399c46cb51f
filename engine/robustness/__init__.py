"""Sanity checks of saliency maps, and adversarial attacks."""
