"""Selecting frames by their timestamps."""

import numpy as np
import pytest

from edge_models.video.frame_sampling import FrameSampler, SamplingResult


@pytest.mark.parametrize("seed", range(30))
def test_any_camera_rate_gives_five_samples_a_second(seed):
    rng = np.random.default_rng(seed)
    interval_s = 1 / rng.choice([1, 2, 5, 7.5, 15, 29.97, 60])
    times_s = rng.uniform(0, 2e9) + np.cumsum(interval_s * rng.uniform(0.85, 1.15, 300))
    sampler = FrameSampler(5)
    results = [sampler.select_frame(time_s) for time_s in times_s]
    expected_step_count = 1 + 5 * (times_s[-1] - times_s[0])
    assert abs(sum(result.step_count for result in results) - expected_step_count) <= 1
    assert [result.is_restart for result in results] == [True] + [False] * 299


def test_camera_at_the_sample_rate_has_each_frame_sampled_once():
    times_s = 1.8e9 + np.arange(500) / 5 + np.random.default_rng(0).uniform(-0.02, 0.02, 500)
    sampler = FrameSampler(5)
    assert {sampler.select_frame(time_s).step_count for time_s in times_s} == {1}


@pytest.mark.parametrize("next_time_s", [3.0, 20.0])
def test_backward_jump_or_gap_restarts_the_clock(next_time_s):
    sampler = FrameSampler(5)
    sampler.select_frame(10.0)
    assert sampler.select_frame(next_time_s) == SamplingResult(1, is_restart=True)
    assert sampler.select_frame(next_time_s + 0.2) == SamplingResult(1, is_restart=False)


@pytest.mark.parametrize("seed", range(30))
def test_each_sample_is_a_frame_near_its_tick(seed):
    rng = np.random.default_rng(seed)
    interval_s = 1 / rng.choice([15, 24, 29.97, 60, 240])
    rate_hz = rng.choice([0.5, 5, 7.5])
    times_s = np.cumsum(interval_s * rng.uniform(0.8, 1.2, 2000))
    sampler = FrameSampler(rate_hz)
    sampled_times_s = np.repeat(times_s, [sampler.select_frame(time_s).step_count for time_s in times_s])
    tick_times_s = times_s[0] + np.arange(len(sampled_times_s)) / rate_hz
    assert np.abs(sampled_times_s - tick_times_s).max() < 0.85 * interval_s
