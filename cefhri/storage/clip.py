"""The metadata of a stored clip."""

import hashlib
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, NamedTuple

from pydantic import Field

from edge_models.schema import WINDOW_LENGTH, Framing

MAX_CLIP_DURATION_S = 60.0
# The length of an unlabelled clip from a camera, without its context frames.
RECORDED_FRAME_COUNT = 2 * WINDOW_LENGTH
# The value of `Clip.annotation` for a skipped clip.
SKIP_ANNOTATION = ""


class StreamPosition(NamedTuple):
    """Where a clip ends among the frames of its camera, which shows exactly which frames two clips share.

    Attributes:
        stream_id: A random id of one camera's frames in one run of the recognizer.
        time_s: The number of frames up to the clip's end, divided by the sample rate.
    """

    stream_id: str
    time_s: float


@dataclass(frozen=True)
class Clip:
    """One row of the `clips` table.

    A field's alias, or else its name, is its column, and its key in backups. `cefhri clips list --json` has
    the fields up to `framing`.

    Attributes:
        id: Unique in its cell, and never reused.
        recorded_at: The Unix time of the clip's end, by the cell's clock. For an imported video, the time of
            the import.
        duration_s: The duration without the context frames.
        context_duration_s: The duration of the frames that precede the clip and only fill the model's state.
        label: The id of the action that a person assigned.
        predicted_label: The label that the cell predicted while it recorded the clip.
        size_bytes: The size of the video file.
        import_digest: The hash of an imported video, which makes its import idempotent. None for a recording.
        pseudo_label: The action id that the cell assigned to a clip without an annotation.
        skipped: Whether a person saw the clip and assigned no label.
        framing: `people` if the video has one person's crops and boxes, or `frame` if it has whole frames.
        imported_label: The label that the last import gave the clip.
        sha256: The checksum of the video file. A clip of format 1 or 2 has none until it is backed up.
        original_key: The clip's `key` before forgotten frames were cut out of it, or None if none were.
        stream_id: See `StreamPosition`. None for an import, and for a recording of format 1 or 2.
        stream_time_s: See `StreamPosition`.
        first_id: The `original_id` of a restored clip.
    """

    id: int
    recorded_at: float
    duration_s: float
    context_duration_s: Annotated[float, Field(alias="lead_in_s")]
    label: str | None
    predicted_label: Annotated[str | None, Field(alias="seen_as")]
    size_bytes: Annotated[int, Field(alias="bytes")]
    import_digest: Annotated[str | None, Field(alias="origin")]
    pseudo_label: Annotated[str | None, Field(alias="model_label")] = None
    skipped: bool = False
    framing: Framing = "frame"
    imported_label: Annotated[str | None, Field(alias="imported_as")] = None
    sha256: str | None = None
    original_key: str | None = None
    stream_id: str | None = None
    stream_time_s: float | None = None
    first_id: int | None = None

    @property
    def original_id(self) -> int:
        """The id under which the clip was first stored, which a restore does not change."""
        return self.first_id or self.id

    @property
    def key(self) -> str:
        """An identifier that, unlike the id, survives a restore and differs between cells.

        It starts with a letter, so that a spreadsheet reads it as text.
        """
        return self.original_key or _compute_key((self.recorded_at, self.size_bytes, self.import_digest))

    @property
    def backup_key(self) -> str:
        """Like `key`, but equal for all imports of one video."""
        return _compute_key(self.import_digest) if self.import_digest else self.key

    @property
    def revision_key(self) -> str:
        """Like `key`, but different after frames have been cut out of the clip."""
        return f"{self.key}-{self.size_bytes}"

    @property
    def video_duration_s(self) -> float:
        """The duration of the video file, context frames included."""
        return self.context_duration_s + self.duration_s

    @property
    def stream_position(self) -> StreamPosition | None:
        """The end of the clip in its camera's stream, if that is known."""
        if self.stream_id is None or self.stream_time_s is None:
            return None
        return StreamPosition(self.stream_id, self.stream_time_s)

    @property
    def annotation(self) -> str | None:
        """A person's annotation: the label, `SKIP_ANNOTATION` for a skip, or None if there is neither."""
        return SKIP_ANNOTATION if self.skipped else self.label

    @property
    def time_span(self) -> tuple[float, float]:
        """The Unix times of the start and end of the video file, context frames included."""
        return self.recorded_at - self.duration_s - self.context_duration_s, self.recorded_at


class ClipState(Enum):
    """An annotation state by which clips can be listed. A pseudo-labelled clip is also unannotated."""

    LABELLED = auto()
    PSEUDO_LABELLED = auto()
    SKIPPED = auto()
    UNANNOTATED = auto()


def _compute_key(identity: object) -> str:
    """Return a short hash of the representation of `identity`."""
    return f"k{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}"
