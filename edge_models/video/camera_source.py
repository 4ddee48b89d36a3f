"""Opening a camera, which is a stream's URL or a V4L2 device, and explaining why that failed."""

import errno
from pathlib import Path
from typing import NamedTuple

import av
from av.container import Flags, InputContainer

from edge_models.errors import VideoError
from edge_models.video.containers import DECODER_OPTIONS, open_input
from edge_models.video.redaction import redact_url
from edge_models.video.tls import diagnose_handshake, get_tls_options

DEFAULT_TIMEOUT_S = 10.0
# TCP is preferred because over UDP, an RTSP camera's lost packets become smeared frames.
_STREAM_OPTIONS = {"rtsp_flags": "prefer_tcp"}
_STREAM_HINT = "Check that a video player opens it."
_DEVICE_HINTS = {
    errno.EINVAL: "Set `cell.capture` to a mode from `v4l2-ctl --list-formats-ext`. If that lists only Bayer "
    "formats of over 8 bits, such as a Jetson CSI camera's RG10, stream it through GStreamer: see "
    "docs/cameras.md.",
    errno.EACCES: "Add this user to the group `video`.",
    errno.EBUSY: "Stop the other program that uses it.",
}
_DEFAULT_DEVICE_HINT = "Check it with `v4l2-ctl --list-devices`."


class CameraSource(NamedTuple):
    """A live camera, and how to open it.

    Attributes:
        address: A stream's URL, which may contain a password, or the path of a V4L2 device.
        size: A device's frame size, such as `1280x720`. None keeps its current one.
        frame_rate_hz: A device's frame rate. None keeps its current one.
        pixel_format: FFmpeg's name of a device's format, such as `mjpeg`. None takes the first usable one.
        certificate_path: A PEM file of the only certificates that a TLS stream may be signed with. None
            trusts the system's authorities.
        timeout_s: How long opening it may take, and the longest interval without a frame.
    """

    address: str
    size: str | None = None
    frame_rate_hz: float | None = None
    pixel_format: str | None = None
    certificate_path: Path | None = None
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __repr__(self) -> str:
        return redact_url(self.address)

    @property
    def is_device(self) -> bool:
        """Whether this is a V4L2 device."""
        return "://" not in self.address


def open_camera(source: CameraSource) -> InputContainer:
    """Open `source`. Reading a device raises `av.BlockingIOError` while it has no frame.

    Raises:
        VideoError: It cannot be opened. The error has no cause, because FFmpeg's holds the whole URL.
    """
    if source.is_device:
        options = _get_device_options(source)
    else:
        options = _STREAM_OPTIONS | get_tls_options(source.address, source.certificate_path, source.timeout_s)
    try:
        return open_input(
            source.address,
            format="v4l2" if source.is_device else None,
            options=DECODER_OPTIONS | options,
            timeout=source.timeout_s,
        )
    except av.FFmpegError as error:
        failure = convert_camera_error(source, error)
        may_be_tls_error = error.errno == errno.EIO
    if may_be_tls_error:
        failure = diagnose_handshake(source.address, source.certificate_path, source.timeout_s) or failure
    raise failure


def convert_camera_error(source: CameraSource, error: av.FFmpegError) -> VideoError:
    """Return a `VideoError` for FFmpeg's `error`, without the credentials of `source`."""
    cause = f"no video for {source.timeout_s:g} s" if isinstance(error, av.ExitError) else error.strerror
    hint = _DEVICE_HINTS.get(error.errno or 0, _DEFAULT_DEVICE_HINT) if source.is_device else _STREAM_HINT
    return VideoError(f"{source} cannot be read as video ({cause}).", hint=hint)


def _get_device_options(source: CameraSource) -> dict[str, str]:
    """Return the options of FFmpeg's V4L2 input for `source`."""
    options = {
        # A blocking device waits for a frame in an ioctl that no timeout interrupts. The flag has no name.
        "fflags": f"+{Flags.non_block.value}",
        "video_size": source.size,
        "framerate": source.frame_rate_hz,
        "input_format": source.pixel_format,
    }
    return {name: str(value) for name, value in options.items() if value}
