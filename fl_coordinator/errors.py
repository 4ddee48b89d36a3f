"""Errors of the coordinator and its protocol."""


class CoordinatorError(Exception):
    """Base class of this package's expected errors.

    It has the attributes of `edge_models.errors.CefhriError`, which this package may not import.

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


class ProtocolError(CoordinatorError):
    """A message, chunk or tensor payload is malformed, or has an invalid signature."""


class InvalidUpdateError(ProtocolError):
    """A client's update is not a valid result of the current phase."""


class QuorumError(CoordinatorError):
    """A round has too few usable updates, or too few classes, to be aggregated."""


class CredentialsError(CoordinatorError):
    """A key, certificate, signing request or password is missing or invalid."""


class RegistryError(CoordinatorError):
    """A coordinator database is corrupted, unwritable or of a newer format, or lacks the requested record."""


class NetworkError(CoordinatorError):
    """The broker or an HTTP server cannot be started or reached."""
