"""Import a classifier and build ONNX graphs that output its hidden-layer activations and gradients."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
