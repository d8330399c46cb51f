"""The steps that the public functions are made of: labeling, checks, class analysis and checkpoints."""
