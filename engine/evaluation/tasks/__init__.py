"""One evaluator for each task other than single-label classification."""
