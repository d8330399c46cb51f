"""Batch sizes, padding and out-of-memory recovery, with mock sessions."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.demo import TAINTED_MODEL_PATH

from conceptrt.engine import DeviceError, Model
from conceptrt.engine.runtime import batching
from conceptrt.engine.runtime.batching import Batcher
from conceptrt.engine.runtime.device import CPU, Device, DeviceMemoryError
from conceptrt.engine.runtime.ops.transfers import download_array
from conceptrt.engine.runtime.session import GraphSession


def create_mock_session(batch_sizes, capacity=10**6, output_bytes=4):
    """Return a session that outputs a pixel plus the target, and appends to `batch_sizes` on each run."""

    def execute(feeds, _):
        if len(feeds["photos"]) > capacity:
            raise DeviceMemoryError
        batch_sizes.append(len(feeds["photos"]))
        return {"sum": feeds["photos"][:, 0, 0, 0] + feeds["target"]}, {}

    return SimpleNamespace(input_shapes={}, output_bytes={"sum": output_bytes}, execute=execute)


def assert_streams_in_order(batcher, item_count):
    stream = batcher.stream_outputs(range(item_count), np.float32, int, "float32")
    assert [(item, outputs["sum"]) for item, outputs in stream] == [(item, 2 * item) for item in range(item_count)]


def test_gpu_batches_are_padded_to_one_size():
    batch_sizes = []
    batcher = Batcher(create_mock_session(batch_sizes), Device(0), (2, 2))
    for item_count in (1, 7, 16, 17, 300, 512, 513, 1300):
        assert_streams_in_order(batcher, item_count)
    assert set(batch_sizes) == {512}


@pytest.mark.parametrize(("item_count", "expected"), [(3, [1, 1, 1]), (8, [2] * 4), (71, [1, 2, 2, 2, *[16] * 4])])
def test_cpu_splits_the_remainder_into_shards(item_count, expected):
    batch_sizes = []
    assert_streams_in_order(Batcher(create_mock_session(batch_sizes), CPU, (2, 2)), item_count)
    assert sorted(batch_sizes) == expected


def test_large_output_reduces_the_batch_size():
    assert Batcher(create_mock_session([], output_bytes=3 * 2**20), Device(0), (224, 224)).batch_size == 32


def test_batch_size_shrinks_until_it_fits_in_memory():
    batch_sizes = []
    batcher = Batcher(create_mock_session(batch_sizes, capacity=100), Device(0), (2, 2))
    assert_streams_in_order(batcher, 1300)
    assert batcher.batch_size == max(batch_sizes) == 64


def test_out_of_memory_at_batch_size_one_raises():
    with pytest.raises(DeviceMemoryError):
        assert_streams_in_order(Batcher(create_mock_session([], capacity=0), CPU, (2, 2)), 3)


@pytest.mark.parametrize(
    "message",
    [
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Available memory of 1024 is smaller than requested bytes of 4096",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "Failed to allocate memory for requested buffer of size 4096",
    ],
)
def test_out_of_memory_halves_the_batch_and_reopens_the_session(mock_gpu, monkeypatch, message):
    batcher, used_sessions = Model(TAINTED_MODEL_PATH).get_batcher(["logits"]), []
    initial_size, run = batcher.batch_size, GraphSession.run_with_iobinding

    def fail_once(session, binding):
        used_sessions.append(session)
        if len(used_sessions) == 1:
            raise RuntimeError(message)
        run(session, binding)

    monkeypatch.setattr(GraphSession, "run_with_iobinding", fail_once)
    assert len(list(batcher.stream_outputs([np.zeros(3)], np.asarray, lambda _: 0, "uint8"))) == 1
    assert batcher.batch_size == initial_size // 2
    assert used_sessions[0] is not used_sessions[1]


def test_float16_overflow_after_verification_raises():
    session = SimpleNamespace(
        input_shapes={}, output_bytes={"logits": 4}, execute=lambda *_: ({"logits": np.array([np.inf])}, {})
    )
    with pytest.raises(DeviceError, match="overflows in float16"):
        assert_streams_in_order(Batcher(session, Device(0, float16=True), (2, 2)), 1)


def test_items_are_consumed_lazily():
    consumed = []
    items = (consumed.append(item) or item for item in range(10**9))
    next(Batcher(create_mock_session([]), CPU, (224, 224)).stream_outputs(items, np.float32, int, "float32"))
    assert len(consumed) < 10_000


@pytest.mark.parametrize("image_count", [3, 37])
def test_large_outputs_are_downloaded_without_padding(mock_gpu, monkeypatch, image_count):
    row_counts, cpu_model = [], Model(TAINTED_MODEL_PATH, device="cpu")
    monkeypatch.setattr(batching, "_LARGE_OUTPUT_BYTES", 1)
    monkeypatch.setattr(batching, "download_array", lambda rows: row_counts.append(len(rows)) or download_array(rows))
    images = np.random.default_rng(0).integers(0, 256, (image_count, *cpu_model.preprocessing.size, 3), np.uint8)
    actual = Model(TAINTED_MODEL_PATH, precision="fp32").activations(images)
    np.testing.assert_allclose(actual, cpu_model.activations(images), atol=1e-4)
    assert row_counts[1:] == [image_count]  # the first download is the verification's
