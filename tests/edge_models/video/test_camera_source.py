"""Opening cameras: TLS certificates, credentials in URLs, and an emulated V4L2 device."""

import os
import subprocess
import sys
import traceback
from contextlib import closing
from pathlib import Path

import pytest

import dev_support
from dev_support.camera_servers import send_mjpeg, serve_camera, write_self_signed_certificate
from edge_models.errors import VideoError
from edge_models.video.camera_source import CameraSource
from edge_models.video.decoding import decode_frames
from edge_models.video.live import read_live_frames
from edge_models.video.redaction import redact_url

READ_DEVICE_SCRIPT = """
import sys
from edge_models.errors import VideoError
from edge_models.video.camera_source import CameraSource
from edge_models.video.live import read_live_frames
try:
    for _, frame in read_live_frames(CameraSource(sys.argv[1], "64x48", 50, "yuyv422", timeout_s=2)):
        print(frame.width, frame.height)
except VideoError as error:
    print(error)
"""


def read_first_width(url, certificate_path=None):
    with closing(read_live_frames(CameraSource(url, certificate_path=certificate_path))) as frames:
        return next(frames)[1].width


@pytest.fixture(scope="module")
def read_fake_device(tmp_path_factory):
    """Return a function that reads a device with the given format code in a new process, until it fails."""
    directory = tmp_path_factory.mktemp("v4l2")
    library_path = directory / "fake_v4l2.so"
    source_path = Path(dev_support.__file__).with_name("fake_v4l2.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library_path, source_path], check=True)
    (directory / "fake-video").touch()

    def read_device(format_code):
        return subprocess.run(
            [sys.executable, "-c", READ_DEVICE_SCRIPT, directory / "fake-video"],
            env=os.environ | {"LD_PRELOAD": str(library_path), "FAKE_V4L2_FORMAT": format_code},
            capture_output=True,
            text=True,
            timeout=60,
            check=True,
        )

    return read_device


def test_device_gets_its_mode_survives_a_corrupted_buffer_and_times_out(read_fake_device):
    result = read_fake_device("YUYV")
    *sizes, error_message = result.stdout.splitlines()
    assert set(sizes) == {"64 48"}
    assert result.stderr.startswith("rate 50")
    assert error_message.endswith("fake-video sent no decodable video for 2 s.")


def test_raw_bayer_device_is_refused_with_the_alternative(read_fake_device):
    assert "RG10, stream it through GStreamer" in read_fake_device("RG10").stdout


def test_self_signed_certificate_is_named_and_only_that_one_can_be_trusted(tmp_path):
    certificate_path = write_self_signed_certificate(tmp_path / "camera.pem")
    other_path = write_self_signed_certificate(tmp_path / "other.pem")
    with serve_camera(send_mjpeg, certificate_path) as url:
        for trusted_path in (None, other_path):
            with pytest.raises(
                VideoError, match=r"self.signed certificate.*SHA-256.*cell.capture.certificate"
            ):
                read_first_width(url, trusted_path)
        assert read_first_width(url, certificate_path) == 192
        with pytest.raises(VideoError, match=r"missing\.pem cannot be read"):
            read_first_width(url, tmp_path / "missing.pem")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"valid_days": -1}, "has expired"), ({"common_name": "127.0.0.1"}, "subject alternative name")],
)
def test_unusable_trusted_certificate_is_explained(fields, cause, tmp_path):
    certificate_path = write_self_signed_certificate(tmp_path / "camera.pem", **fields)
    with serve_camera(send_mjpeg, certificate_path) as url, pytest.raises(VideoError, match=cause):
        read_first_width(url, certificate_path)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:p@secret@cam/live?token=secret", "rtsp://cam"),
        ("rtsp://cam:554/user=admin_password=secret_channel=1", "rtsp://cam:554"),
        ("http://[::1]:80?secret", "http://[::1]:80"),
        ("rtsp://admin:12/secret@cam/live", "rtsp://..."),
        ("rtsp://cam/live?password=a@secret/", "rtsp://..."),
        ("rtsp://admin:secret", "rtsp://..."),
        ("rtsp://cam;password=secret", "rtsp://..."),
        ("admin:secret@rtsp://cam", "the camera's URL"),
    ],
)
def test_only_the_scheme_and_host_of_a_url_are_shown(url, expected):
    assert redact_url(url) == expected


def test_password_reaches_neither_an_error_nor_its_causes_nor_the_output(capfd):
    path = "/user=admin_password=" + "hunter2"
    with (
        serve_camera(lambda file, _: file.write(b"Access denied")) as url,
        pytest.raises(VideoError) as raised,
    ):
        read_first_width(url + path)
    assert raised.value.__context__ is None
    assert "hunter2" not in "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])
    with pytest.raises(VideoError, match="the given path, which resembles a URL"):
        next(decode_frames(Path("camera" + path)))
