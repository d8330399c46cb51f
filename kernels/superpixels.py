"""SLIC superpixels (Achanta et al., 2012).

An image is float32 `[3, height, width]`. A cluster center is a row, a column and three color values.
"""

import numpy as np

from .compilation import kernel


@kernel
def assign_pixels(image: np.ndarray, centers: np.ndarray, step: float, labels: np.ndarray) -> None:
    """Fill `labels` with the index of each pixel's nearest center within 2 * `step` pixels.

    A spatial distance of `step` pixels has the same weight as a color distance of 1.
    """
    _, height, width = image.shape
    spatial_weight = np.float32(1 / step**2)
    columns, min_distances = np.empty(width, np.float32), np.empty(width, np.float32)
    for column in range(width):
        columns[column] = column
    for row in range(height):
        min_distances[:] = np.inf
        for index in range(len(centers)):
            y, x, center_a, center_b, center_c = centers[index]
            if abs(row - y) > 2 * step:
                continue
            # Slices that start at zero let the loop vectorize.
            span = slice(max(int(x - 2 * step), 0), int(x + 2 * step) + 1)
            a, b, c = image[0, row, span], image[1, row, span], image[2, row, span]
            xs, span_distances, span_labels = columns[span], min_distances[span], labels[row, span]
            dy_squared = np.float32((row - y) ** 2)
            for i in range(len(xs)):
                dx, da, db, dc = xs[i] - x, a[i] - center_a, b[i] - center_b, c[i] - center_c
                distance = (dy_squared + dx * dx) * spatial_weight + da * da + db * db + dc * dc
                is_closer = distance < span_distances[i]
                span_labels[i] = np.int32(index) if is_closer else span_labels[i]
                span_distances[i] = distance if is_closer else span_distances[i]


@kernel
def update_centers(image: np.ndarray, labels: np.ndarray, centers: np.ndarray) -> None:
    """Set each of `centers` to the mean of its pixels, in place. A center without pixels is unchanged."""
    sums = np.zeros((len(centers), 6), np.float64)
    height, width = labels.shape
    for row in range(height):
        column = 0
        while column < width:
            # Summing a run in registers avoids waiting on memory for every pixel.
            label, start = labels[row, column], column
            a = b = c = np.float32(0)
            while column < width and labels[row, column] == label:
                a, b, c = a + image[0, row, column], b + image[1, row, column], c + image[2, row, column]
                column += 1
            run_length = column - start
            sums[label, 0] += run_length * row
            sums[label, 1] += run_length * (start + column - 1) / 2
            sums[label, 2] += a
            sums[label, 3] += b
            sums[label, 4] += c
            sums[label, 5] += run_length
    for label in range(len(centers)):
        if sums[label, 5] > 0:
            for axis in range(5):
                centers[label, axis] = sums[label, axis] / sums[label, 5]


@kernel
def enforce_connectivity(labels: np.ndarray, min_size: int, connected: np.ndarray) -> int:
    """Fill `connected` with zero-based labels of the connected components, and return the segment count.

    Components of fewer than `min_size` pixels are merged into a neighbor. Every pixel gets a label.
    """
    height, width = labels.shape
    connected[:] = -1
    rows, columns = np.empty(labels.size, np.int32), np.empty(labels.size, np.int32)
    segment_count = 0
    for top in range(height):
        for left in range(width):
            if connected[top, left] >= 0:
                continue
            label, neighbor = labels[top, left], segment_count
            connected[top, left] = segment_count
            rows[0], columns[0] = top, left
            visited_count, size = 0, 1
            while visited_count < size:
                row, column = np.int64(rows[visited_count]), np.int64(columns[visited_count])
                visited_count += 1
                for y, x in ((row, column + 1), (row, column - 1), (row + 1, column), (row - 1, column)):
                    if 0 <= y < height and 0 <= x < width:
                        if connected[y, x] < 0:
                            if labels[y, x] == label:
                                connected[y, x] = segment_count
                                rows[size], columns[size] = y, x
                                size += 1
                        elif connected[y, x] != segment_count:
                            neighbor = connected[y, x]
            if size >= min_size:
                segment_count += 1
            else:
                # Small components before the first large one have no neighbor yet, and share its label.
                for pixel in range(size):
                    connected[rows[pixel], columns[pixel]] = neighbor
    return max(segment_count, 1)
