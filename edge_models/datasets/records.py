"""The records that every dataset format is parsed into."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from edge_models.schema import Action, normalize_label
from edge_models.video.source import ReadOptions, TimeSpan, VideoSource


class LabelledVideo(NamedTuple):
    """One clip of a dataset.

    Attributes:
        path: A video file, an image, a directory of frames or a bag.
        label: The action's name, as the dataset spells it.
        span: The clip's part of the recording. None is all of it.
        person: Who is in the clip, or an empty string if the dataset does not say.
        subset: Such as `training`, or an empty string if the dataset does not say.
        read_options: How to read the recording.
    """

    path: Path
    label: str
    span: TimeSpan | None = None
    person: str = ""
    subset: str = ""
    read_options: ReadOptions = ReadOptions()

    @property
    def source(self) -> VideoSource:
        """The clip's video, without its annotations."""
        return VideoSource(self.path, self.span, self.read_options)


class SkippedFile(NamedTuple):
    """A file that was not used, and a sentence that says why."""

    path: Path
    reason: str


class Dataset(NamedTuple):
    """The clips of a dataset.

    Attributes:
        videos: The usable clips.
        skipped: The entries of a list whose file was not found, or that lack a label or a valid span.
            For a directory, the files of an unknown format and the recordings outside the actions.
        excluded: The other annotated spans of the recordings in `videos`: unselected, or without a label.
    """

    videos: list[LabelledVideo]
    skipped: list[SkippedFile]
    excluded: tuple[VideoSource, ...] = ()


class ListEntry(NamedTuple):
    """One entry of an annotation file, as it is written there.

    Attributes:
        location: Where the entry is, for messages, such as `line 3`.
        file_name: The name or partial path of its video.
        label: None if the entry has no label field.
        span: The clip's part of the recording. None is all of it.
        person: Who is in the clip, or an empty string.
        subset: Such as `training`, or an empty string.
        defect: A predicate that says why the entry is not a clip, or an empty string.
    """

    location: str
    file_name: str
    label: str | None
    span: TimeSpan | None = None
    person: str = ""
    subset: str = ""
    defect: str = ""


def create_actions(names: Iterable[str]) -> tuple[Action, ...]:
    """Create one action for each distinct non-empty name after normalization, spelt as it first appears."""
    first_spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        first_spellings.setdefault(normalize_label(name), name)
    return tuple(Action.from_name(name) for key, name in first_spellings.items() if key)
