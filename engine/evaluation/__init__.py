"""Where a model fails: performance, error slices, rare concepts and accuracy by group."""
