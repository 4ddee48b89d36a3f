"""The contact sheet: an image with a row for each of some clips, showing its first window of model input."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

from edge_models.datasets import LabelledVideo
from edge_models.errors import InvalidArgumentError
from edge_models.schema import WINDOW_LENGTH, Array, Sampling
from edge_models.utils.files import atomic_write
from edge_models.video.reader import sample_frames

SHEET_SUFFIXES = (".jpg", ".jpeg", ".png")
# In pixels.
TILE_SIZE = 144
TILE_GAP = 2
CAPTION_HEIGHT = 22
# Each action gets at least one row. If there are few actions, they share about this many.
TARGET_ROW_COUNT = 16
# JPEG's maximum height allows not many more.
MAX_ROW_COUNT = 300


def validate_sheet_path(path: Path) -> None:
    """Raise `InvalidArgumentError` unless `path` has one of `SHEET_SUFFIXES`."""
    if path.suffix.lower() not in SHEET_SUFFIXES:
        raise InvalidArgumentError(f"--sheet is {path}.", hint="End its name in .jpg or .png.")


def write_contact_sheet(
    videos_by_action: Mapping[str, Sequence[LabelledVideo]], sampling: Sampling, path: Path
) -> None:
    """Render evenly spaced clips of each action, and write the sheet to `path` as JPEG or PNG."""
    rows_per_action = max(1, TARGET_ROW_COUNT // len(videos_by_action))
    selected = []
    for action_name, videos in videos_by_action.items():
        stride = math.ceil(len(videos) / rows_per_action)
        selected += [(action_name, video) for video in videos[::stride]]
    rows = [_render_row(action_name, video, sampling) for action_name, video in selected[:MAX_ROW_COUNT]]
    _, encoded = cv2.imencode(path.suffix, cv2.cvtColor(np.vstack(rows), cv2.COLOR_RGB2BGR))
    with atomic_write(path.absolute()) as temporary_path:
        temporary_path.write_bytes(encoded.tobytes())


def _render_row(action_name: str, video: LabelledVideo, sampling: Sampling) -> Array:
    """Render the first window of `video` as RGB tiles, below a caption with its action and file name."""
    tile_pitch = TILE_SIZE + TILE_GAP
    row = np.full((CAPTION_HEIGHT + TILE_SIZE, WINDOW_LENGTH * tile_pitch, 3), 255, np.uint8)
    for index, sample in enumerate(itertools.islice(sample_frames(video.source, sampling), WINDOW_LENGTH)):
        left = index * tile_pitch
        tile = cv2.resize(sample.pixels, (TILE_SIZE, TILE_SIZE), interpolation=cv2.INTER_AREA)
        row[CAPTION_HEIGHT:, left : left + TILE_SIZE] = tile
    short_source = video.source._replace(path=Path(video.path.name))
    # A file's name may contain bytes that are not valid UTF-8.
    caption = f"{action_name}    {short_source}".encode(errors="replace").decode()
    cv2.putText(
        row, caption, (2, CAPTION_HEIGHT - 6), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA
    )
    return row
