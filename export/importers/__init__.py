"""Importers from files, torch modules and model hubs to ONNX graphs. Only a cache miss imports torch."""
