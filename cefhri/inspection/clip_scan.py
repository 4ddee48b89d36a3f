"""Decoding a clip to measure its length and a visual signature, and finding duplicates by those."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edge_models.datasets import LabelledVideo, SkippedFile
from edge_models.datasets.overlap import find_overlapping_clips
from edge_models.errors import CefhriError
from edge_models.schema import WINDOW_LENGTH, Array, Sampling
from edge_models.video.damage import DamageCounter
from edge_models.video.reader import sample_frames

THUMBNAIL_SIZE = 24
# The signatures of two copies of a clip differ by at most this many grey levels in every pixel.
MAX_DUPLICATE_DIFFERENCE = 4
# Comparing every 97th pixel of the signatures first rules out nearly every pair.
_PREFILTER_STRIDE = 97


class ScannedClip(NamedTuple):
    """A clip that was decoded successfully.

    Attributes:
        subset: The part of the dataset that it belongs to, such as `train`.
        video: The dataset's entry.
        frame_count: The number of frames that the model receives.
        signature: Greyscale thumbnails of its first window, flattened; zeros pad a shorter clip.
        damaged_frame_count: The number of its source's frames that could not be decoded in full.
    """

    subset: str
    video: LabelledVideo
    frame_count: int
    signature: Array
    damaged_frame_count: int


def scan_clip(subset: str, video: LabelledVideo, sampling: Sampling) -> ScannedClip | SkippedFile:
    """Decode all of `video`, and return its length and signature, or the reason why it is unreadable."""
    thumbnails = np.zeros((WINDOW_LENGTH, THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    frame_count = 0
    damage = DamageCounter(is_exhaustive=True)
    try:
        for sample in sample_frames(video.source, sampling, damage=damage):
            if frame_count < WINDOW_LENGTH:
                gray = cv2.cvtColor(sample.pixels, cv2.COLOR_RGB2GRAY)
                thumbnails[frame_count] = cv2.resize(gray, thumbnails.shape[1:], interpolation=cv2.INTER_AREA)
            frame_count += 1
    except CefhriError as error:
        return SkippedFile(video.path, str(error))
    return ScannedClip(subset, video, frame_count, thumbnails.ravel(), damage.frame_count)


def find_duplicate_clips(
    train_clips: Sequence[ScannedClip], val_clips: Sequence[ScannedClip]
) -> list[tuple[LabelledVideo, LabelledVideo]]:
    """Return (train clip, val clip) for each validation clip that is also in the training set.

    A duplicate overlaps in time in the same file, or is a copy under any name, even a re-encoded one.
    """
    if not train_clips:
        return []
    overlaps = find_overlapping_clips(
        [clip.video for clip in train_clips], [clip.video for clip in val_clips]
    )
    train_by_val = {val_video: train_video for train_video, val_video in overlaps}
    frame_counts = np.array([clip.frame_count for clip in train_clips])
    sparse_signatures = np.array([clip.signature[::_PREFILTER_STRIDE] for clip in train_clips], np.int16)
    for val_clip in val_clips:
        differences = np.abs(sparse_signatures - val_clip.signature[::_PREFILTER_STRIDE]).max(axis=1)
        is_candidate = (frame_counts == val_clip.frame_count) & (differences <= MAX_DUPLICATE_DIFFERENCE)
        for index in np.flatnonzero(is_candidate).tolist():
            train_clip = train_clips[index]
            if cv2.absdiff(train_clip.signature, val_clip.signature).max() <= MAX_DUPLICATE_DIFFERENCE:
                train_by_val.setdefault(val_clip.video, train_clip.video)
                break
    return [(train_video, val_video) for val_video, train_video in train_by_val.items()]
