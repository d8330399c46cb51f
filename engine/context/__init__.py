"""What the steps of one run share: its seed, progress, timing, images and result."""
