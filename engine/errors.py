"""The public exception types of conceptrt."""

from ..export.errors import ConceptrtError, DeviceError, InputError, ModelError

__all__ = ["CancelledError", "ConceptrtError", "DeviceError", "InputError", "ModelError"]


class CancelledError(ConceptrtError):
    """The caller set the `cancel` event."""
