"""The command-line interface. Commands import the engine lazily, so that `--help` is instant."""

from . import audit, checks, compare, concepts, demo, deployment, evaluate, models, naming, neurons, repair
from .application import main

__all__ = [
    "audit",
    "checks",
    "compare",
    "concepts",
    "demo",
    "deployment",
    "evaluate",
    "main",
    "models",
    "naming",
    "neurons",
    "repair",
]
