"""Comparison of points with k-means centroids on the device, for all restarts at once."""

import numpy as np

from ..device import Device
from ..threads import map_on_device
from ..verification import open_operator
from .transfers import upload_array

_CPU_BATCH_SIZE = 2048  # points per graph run on one core

_COSINE_GRAPH = """cosines (float[N, D] points, float[R, D] centroids) => (float[N, R] output)
{ output = Gemm <transB = 1> (points, centroids) }"""
_ASSIGNMENT_GRAPH = """assignment (float[N, D] points, float[C, D] centroids, int64[3] shape) => (int64[N, R] output) {
    cosines = Gemm <transB = 1> (points, centroids)
    cosines_by_restart = Reshape (cosines, shape)
    output = ArgMax <axis = 2, keepdims = 0> (cosines_by_restart)
}"""


class KMeansOp:
    """Compares float32 unit vectors `points`, `[points, dimensions]`, with centroids. They are uploaded once."""

    def __init__(self, points: np.ndarray, device: Device) -> None:
        self._device = device.full_precision
        device_points = upload_array(points, self._device)
        batch_size = len(points) if device.is_cuda else _CPU_BATCH_SIZE
        self._batches = [device_points[start : start + batch_size] for start in range(0, len(points), batch_size)]

    def compute_cosines(self, centroids: np.ndarray) -> np.ndarray:
        """Return the cosines, `[restarts, points]`, with `centroids` of shape `[restarts, dimensions]`."""
        return self._run_graph(_COSINE_GRAPH, centroids=centroids)

    def assign_points(self, centroids: np.ndarray) -> np.ndarray:
        """Return the nearest cluster's index, `[restarts, points]`, for `[restarts, clusters, dimensions]`."""
        shape = np.array([-1, *centroids.shape[:2]])
        return self._run_graph(_ASSIGNMENT_GRAPH, centroids=centroids.reshape(-1, centroids.shape[2]), shape=shape)

    def _run_graph(self, graph_text: str, **feeds: np.ndarray) -> np.ndarray:
        session = open_operator(graph_text, self._device)
        outputs = map_on_device(
            lambda batch: session.run({"points": batch, **feeds})["output"], self._batches, self._device.gpu_index
        )
        return np.ascontiguousarray(np.concatenate(list(outputs)).T)
