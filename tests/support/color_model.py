"""A classifier of colored squares with fixed weights and known neuron selectivity, and scenes for it."""

import numpy as np
from support.graphs import parse_model, save_model

from conceptrt.engine import Model

COLORS = {"red": (250, 10, 10), "yellow": (250, 250, 10), "blue": (10, 10, 250)}
HIERARCHY = {"warm": ["red", "yellow"]}
RED, YELLOW, BLUE, WARM, CONSTANT = 0, 1, 2, 3, 4  # neurons of the layer `features`; the rest detect texture


def build_color_model(directory, activation="Relu", **options):
    """Return a model with the layers `features` (4 × 4 receptive field) and `scores`, then a linear head."""
    rng = np.random.default_rng(0)
    kernels = rng.normal(0, 0.2, (12, 3, 4, 4))
    kernels -= kernels.mean(axis=(2, 3), keepdims=True)
    color_weights = np.array([[1, -1, -1], [1, 1, -3], [-1, -1, 1], [1, 0, -1], [0, 0, 0]])
    kernels[:5] = color_weights[:, :, None, None] / 16
    bias = np.array([0, -1, 0, -0.2, 1, *[0.1] * 7])
    text = f"""colors (float[N,3,32,32] x) => (float[N,3] y) {{
        cells = Conv<strides=[4,4]>(x, kernels, bias)
        features = {activation}(cells)
        mixed = Conv(features, selection, threshold)
        scores = {activation}(mixed)
        pooled = GlobalAveragePool(scores)
        flat = Flatten(pooled)
        y = Gemm(flat, head)
    }}"""
    weights = {
        "kernels": kernels,
        "bias": bias,
        "selection": np.eye(3, 12)[:, :, None, None],
        "threshold": np.full(3, -0.2),
        "head": 50 * np.eye(3),
    }
    graph = parse_model(text, **{name: value.astype(np.float32) for name, value in weights.items()})
    return Model(save_model(graph, directory), device="cpu", scale="1/255", labels=list(COLORS), **options)


def draw_color_scene(rng, color, size=(32, 32), box=None):
    """Return gray noise with one square of `color`, and the square's (left, top, right, bottom)."""
    pixels = rng.integers(90, 165, (*size, 3), np.uint8)
    if box is None:
        left, top = rng.integers(0, 20, 2).tolist()
        box = left, top, left + 12, top + 12
    pixels[box[1] : box[3], box[0] : box[2]] = COLORS[color]
    return pixels, box


def draw_labeled_color_scenes(scenes_per_class=12, seed=0):
    rng = np.random.default_rng(seed)
    return [(draw_color_scene(rng, color)[0], color) for color in COLORS for _ in range(scenes_per_class)]
