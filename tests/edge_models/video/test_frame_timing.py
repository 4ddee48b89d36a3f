"""Choosing between timestamps and arrival times, for live cameras and recordings."""

import numpy as np
import pytest

from edge_models.video.frame_sampling import FrameSampler
from edge_models.video.frame_timing import LiveTimeResolver, resolve_recorded_times
from edge_models.video.timestamp_faults import FrameTimes

EPOCH_S = 1.7e9
SAMPLE_RATE_HZ = 5


def add_noise(times_s, amplitude_s):
    return times_s + np.random.default_rng(0).uniform(-amplitude_s, amplitude_s, len(times_s))


# Each maps the true times, from 0, to the timestamps.
FAULTY_CLOCKS = {
    "zero": lambda times_s: 0 * times_s,
    "frozen": lambda times_s: EPOCH_S + 0 * times_s,
    "crawling": lambda times_s: 1.6 + np.floor(times_s) * 1e-9,
    "whole seconds": lambda times_s: EPOCH_S + np.floor(times_s),
    "repeated": lambda times_s: EPOCH_S + times_s[np.arange(len(times_s)) // 3 * 3],
    "backwards": lambda times_s: EPOCH_S - times_s,
    "stuck seconds field": lambda times_s: EPOCH_S + times_s % 1,
    "two clocks": lambda times_s: EPOCH_S + times_s + 37 * (np.floor(times_s) % 2),
    "jumping forwards": lambda times_s: EPOCH_S + times_s + 5 * np.floor(times_s),
    "jitter": lambda times_s: add_noise(EPOCH_S + times_s, 0.5),
    "jitter on an old date": lambda times_s: add_noise(EPOCH_S - 1e6 + times_s, 0.5),
    "random": lambda times_s: add_noise(EPOCH_S + 0 * times_s, 1e6),
    **{
        f"{factor}x": lambda times_s, factor=factor: EPOCH_S + factor * times_s
        for factor in (0.001, 0.1, 0.5, 1.5, 2, 10, 1000)
    },
}
# Each maps the true times to the arrival times.
VALID_DELIVERIES = {
    "constant offset": lambda times_s: times_s + 5000,
    "jitter": lambda times_s: np.maximum.accumulate(add_noise(times_s, 0.3)),
    "slight drift": lambda times_s: times_s * 1.02,
    "clock step": lambda times_s: times_s + 3600 * (times_s > 4),
    "slowly drained backlog": lambda times_s: np.where(
        times_s < 3, times_s, np.maximum(times_s, 6 + (times_s - 3) / 2)
    ),
    **{
        f"bursts of {period_s} s": lambda times_s, period_s=period_s: (
            (times_s // period_s + 1) * period_s + times_s % period_s / 10
        )
        for period_s in (0.3, 1, 2, 4)
    },
}


def make_times(duration_s, rate_hz=30):
    return np.arange(round(duration_s * rate_hz)) / rate_hz


def count_samples(times_s):
    """Return the number of samples and of restarts."""
    sampler = FrameSampler(SAMPLE_RATE_HZ)
    return np.sum([sampler.select_frame(time_s) for time_s in times_s], axis=0).tolist()


def resolve_live(timestamps_s, arrivals_s, *, is_playback=False):
    """Return the time and the fault at each frame."""
    resolver = LiveTimeResolver()
    resolver.monitor.is_playback = is_playback
    pairs = zip(timestamps_s.tolist(), arrivals_s.tolist(), strict=True)
    return zip(*((resolver.resolve_time(*pair), resolver.monitor.fault) for pair in pairs), strict=True)


def resolve_recorded(timestamps_s, arrivals_s):
    pairs = zip(timestamps_s.tolist(), arrivals_s.tolist(), strict=True)
    return [
        time_s for time_s, _ in resolve_recorded_times(((FrameTimes(*pair), 0, None) for pair in pairs), "")
    ]


@pytest.mark.parametrize("rate_hz", [5, 30])
@pytest.mark.parametrize("clock", FAULTY_CLOCKS)
def test_faulty_timestamps_are_replaced_by_arrival_times(clock, rate_hz, caplog):
    true_times_s = make_times(20, rate_hz)
    timestamps_s, arrivals_s = FAULTY_CLOCKS[clock](true_times_s), add_noise(EPOCH_S + true_times_s, 0.005)
    times_s, faults = resolve_live(timestamps_s, arrivals_s)
    assert all(faults[5 * rate_hz :])
    assert count_samples(times_s[5 * rate_hz :]) == [pytest.approx(75, abs=1), 1]
    assert count_samples(resolve_recorded(timestamps_s, arrivals_s)) == [pytest.approx(100, abs=1), 1]
    assert "timed by when they were recorded" in caplog.text


@pytest.mark.parametrize("clock", FAULTY_CLOCKS)
def test_timestamps_may_fail_and_recover_in_mid_stream(clock):
    true_times_s = make_times(30)
    is_faulty = (true_times_s >= 8) & (true_times_s < 16)
    arrivals_s = EPOCH_S + true_times_s
    timestamps_s = np.where(is_faulty, FAULTY_CLOCKS[clock](true_times_s - 8) + 8, arrivals_s)
    times_s, faults = resolve_live(timestamps_s, arrivals_s + 0.02)
    assert not any(faults[: 8 * 30])
    assert all(faults[13 * 30 : 16 * 30])
    assert list(times_s[22 * 30 :]) == timestamps_s[22 * 30 :].tolist()
    assert count_samples(resolve_recorded(timestamps_s, arrivals_s)) == [pytest.approx(150, abs=1), 1]


@pytest.mark.parametrize("duration_s", [0.6, 1, 2, 3])
@pytest.mark.parametrize("clock", ["0.1x", "0.5x", "2x", "10x", "1000x", "frozen", "backwards"])
def test_short_recording_with_faulty_timestamps_keeps_its_duration(clock, duration_s):
    true_times_s = make_times(duration_s)
    times_s = resolve_recorded(FAULTY_CLOCKS[clock](true_times_s), EPOCH_S + true_times_s)
    assert times_s == pytest.approx(true_times_s, abs=1e-3)


@pytest.mark.parametrize("duration_s", [5, 30])
@pytest.mark.parametrize("rate_hz", [1, 5, 30])
@pytest.mark.parametrize("delivery", VALID_DELIVERIES)
def test_valid_timestamps_are_kept_however_frames_are_delivered(delivery, rate_hz, duration_s):
    true_times_s = make_times(duration_s, rate_hz)
    timestamps_s, arrivals_s = EPOCH_S + true_times_s, EPOCH_S + VALID_DELIVERIES[delivery](true_times_s)
    times_s, faults = resolve_live(timestamps_s, arrivals_s)
    assert not any(faults)
    assert list(times_s) == timestamps_s.tolist()
    assert resolve_recorded(timestamps_s, arrivals_s) == pytest.approx(true_times_s, abs=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_bursts_of_random_length_are_no_fault(seed):
    true_times_s = make_times(60)
    release_times_s = np.cumsum(np.random.default_rng(seed).uniform(0.05, 2.5, 200))
    arrivals_s = release_times_s[np.searchsorted(release_times_s, true_times_s)]
    arrivals_s += (true_times_s - arrivals_s) / 50
    assert not any(list(resolve_live(EPOCH_S + true_times_s, EPOCH_S + arrivals_s))[1])


@pytest.mark.parametrize(
    ("interval_s", "age_s"), [(0, 0), (1e-9, 0), (0.004, 0), (0.33, 0), (3, 0), (0.02, 1e6), (0.2, 1e6)]
)
def test_arrival_times_of_a_converter_are_not_used(interval_s, age_s):
    true_times_s = make_times(60)
    arrivals_s = EPOCH_S + age_s + interval_s * np.arange(len(true_times_s))
    assert resolve_recorded(EPOCH_S + true_times_s, arrivals_s) == pytest.approx(true_times_s, abs=1e-3)


@pytest.mark.parametrize("playback_rate", [0.1, 0.5, 2])
def test_playback_at_another_rate_keeps_valid_timestamps_and_replaces_frozen_ones(playback_rate):
    timestamps_s = 1 + make_times(20)
    arrivals_s = EPOCH_S + timestamps_s / playback_rate
    times_s, _ = resolve_live(timestamps_s, arrivals_s, is_playback=True)
    assert list(times_s) == timestamps_s.tolist()
    times_s, _ = resolve_live(0 * timestamps_s + 1, arrivals_s, is_playback=True)
    assert times_s[-1] == arrivals_s[-1]


@pytest.mark.parametrize("error_s", [-EPOCH_S - 4, -30, -0.1, 0.9, 1e6])
def test_one_wrong_timestamp_does_not_restart_the_stream(error_s):
    arrivals_s = EPOCH_S + make_times(10)
    timestamps_s = arrivals_s.copy()
    timestamps_s[120] += error_s
    times_s, faults = resolve_live(timestamps_s, arrivals_s)
    assert not any(faults)
    assert count_samples(times_s) == count_samples(resolve_recorded(timestamps_s, arrivals_s)) == [50, 1]


@pytest.mark.parametrize(("step_s", "restart_count"), [(-100, 2), (1, 1), (100, 2)])
def test_one_clock_step_is_no_fault_and_adds_no_samples_to_a_recording(step_s, restart_count):
    true_times_s = make_times(10)
    timestamps_s = EPOCH_S + true_times_s + step_s * (true_times_s >= 4)
    times_s, faults = resolve_live(timestamps_s, EPOCH_S + true_times_s)
    assert not any(faults)
    assert times_s[-1] == timestamps_s[-1]
    assert count_samples(resolve_recorded(timestamps_s, EPOCH_S + true_times_s)) == [50, restart_count]


@pytest.mark.parametrize("index", [0, -1])
def test_wrong_first_or_last_timestamp_does_not_restart_a_recording(index):
    arrivals_s = EPOCH_S + make_times(10)
    timestamps_s = arrivals_s.copy()
    timestamps_s[index] = 0
    assert count_samples(resolve_recorded(timestamps_s, arrivals_s)) == [50, 1]


def test_recording_whose_clocks_agree_is_read_less_than_a_second_ahead():
    timestamps_s = EPOCH_S + make_times(20)
    read_indices = []

    def generate_frames():
        for index, times in enumerate(zip(timestamps_s, add_noise(timestamps_s, 0.01), strict=True)):
            read_indices.append(index)
            yield FrameTimes(*times), 0, index

    assert max(read_indices[-1] - index for _, index in resolve_recorded_times(generate_frames(), "")) < 30
