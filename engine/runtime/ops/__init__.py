"""Small ONNX graphs, one to a module, each with the function or class that runs it on arrays."""
