"""Input loading: images, labels, concept hierarchies and ground-truth annotations."""
