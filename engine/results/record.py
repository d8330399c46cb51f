"""The base class of the records in results.json."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A serializable part of a result.

    A field that holds a user's path must be a `UserPath` or `UserPaths`: saving and `Result.without_photos` find
    paths by those types.
    """

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True
    )
