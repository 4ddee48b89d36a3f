"""The base class and field types of everything that is sent or stored as JSON."""

from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fl_coordinator.errors import ProtocolError
from fl_coordinator.protocol.limits import MAX_CLIP_COUNT, MAX_TEXT_LENGTH

_Model = TypeVar("_Model", bound="WireModel")
_UPGRADE_HINT = "Run the same cefhri on every machine."


def sanitize_text(text: str) -> str:
    """Truncate `text` to `MAX_TEXT_LENGTH` and replace unprintable characters with spaces.

    The result is one line, so it can neither forge a log entry nor send escape sequences to a terminal.
    """
    return "".join(character if character.isprintable() else " " for character in text[:MAX_TEXT_LENGTH])


Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
ClipCount = Annotated[int, Field(ge=0, le=MAX_CLIP_COUNT)]
Token = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{0,64}$")]
Text = Annotated[str, AfterValidator(sanitize_text)]


class WireModel(BaseModel):
    """An immutable record with a fixed JSON encoding.

    Code uses the field names, and JSON the aliases. Aliases, field order and defaults are all part of the
    format: peers of other releases parse it, and `ModelVersion.tag` hashes it.
    """

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, serialize_by_alias=True, validate_by_name=True
    )

    def encode(self) -> bytes:
        """Serialize to JSON, omitting the fields that are None."""
        return self.model_dump_json(exclude_none=True).encode()

    @classmethod
    def decode(cls: type[_Model], payload: bytes | str) -> _Model:
        """Parse the output of `encode`, and raise ProtocolError if `payload` is not valid."""
        try:
            return cls.model_validate_json(payload, by_alias=True, by_name=False)
        except ValidationError as error:
            first_error = error.errors()[0]
            if first_error["loc"] == ("protocol",):
                raise ProtocolError(
                    f"The sender has protocol version {first_error['input']!r:.20}, "
                    f"and the receiver {cls.model_fields['protocol'].default}.",
                    hint=_UPGRADE_HINT,
                ) from error
            cause = sanitize_text(" ".join([*map(str, first_error["loc"]), first_error["msg"]]))
            raise ProtocolError(
                f"The payload is not a valid {cls.__name__} ({cause}).",
                hint=_UPGRADE_HINT,
            ) from error
