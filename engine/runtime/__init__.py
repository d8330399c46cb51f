"""Graph execution. No other package of the engine uses ONNX Runtime directly."""

import os

# ONNX Runtime's official builds send model telemetry to Microsoft and store a device id on disk.
# An audited model is often confidential. The variable is read once, when ONNX Runtime is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
