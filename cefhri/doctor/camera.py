"""Checking a cell's camera topics, from the observations that the `doctor` ROS node prints."""

import subprocess
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from cefhri.config.settings import DEFAULT_CELL, Config
from cefhri.doctor.findings import Finding, Findings
from cefhri.errors import ServiceError
from cefhri.ros_nodes import get_node_command

# The default size of Fast DDS's shared memory segment. Best-effort QoS loses frames that do not fit in it.
LARGE_FRAME_BYTES = 512 * 1024
# A camera must deliver at least this fraction of the model's sample rate.
MIN_RATE_FRACTION = 0.9

NetworkScope = Literal["loopback", "interfaces", "subnet", "elsewhere", "unknown"]
"""From where a publisher can be reached. `_SCOPE_FINDINGS` explains each value."""

_LOCALHOST_HINT = (
    "Start its driver with ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST, or on Humble ROS_LOCALHOST_ONLY=1. "
    "Or let the cell open the camera, with `source:=`."
)
_TRANSPORT_HINT = (
    "Give the driver a Fast DDS profile with more shared memory, or publish smaller or compressed frames."
)
_SCOPE_FINDINGS: dict[NetworkScope, Finding] = {
    "loopback": Finding("ok", "Only this machine can see it."),
    "interfaces": Finding(
        "warn",
        "It is not announced, but its driver answers any machine that names this one as a peer.",
        "Block UDP from other machines in the firewall, or let the cell open the camera, with `source:=`.",
    ),
    "subnet": Finding("fail", "The whole subnet can see its images.", _LOCALHOST_HINT),
    "elsewhere": Finding(
        "warn",
        "It comes from another machine or container, so its images cross a network.",
        "Give that link a network of its own, or use SROS 2.",
    ),
    "unknown": Finding("warn", "Whether the subnet can see it cannot be told from here.", _LOCALHOST_HINT),
}


class CameraObservation(BaseModel):
    """What the `doctor` node observed on one camera's topic. The node prints it as one line of JSON.

    Attributes:
        topic: The fully qualified topic name.
        publisher_scopes: One entry for each publisher.
        is_reliable: Whether every publisher has reliable QoS.
        rate_hz: The rate at which frames arrived.
        frame_count: How many frames arrived.
        frame_bytes: The size of the last frame.
        image_format: The last frame's resolution and encoding.
        warnings: Faults of the frames that do not stop recognition.
        error_message: Why the last frame, or any, could not be decoded, or an empty string.
        error_hint: How to fix that error.
        other_image_topics: All topics on which images are published.
        network_hint: Why the cell's `ros_network` may hide a camera. It is empty or starts with a space.
    """

    topic: str
    publisher_scopes: list[NetworkScope]
    is_reliable: bool
    rate_hz: float = 0
    frame_count: int = 0
    frame_bytes: int = 0
    image_format: str = ""
    warnings: list[str] = []
    error_message: str = ""
    error_hint: str = ""
    other_image_topics: list[str]
    network_hint: str


def build_ros_arguments(cell: str, image_topic: str | None, *, is_cell_named: bool) -> list[str]:
    """Return the remapping arguments that the launch file gives to the nodes of `cell`.

    The launch file puts the default cell in a namespace only if it was named explicitly.
    """
    arguments = []
    if is_cell_named or cell != DEFAULT_CELL:
        arguments += ["-r", f"__ns:=/{cell.replace('-', '_')}"]
    if image_topic:
        arguments += ["-r", f"image:={image_topic}"]
    return arguments


def check_cameras(config: Config, config_path: Path | None, cell: str, ros_arguments: list[str]) -> Findings:
    """Run the `doctor` node in a subprocess, and check its observation of each camera.

    Raises:
        ServiceError: The node failed, usually because ROS is not sourced.
    """
    command = [*get_node_command("doctor"), f"--cell={cell}"]
    if config_path:
        command.append(f"--config={config_path}")
    command += ["--ros-args", *ros_arguments]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if process.returncode:
        last_error_line = process.stderr.strip().rpartition("\n")[2]
        raise ServiceError(
            f"The node that observes the camera failed ({last_error_line}).",
            hint="Source ROS and the workspace.",
        )
    for line in process.stdout.splitlines():
        if line.startswith("{"):
            yield from check_observation(CameraObservation.model_validate_json(line), config)


def check_observation(observation: CameraObservation, config: Config) -> Findings:
    """Check one camera's publishers, QoS, frame rate, encoding and network exposure."""
    publisher_count = len(observation.publisher_scopes)
    if not publisher_count:
        yield _describe_missing_publisher(observation)
        return
    if publisher_count > 1:
        message = f"{observation.topic} has {publisher_count} publishers, whose frames would mix."
        yield Finding("fail", message, "Keep one.")
    yield _check_qos(observation)
    if observation.frame_count or not observation.error_message:
        yield _check_frame_rate(observation, config.model_spec.sample_rate_hz)
    if observation.frame_count or observation.error_message:
        yield _check_encoding(observation)
    for warning in observation.warnings:
        message, _, hint = warning.partition(". ")
        yield Finding("warn", f"{message}.", hint)
    for scope in dict.fromkeys(observation.publisher_scopes):
        yield _check_network_scope(scope, config)


def _describe_missing_publisher(observation: CameraObservation) -> Finding:
    """Return the failure for a topic without a publisher, naming the topics that do have images."""
    message = f"Nothing publishes images on {observation.topic}."
    if observation.other_image_topics:
        message += f" These have images: {', '.join(observation.other_image_topics)}."
    hint = "Start the cell or its camera's driver, in this ROS_DOMAIN_ID, or give --image-topic."
    return Finding("fail", message, hint + observation.network_hint)


def _check_qos(observation: CameraObservation) -> Finding:
    """Warn of best-effort QoS with frames of `LARGE_FRAME_BYTES` or more."""
    if observation.is_reliable or observation.frame_bytes < LARGE_FRAME_BYTES:
        reliability = "reliable" if observation.is_reliable else "best effort"
        return Finding("ok", f"{observation.topic} is {reliability}, and the cell matches that.")
    return Finding(
        "warn",
        f"{observation.topic} is best effort, which loses frames as large as these.",
        f"Make the driver's QoS reliable. {_TRANSPORT_HINT}",
    )


def _check_frame_rate(observation: CameraObservation, sample_rate_hz: float) -> Finding:
    """Fail if no frames arrive, or too few for the model's `sample_rate_hz`."""
    if not observation.frame_count:
        hint = f"Check that the camera is on.{observation.network_hint} {_TRANSPORT_HINT}"
        return Finding("fail", f"No frame arrives on {observation.topic}.", hint)
    if observation.rate_hz < MIN_RATE_FRACTION * sample_rate_hz:
        return Finding(
            "fail",
            f"{observation.rate_hz:.1f} frames arrive in a second, and the model takes {sample_rate_hz:g}.",
            "Raise the camera's frame rate, or lower `model.sample_rate_hz`.",
        )
    return Finding("ok", f"{observation.rate_hz:.1f} frames arrive in a second.")


def _check_encoding(observation: CameraObservation) -> Finding:
    """Fail if the node could not decode the last frame."""
    if observation.error_message:
        return Finding("fail", observation.error_message, observation.error_hint)
    return Finding("ok", f"They are {observation.image_format}.")


def _check_network_scope(scope: NetworkScope, config: Config) -> Finding:
    """Rate a publisher's exposure. Exposure to the subnet is only a warning if the config asks for it."""
    finding = _SCOPE_FINDINGS[scope]
    if scope == "subnet" and config.cell.ros_network == "subnet":
        hint = "Unless another machine needs them, set `cell.ros_network: decisions`."
        return Finding("warn", finding.message, hint)
    return finding
