"""A cell's real nodes in child processes, and a node that publishes their camera images."""

import itertools
import os
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rclpy
import yaml
from cefhri_msgs.msg import Action
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from std_msgs.msg import Header

import continuous_coordinator
from cefhri.config.settings import load_config
from cefhri.demo.processes import ProcessGroup
from cefhri.ros_nodes import get_node_command
from cefhri_ros.transport.messages import create_image_message, seconds_to_stamp, stamp_to_seconds
from cefhri_ros.transport.network import LARGE_FRAME_PROFILE
from edge_models.schema import Array
from edge_models.utils.allocator import configure_allocator
from edge_models.video.frame_sampling import FrameSampler
from fl_coordinator.transport.network import find_free_port

CAMERA_RATE_HZ = 30
# After the last frame of a playback, predictions are awaited for this long.
_DRAIN_DURATION_S = 1.0
_IMAGE_QUEUE_DEPTH = 2
_ACTION_QUEUE_DEPTH = 10


def initialize_ros() -> None:
    """Initialize rclpy on localhost only, in a random domain, and with the camera node's DDS profile."""
    os.environ["ROS_DOMAIN_ID"] = str(random.randint(1, 100))
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    os.environ["FASTRTPS_DEFAULT_PROFILES_FILE"] = LARGE_FRAME_PROFILE
    configure_allocator()
    rclpy.init()


def make_image_messages(frames: Sequence[Array]) -> list[Image]:
    """Convert RGB `frames` to messages without timestamps."""
    return [create_image_message(frame, Header()) for frame in frames]


class ReceivedAction(NamedTuple):
    """A prediction of the recognizer, and the Unix time at which the harness received it."""

    arrival_s: float
    message: Action

    @property
    def latency_ms(self) -> float:
        """The time from the frame's timestamp to the prediction's arrival."""
        return 1000 * (self.arrival_s - stamp_to_seconds(self.message.header.stamp))


@dataclass(frozen=True)
class PlaybackResult:
    """The recognizer's performance while images were published. Adding two results pools them."""

    sampled_frame_count: int
    """How many of the published frames were due for sampling."""
    latencies_ms: list[float]
    """One for each frame that got a prediction."""
    cpu_time_s: float
    """The CPU time of the recognizer's process."""
    wall_time_s: float

    def __add__(self, other: "PlaybackResult") -> "PlaybackResult":
        return PlaybackResult(
            self.sampled_frame_count + other.sampled_frame_count,
            self.latencies_ms + other.latencies_ms,
            self.cpu_time_s + other.cpu_time_s,
            self.wall_time_s + other.wall_time_s,
        )

    @property
    def cpu_utilization(self) -> float:
        """The recognizer's mean CPU use, where 1 is one core."""
        return self.cpu_time_s / self.wall_time_s

    def to_metrics(self) -> dict[str, float]:
        """Return the JSON metrics. `used` is the fraction of the `due` frames that got a prediction."""
        p50_ms, p99_ms = np.percentile(self.latencies_ms, (50, 99)).tolist()
        return {
            "due": self.sampled_frame_count,
            "used": len(self.latencies_ms) / self.sampled_frame_count,
            "p50_ms": p50_ms,
            "p99_ms": p99_ms,
            "cpu": self.cpu_utilization,
        }


@dataclass(frozen=True)
class ProcessMonitor:
    """Reads the resource usage of the process `pid` from /proc."""

    pid: int

    def read_cpu_time_s(self) -> float:
        """Return the user and system CPU time that the process has used."""
        # The command name, in parentheses, may contain spaces. utime and stime are fields 14 and 15.
        user_ticks, system_ticks = self._read_file("stat").rpartition(")")[2].split()[11:13]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    def read_resident_mb(self) -> int:
        """Return the current resident set size."""
        return self._read_status_mb("VmRSS")

    def read_peak_resident_mb(self) -> int:
        """Return the peak resident set size."""
        return self._read_status_mb("VmHWM")

    def has_loaded_library(self, name: str) -> bool:
        """Return whether the process has mapped a file whose path contains `name`."""
        return name in self._read_file("maps")

    def _read_status_mb(self, field_name: str) -> int:
        """Return a field of the process's status, converted from KiB."""
        size_kib = int(self._read_file("status").partition(f"{field_name}:")[2].split()[0])
        return round(size_kib * 1024 / 1e6)

    def _read_file(self, filename: str) -> str:
        """Return the text of `/proc/<pid>/<filename>`."""
        return Path(f"/proc/{self.pid}/{filename}").read_text()


class CellHarness:
    """Starts a cell's processes in `work_directory`, publishes its cameras, and receives its predictions.

    `settings` are top-level keys of the cell's config. Call `initialize_ros` first.

    Attributes:
        received_actions: The predictions since the last start of the recognizer or of a playback.
        recognizer_monitor: The monitor of the recognizer's process, which `start_recognizer` sets.
    """

    recognizer_monitor: ProcessMonitor

    def __init__(self, work_directory: Path, **settings: Any) -> None:
        settings["cell"] = {"framing": "frame"} | settings.get("cell", {})
        self._config_path = work_directory / "plant.yaml"
        self._config_path.write_text(
            yaml.safe_dump({"data_dir": "data", "broker": {"port": find_free_port()}} | settings)
        )
        self.config = load_config(self._config_path)
        self.processes = ProcessGroup(work_directory / "logs", environment={})
        self.received_actions: list[ReceivedAction] = []

        self._node = Node("benchmark_harness")
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self._node)
        cameras = self.config.cell.effective_cameras
        self._publishers = [
            self._node.create_publisher(Image, camera.topic, _IMAGE_QUEUE_DEPTH) for camera in cameras
        ]
        for camera in cameras:
            topic = camera.qualify_name("action")
            self._node.create_subscription(Action, topic, self._on_action, _ACTION_QUEUE_DEPTH)
        # These mirror the recognizer's samplers, to count the frames that it should process.
        self._samplers = [FrameSampler(self.config.model_spec.sample_rate_hz) for _ in cameras]

    def close(self) -> None:
        """Stop all processes, and destroy the harness's node."""
        self.processes.close()
        self._node.destroy_node()

    def advertise_clock(self) -> None:
        """Create a `/clock` publisher, with which the recognizer accepts timestamps at any rate."""
        self._node.create_publisher(Clock, "/clock", 1)

    def start_recognizer(self, image: Image) -> float:
        """Start the recognizer, and publish `image` until its first prediction. Return the seconds taken.

        Raises:
            SystemExit: The recognizer has exited. The message is its log.
        """
        start_s = time.monotonic()
        process = self._start_process("recognizer", get_node_command("recognizer"))
        self.recognizer_monitor = ProcessMonitor(process.pid)
        self.received_actions.clear()
        while not self.received_actions:
            if process.poll() is not None:
                raise SystemExit(self.processes.read_log("recognizer"))
            self._publish_image(image, time.time())
            self.spin_for(1 / CAMERA_RATE_HZ)
        return time.monotonic() - start_s

    def stop_recognizer(self) -> None:
        """Stop the recognizer, and receive its last predictions, which must not count for the next one."""
        self.processes.stop("recognizer")
        self.spin_for(_DRAIN_DURATION_S)

    def start_training(self) -> None:
        """Start the trainer and a coordinator without early stopping, and wait for a training round."""
        self._start_process("coordinator", [sys.executable, continuous_coordinator.__file__])
        self._start_process("trainer", get_node_command("trainer"))
        while not self.count_training_rounds():
            self.processes.poll()

    def stop_training(self) -> None:
        """Stop the trainer and the coordinator."""
        self.processes.stop("trainer", "coordinator")

    def count_training_rounds(self) -> int:
        """Return how many training rounds the coordinator has started. Thread-safe."""
        return self.processes.read_log("coordinator").count(continuous_coordinator.TRAINING_ROUND_MARKER)

    def publish_and_wait(self, image: Image, timestamp_s: float) -> None:
        """Publish `image` on the first camera, and wait for a prediction."""
        self.received_actions.clear()
        self._publish_image(image, timestamp_s)
        while not self.received_actions:
            self._executor.spin_once(timeout_sec=1)

    def play_images(
        self, images: Sequence[Image], duration_s: float, rate_hz: float = CAMERA_RATE_HZ, warmup_s: float = 0
    ) -> PlaybackResult:
        """Publish `images` in a loop on every camera, for `warmup_s` and then for `duration_s`.

        Each image is stamped just before it is published. CPU and wall time exclude the warm-up.
        """
        # A gap makes the recognizer's samplers restart at the same frame as the harness's.
        self.spin_for(1.1 * self._samplers[0].max_gap_s)
        self.received_actions.clear()
        frame_count = round((warmup_s + duration_s) * rate_hz)
        warmup_frame_count = round(warmup_s * rate_hz)
        sampled_frame_count = 0
        initial_cpu_time_s = 0.0
        start_s = time.time()
        for frame_index, image in enumerate(itertools.islice(itertools.cycle(images), frame_count)):
            self._spin_until(start_s + frame_index / rate_hz)
            if frame_index == warmup_frame_count:
                initial_cpu_time_s = self.recognizer_monitor.read_cpu_time_s()
            sampled_frame_count += self._publish_on_all_cameras(image)
        cpu_time_s = self.recognizer_monitor.read_cpu_time_s() - initial_cpu_time_s
        wall_time_s = time.time() - start_s - warmup_s
        self.spin_for(_DRAIN_DURATION_S)
        latencies_ms = [action.latency_ms for action in self.received_actions]
        return PlaybackResult(sampled_frame_count, latencies_ms, cpu_time_s, wall_time_s)

    def spin_for(self, duration_s: float) -> None:
        """Receive predictions for `duration_s`."""
        self._spin_until(time.time() + duration_s)

    def _spin_until(self, deadline_s: float) -> None:
        """Receive predictions until the Unix time `deadline_s`."""
        while (remaining_s := deadline_s - time.time()) > 0:
            self._executor.spin_once(timeout_sec=remaining_s)

    def _start_process(self, name: str, command: Sequence[str]) -> subprocess.Popen[str]:
        """Start `command` with the cell's config, as the process `name`."""
        return self.processes.start(name, [*command, "--config", str(self._config_path)])

    def _publish_on_all_cameras(self, image: Image) -> int:
        """Publish `image` with the current time on each camera. Return on how many it is due for sampling."""
        sampled_count = 0
        for camera_index, sampler in enumerate(self._samplers):
            timestamp_s = time.time()
            self._publish_image(image, timestamp_s, camera_index)
            if sampler.select_frame(timestamp_s).step_count:
                sampled_count += 1
        return sampled_count

    def _publish_image(self, image: Image, timestamp_s: float, camera_index: int = 0) -> None:
        """Stamp `image` in place with `timestamp_s`, and publish it on one camera."""
        image.header.stamp = seconds_to_stamp(timestamp_s)
        self._publishers[camera_index].publish(image)

    def _on_action(self, message: Action) -> None:
        """Record a prediction with its arrival time."""
        self.received_actions.append(ReceivedAction(time.time(), message))
