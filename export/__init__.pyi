from .encoders import export_encoder
from .errors import ConceptrtError, DeviceError, InputError, ModelError
from .files import atomic_write, get_default_cache_dir
from .layers import Layer
from .loading import export, load_network
from .network import Network
from .options import Head, ModelOptions, Task
from .preprocessing import Preprocessing
from .storage import SerializedModel

__all__ = [
    "ConceptrtError",
    "DeviceError",
    "Head",
    "InputError",
    "Layer",
    "ModelError",
    "ModelOptions",
    "Network",
    "Preprocessing",
    "SerializedModel",
    "Task",
    "atomic_write",
    "export",
    "export_encoder",
    "get_default_cache_dir",
    "load_network",
]
