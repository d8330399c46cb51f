"""Transfers to and from a mock GPU."""

import weakref

import numpy as np
import pytest

from conceptrt.engine import DeviceError
from conceptrt.engine.runtime.device import Device
from conceptrt.engine.runtime.ops.transfers import download_array, upload_array

pytestmark = pytest.mark.usefixtures("mock_gpu")


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint8", "bool"])
def test_row_slice_round_trips(dtype):
    array = np.random.default_rng(0).integers(0, 3, (9, 5, 3)).astype(dtype).transpose(0, 2, 1)
    np.testing.assert_array_equal(download_array(upload_array(array, Device(0))[2:7]), array[2:7], strict=True)


def test_upload_does_not_retain_the_host_array():
    array = np.arange(64, dtype=np.uint8)
    reference, uploaded = weakref.ref(array), upload_array(array, Device(0))
    del array
    assert reference() is None
    assert np.array_equal(download_array(uploaded), np.arange(64))


def test_corrupted_transfer_raises(corrupt_outputs):
    corrupt_outputs(lambda session: session.output_names == ["copied"])
    with pytest.raises(DeviceError, match="changed on its way"):
        upload_array(np.arange(5), Device(0))
