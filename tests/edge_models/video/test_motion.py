"""Motion features."""

import cv2
import numpy as np
import pytest
import torch

from edge_models.nn.descriptor import compute_flow_features
from edge_models.video.motion import FLOW_BIN_COUNT, FLOW_DIM, estimate_clip_motion

GRID = 7


def make_texture(seed, size):
    noise = np.random.default_rng(seed).integers(0, 256, (size // 12, size // 12, 3), np.uint8)
    return cv2.resize(noise, (size, size), interpolation=cv2.INTER_CUBIC)


def make_clip(velocity=(0, 0), background_seed=0, frame_count=2):
    """Return frames of a square that starts up and left of the centre, and moves by `velocity` (x, y)."""
    frames = np.stack([make_texture(background_seed, 224)] * frame_count)
    for index, frame in enumerate(frames):
        left, top = 64 + index * np.array(velocity)
        frame[top : top + 60, left : left + 60] = make_texture(99, 60)
    return frames


def compute_patch_change(frames):
    """Return the change in each patch between the first two of `frames`."""
    return estimate_clip_motion(frames, GRID)[1, FLOW_DIM:].reshape(GRID, GRID)


@pytest.mark.parametrize("velocity", [(6, 0), (-6, 0), (0, 6), (0, -6)])
@pytest.mark.parametrize(("background_seed", "brightness"), [(0, 1), (1, 1), (1, 0.1)])
def test_direction_is_independent_of_background_and_brightness(velocity, background_seed, brightness):
    frames = (brightness * make_clip(velocity, background_seed)).astype(np.uint8)
    mean_flow = estimate_clip_motion(frames, GRID)[1, FLOW_BIN_COUNT : FLOW_BIN_COUNT + 2]
    assert mean_flow @ velocity / np.linalg.norm(mean_flow) / np.linalg.norm(velocity) > 0.95
    patch_change = compute_patch_change(frames)
    assert patch_change[1:5, 1:5].sum() > 0.95 * patch_change.sum()


def test_camera_pan_and_sensor_noise_are_not_movement():
    panned = np.stack([make_texture(0, 336)[:224, left : left + 224] for left in (0, 8)])
    noise = np.random.default_rng(0).normal(0, 3, (2, 224, 224, 3))
    noisy = (make_clip() + noise).clip(0, 255).astype(np.uint8)
    real_change = compute_patch_change(make_clip((6, 0))).sum()
    for frames in (panned, noisy):
        # A pan brings new content into the last column.
        assert compute_patch_change(frames)[:, :-1].sum() < 0.05 * real_change


def test_one_outlier_step_hardly_changes_the_flow_descriptor():
    rightward = torch.tensor(estimate_clip_motion(make_clip((6, 0), frame_count=8), GRID)[1:])
    upward = torch.tensor(estimate_clip_motion(make_clip((0, -6), frame_count=8), GRID)[1:])
    with_outlier = rightward.clone()
    with_outlier[3] = upward[3]
    clean, disturbed, different = compute_flow_features(torch.stack([rightward, with_outlier, upward])[None])[
        0
    ]
    assert (disturbed - clean).norm() < 0.15 * (different - clean).norm()
