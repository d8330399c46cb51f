import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime without the engine
# Idle threads of torch and NumPy would spin on the cores that the other test workers need.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "4"}


@pytest.fixture(scope="session")
def data():
    """The folder of real photos and third-party models."""
    if not os.environ.get("CONCEPTRT_DATA"):
        pytest.skip("set CONCEPTRT_DATA to the folder of real photos")
    return Path(os.environ["CONCEPTRT_DATA"])
