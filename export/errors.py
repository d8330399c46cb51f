"""The exception hierarchy. It is defined here because `engine` may import `export`, but not the reverse."""


class ConceptrtError(Exception):
    """Base class of every error that conceptrt raises deliberately. The message is user-facing."""


class InputError(ConceptrtError, ValueError):
    """An image set, file or setting is invalid."""


class ModelError(InputError):
    """The model can't be read, or doesn't support the requested analysis."""


class DeviceError(ConceptrtError):
    """The requested device is unavailable or computes incorrect values."""
