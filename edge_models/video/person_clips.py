"""Clips of one person's crops: taking them from a video, and storing them with their boxes in an MP4."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from edge_models.errors import VideoError
from edge_models.roi import Region
from edge_models.schema import Array, Framing, Preprocessing, Sampling
from edge_models.tracking.scene import PersonCrop
from edge_models.video.encoding import encode_mp4
from edge_models.video.reader import SampledFrame, load_clip, sample_frames

# A hundredth of a pixel of a 1080p frame, so that the motion of a window survives rounding.
_DECIMAL_COUNT = 5


class ClipFrames(NamedTuple):
    """The model's input for a clip.

    Attributes:
        pixels: uint8 RGB [time, size, size, 3]: whole frames, or one person's crops.
        windows: For crops, the part of the camera's frame that each shows, as fractions [time, 4].
        boxes: For crops, the person's box in the same units.
    """

    pixels: Array
    windows: Array | None = None
    boxes: Array | None = None

    @classmethod
    def from_crops(cls, crops: Sequence[PersonCrop]) -> "ClipFrames":
        """Stack the `crops` of consecutive frames."""
        return cls(*(np.array(values) for values in zip(*crops, strict=True)))

    @property
    def framing(self) -> Framing:
        """Whether the clip has a person's crops or whole frames."""
        return "frame" if self.windows is None else "people"

    def list_windows(self) -> list[Region | None]:
        """Return each frame's window, which is None for a whole frame."""
        if self.windows is None:
            return [None] * len(self.pixels)
        return [Region(*window) for window in self.windows.tolist()]

    def slice_frames(self, start_index: int, stop_index: int) -> "ClipFrames":
        """Return the frames from `start_index` up to, but not including, `stop_index`."""
        pixels, windows, boxes = (None if array is None else array[start_index:stop_index] for array in self)
        assert pixels is not None
        return ClipFrames(pixels, windows, boxes)

    def encode(self, rate_hz: float) -> bytes:
        """Encode the clip as an MP4. Its comment holds the windows and boxes, which stay with the file."""
        if self.windows is None or self.boxes is None:
            return encode_mp4(self.pixels, rate_hz)
        geometry = {"windows": self.windows, "boxes": self.boxes}
        comment = json.dumps({key: array.round(_DECIMAL_COUNT).tolist() for key, array in geometry.items()})
        return encode_mp4(self.pixels, rate_hz, comment)


def read_geometry(path: Path) -> tuple[Array, Array, float]:
    """Return the windows [time, 4], boxes [time, 4] and frame rate that `ClipFrames.encode` wrote to `path`.

    Raises:
        VideoError: The file is missing or damaged, or holds whole frames.
    """
    try:
        with av.open(path) as container:
            geometry = json.loads(container.metadata["comment"])
            rate_hz = float(container.streams.video[0].guessed_rate or 1)
        windows, boxes = np.array([geometry["windows"], geometry["boxes"]], float).reshape(2, -1, 4)
    except (av.FFmpegError, LookupError, TypeError, ValueError) as error:
        raise VideoError(f"{path} has no readable boxes.", hint="Restore it from a backup.") from error
    return windows, boxes, rate_hz


def has_geometry(path: Path) -> bool:
    """Return whether `path` is a clip of crops that `ClipFrames.encode` wrote."""
    with suppress(VideoError):
        return path.suffix == ".mp4" and len(read_geometry(path)[0]) > 0
    return False


def load_stored_clip(path: Path, preprocessing: Preprocessing, framing: Framing) -> ClipFrames:
    """Load a file from `ClipFrames.encode`, at the sample rate and size of `preprocessing`.

    Raises:
        VideoError: The file is missing or damaged.
    """
    if framing == "frame":
        return ClipFrames(load_clip(path, preprocessing))
    sampling = Sampling(sample_rate_hz=preprocessing.sample_rate_hz, size=preprocessing.get_size(framing))
    samples = list(sample_frames(path, sampling))
    windows, boxes, rate_hz = read_geometry(path)
    # The clip may have been stored at another sample rate.
    indices = [min(round(sample.time_s * rate_hz), len(windows) - 1) for sample in samples]
    return ClipFrames(np.stack([sample.pixels for sample in samples]), windows[indices], boxes[indices])


def iter_primary_crops(samples: Iterable[SampledFrame]) -> Iterator[tuple[int, PersonCrop]]:
    """Yield the track id and the crop of the primary person, for each sample in which one is visible."""
    for sample in samples:
        if sample.scene and sample.scene.people and (primary := sample.scene.people[0]).crop:
            yield primary.track_id, primary.crop


def select_longest_track(crops: Iterable[tuple[int, PersonCrop]]) -> list[PersonCrop]:
    """Return the crops of the track that has the most among `crops`, which may be none."""
    crops_by_track = defaultdict(list)
    for track_id, crop in crops:
        crops_by_track[track_id].append(crop)
    return max(crops_by_track.values(), key=len, default=[])
