"""Reading live streams from servers on loopback."""

import functools
import itertools
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from dev_support.camera_servers import send_mjpeg, send_mpegts, serve_camera
from dev_support.numbered_videos import read_frame_index
from dev_support.waiting import wait_until
from edge_models.errors import VideoError
from edge_models.video.camera_source import CameraSource
from edge_models.video.capture_clock import CaptureClock
from edge_models.video.decoding import convert_to_rgb
from edge_models.video.live import read_live_frames


def get_index(frame):
    return read_frame_index(convert_to_rgb(frame))


@pytest.mark.parametrize("send_stream", [send_mjpeg, send_mpegts])
def test_slow_consumer_skips_to_recent_frames(send_stream):
    send_times_s = []

    def send_and_record(file, wait_for_next_frame):
        def record_time_and_wait():
            send_times_s.append(time.time())
            wait_for_next_frame()

        send_stream(file, record_time_and_wait)

    with serve_camera(send_and_record) as url, closing(read_live_frames(CameraSource(url))) as frames:
        next(frames)
        sent_count = len(send_times_s)
        wait_until(lambda: len(send_times_s) > sent_count + 60)
        resumed_s = time.time()
        time_s, frame = next(frames)
    assert get_index(frame) > sent_count + 25
    assert abs(time_s - send_times_s[get_index(frame)]) < abs(resumed_s - send_times_s[sent_count]) / 2


def test_damaged_frame_does_not_end_the_connection(caplog):
    damage_event = threading.Event()
    damaged_indices = []

    def is_damaged(index):
        if damage_event.is_set() and not damaged_indices:
            damaged_indices.append(index)
        return index in damaged_indices

    with serve_camera(functools.partial(send_mjpeg, is_damaged=is_damaged)) as url:
        for _, frame in read_live_frames(CameraSource(url)):
            damage_event.set()
            if damaged_indices and get_index(frame) > damaged_indices[0] + 1:
                break
    assert "Dropped" in caplog.text


def test_wrong_content_length_does_not_end_the_connection():
    damage_event = threading.Event()
    sent_event = threading.Event()

    def send_stream(file, wait_for_next_frame):
        def send_damage_and_wait():
            if damage_event.is_set() and not sent_event.is_set():
                file.write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: 99\r\n\r\ncut off\r\n")
                sent_event.set()
            wait_for_next_frame()

        send_mjpeg(file, send_damage_and_wait)

    with serve_camera(send_stream) as url, closing(read_live_frames(CameraSource(url))) as frames:
        next(frames)
        damage_event.set()
        sent_event.wait()
        assert len(list(itertools.islice(frames, 10))) == 10


@pytest.mark.parametrize("fault", ["only audio", "only undecodable packets"])
def test_stream_without_decodable_video_times_out(fault):
    fault_event = threading.Event()
    if fault == "only audio":
        send_stream = functools.partial(send_mpegts, has_video=lambda _: not fault_event.is_set())
    else:
        send_stream = functools.partial(send_mjpeg, is_damaged=lambda _: fault_event.is_set())
    with serve_camera(send_stream) as url, pytest.raises(VideoError, match="sent no decodable video for 3 s"):
        for _ in read_live_frames(CameraSource(url, timeout_s=3)):
            fault_event.set()


def test_packets_that_were_buffered_during_a_pause_keep_their_age():
    clock = CaptureClock("camera")
    capture_times_s = 500 + np.arange(500) / 25
    arrivals_s = capture_times_s + np.random.default_rng(0).uniform(0, 0.03, 500)
    arrivals_s[100:300] = capture_times_s[299]
    estimates_s = list(map(clock.estimate_capture_time, capture_times_s - 77, arrivals_s))
    assert estimates_s == pytest.approx(capture_times_s, abs=0.12)


@pytest.mark.parametrize(
    "timestamps_s", [itertools.repeat(5.0), np.arange(200) / 125], ids=["frozen", "slow"]
)
def test_wrong_clock_is_replaced_by_arrival_times(timestamps_s, caplog):
    arrivals_s = np.arange(200) / 25
    estimates_s = list(map(CaptureClock("camera").estimate_capture_time, timestamps_s, arrivals_s))
    assert estimates_s[100:] == arrivals_s[100:].tolist()
    assert caplog.text.count("stamped on arrival") == 1


def test_restarted_clock_delays_no_frame():
    arrivals_s = np.arange(200) / 25
    estimates_s = list(map(CaptureClock("camera").estimate_capture_time, arrivals_s % 3, arrivals_s))
    assert estimates_s == pytest.approx(arrivals_s)
