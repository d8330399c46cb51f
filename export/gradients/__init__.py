"""Reverse-mode differentiation of an ONNX graph: an operator-agnostic backward pass and a table of rules."""
