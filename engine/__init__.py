"""Runs the analyses. Each name is imported on first use, so importing this package loads nothing heavy."""

import logging

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

logging.getLogger("conceptrt").addHandler(logging.NullHandler())
