"""Concatenating a dataset's clips for a camera node."""

import numpy as np
import pytest

from cefhri.demo.camera_video import write_clip_sequence
from cefhri.demo.workcell import LIVE_REPEAT_COUNT
from dev_support.synthetic import write_video
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource


def test_clips_keep_their_aspect_ratio_and_are_resampled(tmp_path):
    clip_paths = [
        write_video(tmp_path / "wide.mp4", np.full((10, 32, 64, 3), 200, np.uint8), rate_hz=10),
        write_video(tmp_path / "square.mp4", np.full((5, 48, 48, 3), 200, np.uint8), rate_hz=5),
    ]
    write_clip_sequence(tmp_path / "camera.mp4", clip_paths, rate_hz=5, seed=0)
    masks = [frame.read()[..., 0] > 100 for frame in read_frames(VideoSource(tmp_path / "camera.mp4"))]
    aspect_ratios = sorted(mask.any(axis=0).sum() / mask.any(axis=1).sum() for mask in masks)
    assert aspect_ratios == pytest.approx([1] * 5 * LIVE_REPEAT_COUNT + [2] * 5 * LIVE_REPEAT_COUNT)
