"""Errors that a user can fix. `cefhri` exports them as part of its Python API."""


class CefhriError(Exception):
    """Base class of the errors that bad input or a missing resource causes.

    `str(error)` is the message followed by the hint.

    Attributes:
        message: The cause, with the offending parameter and its value.
        hint: What the user can do about it, or an empty string.
    """

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


class InvalidArgumentError(CefhriError):
    """An argument of a function, command or service has an invalid value."""


class ConfigError(CefhriError):
    """The config file is missing or invalid, or its settings conflict."""


class DatasetError(CefhriError):
    """A dataset or label file cannot be parsed, or has too few usable clips."""


class VideoError(CefhriError):
    """A video, bag, image or camera frame cannot be read."""


class ModelError(CefhriError):
    """A model or backbone is missing, corrupted or incompatible, or its training failed."""


class DeviceError(CefhriError):
    """The requested device or precision is unavailable, or computes incorrect results."""


class StorageError(CefhriError):
    """A cell's stored data is missing, corrupted, locked, full or of a newer format."""
