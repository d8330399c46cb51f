"""`VectorTable` against NumPy, in memory and spilled to disk."""

from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from conceptrt.engine.runtime import vector_table
from conceptrt.engine.runtime.device import CPU, DeviceMemoryError
from conceptrt.engine.runtime.ops.int8_probe import is_u8s8_exact
from conceptrt.engine.runtime.ops.transfers import upload_array
from conceptrt.engine.runtime.vector_table import VectorTable


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    row_counts=st.tuples(st.integers(7, 12), st.integers(1, 12)),
    column_count=st.sampled_from([1, 7, 8192, 9001, 16385]),
    dtypes=st.sampled_from([("float32", "float32"), ("uint8", "float32"), ("uint8", "uint8")]),
    max_device_bytes=st.sampled_from([0, 2**30]),
    has_scratch_dir=st.booleans(),
    use_u8s8=st.booleans(),
)
def test_products_match_numpy_and_leave_no_file(
    row_counts, column_count, dtypes, max_device_bytes, has_scratch_dir, use_u8s8, tmp_path, monkeypatch
):
    monkeypatch.setattr(vector_table, "_MAX_DEVICE_BYTES", max_device_bytes)
    monkeypatch.setattr(vector_table, "_BUFFER_BYTES", 5 * column_count)
    monkeypatch.setattr(vector_table, "_PANEL_ROWS", 5)
    monkeypatch.setattr(
        "conceptrt.engine.runtime.ops.row_inner_products.is_u8s8_exact", lambda: use_u8s8 and is_u8s8_exact()
    )
    left, right = (np.random.default_rng(count).integers(0, 256, (count, column_count)) for count in row_counts)
    left[0] = right[0] = 255  # the maximum dot product
    tables = [VectorTable(12, column_count, CPU, tmp_path if has_scratch_dir else None, dtype) for dtype in dtypes]
    for table, rows, dtype in zip(tables, (left, right), dtypes, strict=True):
        padded = upload_array(np.pad(rows, ((0, 0), (2, 1)), constant_values=9).astype(dtype), CPU)
        for start in range(0, len(rows), 4):
            table.extend(padded[start : start + 4], first_column=2)
    tolerance = 1e-4 if "float32" in dtypes else 0
    np.testing.assert_allclose(tables[0].compute_products(tables[1]), left @ right.T, tolerance)
    np.testing.assert_allclose(tables[0].compute_products(tables[0]), left @ left.T, tolerance)
    np.testing.assert_allclose(tables[0].compute_grams([range(2, 7)])[0], left[2:7] @ left[2:7].T, tolerance)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_normalization_is_scale_invariant(scale):
    rows = np.random.default_rng(0).normal(size=(4, 9000))
    rows[2] = 0
    table = VectorTable(4, 9000, CPU)
    table.extend(upload_array((scale * rows).astype(np.float32), CPU), normalize=True)
    np.testing.assert_allclose(table.compute_products(table), cosine_similarity(rows), atol=1e-5)


def test_failed_device_allocation_falls_back_to_the_host(monkeypatch):
    monkeypatch.setattr(vector_table, "allocate_array", Mock(side_effect=DeviceMemoryError))
    rows, table = np.arange(6, dtype=np.float32).reshape(2, 3), VectorTable(2, 3, CPU)
    table.extend(upload_array(rows, CPU))
    assert np.array_equal(table.compute_products(table), rows @ rows.T)
