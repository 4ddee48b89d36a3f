"""The parameter-free feature groups of a causal model's descriptor: mover, slope and flow."""

import torch
from torch import Tensor
from torch.nn import functional

from edge_models.schema import WINDOW_LENGTH
from edge_models.video.motion import FLOW_BIN_COUNT, FLOW_DIM

FLOW_GROUP_DIM = 2 * FLOW_BIN_COUNT + 9
"""The length of the output of `compute_flow_features`."""
# Added to every patch's change, so that a static scene is pooled uniformly.
_BASELINE_CHANGE = 0.02
# Two steps have a similarity of 0.5 at this squared distance between the square roots of their histograms.
_HALF_SIMILARITY_DISTANCE = 0.2


def pool_moving_patches(patch_tokens: Tensor, motion: Tensor) -> Tensor:
    """Average each frame's normalised patch tokens, weighted by how much each patch changed.

    The shapes are [batch, time, patches, width] and [batch, time, values] -> [batch, time, width].
    """
    weights = motion[:, :, None, FLOW_DIM:] + _BASELINE_CHANGE
    normalized = functional.layer_norm(patch_tokens.float(), patch_tokens.shape[-1:])
    return ((weights / weights.sum(dim=-1, keepdim=True)) @ normalized)[:, :, 0]


def compute_slope_features(feature_windows: Tensor) -> Tensor:
    """Return the linear trend of the unit-length features over each window.

    The shapes are [batch, time, window, features] -> [batch, time, features].
    """
    ramp = torch.linspace(-1, 1, WINDOW_LENGTH, device=feature_windows.device)
    return (functional.normalize(feature_windows, dim=-1) * ramp[:, None]).mean(dim=2)


def compute_flow_features(motion_windows: Tensor) -> Tensor:
    """Return statistics of the optical flow over each window's steps.

    The shapes are [batch, time, steps, values] -> [batch, time, FLOW_GROUP_DIM]. The last feature is the
    stillness, which is 1 if nothing moved and falls towards 0.
    """
    histograms = motion_windows[..., :FLOW_BIN_COUNT]
    step_flows = motion_windows[..., FLOW_BIN_COUNT:FLOW_DIM]
    patch_changes = motion_windows[..., FLOW_DIM:]
    histogram_roots = histograms.sqrt()
    step_weights = _compute_step_weights(histogram_roots)

    def compute_mean(x: Tensor) -> Tensor:
        return (step_weights * x).sum(dim=2)

    def compute_std(x: Tensor) -> Tensor:
        return compute_mean((x - compute_mean(x)[:, :, None]).square()).sqrt()

    mean_flow = compute_mean(step_flows)
    # Divided by the speed, a direction is the same near the camera and far from it.
    speed = mean_flow[..., 2:].sum(dim=-1, keepdim=True) + 0.05
    flow_statistics = [mean_flow, compute_std(step_flows[..., :2]), mean_flow[..., :1].abs()]
    direction = torch.cat(flow_statistics, dim=-1) / speed
    stillness = _BASELINE_CHANGE / (_BASELINE_CHANGE + patch_changes.mean(dim=(2, 3))[..., None])
    return torch.cat(
        [compute_mean(histograms).sqrt(), compute_std(histogram_roots), direction, speed.log(), stillness],
        dim=-1,
    )


def _compute_step_weights(histogram_roots: Tensor) -> Tensor:
    """Weight each step by its similarity to the window's other steps, [batch, time, steps, 1].

    Otherwise an outlier, such as a flash or the end of the previous action, would put the whole window out of
    distribution.
    """
    distances = (histogram_roots[:, :, :, None] - histogram_roots[:, :, None]).square().sum(dim=-1)
    similarities = 1 / (1 + (distances / _HALF_SIMILARITY_DISTANCE).square())
    weights = similarities.sum(dim=-1, keepdim=True) ** 3
    return weights / weights.sum(dim=2, keepdim=True)
