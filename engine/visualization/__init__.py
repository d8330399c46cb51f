"""Drawing thumbnails, outlines and heatmaps."""
