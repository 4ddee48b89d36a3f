"""A network camera on loopback, and certificates for it."""

import datetime
import itertools
import socketserver
import ssl
import threading
from contextlib import contextmanager, suppress

import av
import cv2
import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from dev_support.numbered_videos import RATE_HZ, add_video_stream, encode_frame, make_numbered_frame

_HTTP_HEADER = b"HTTP/1.0 200 OK\r\n\r\n"
_AUDIO_RATE_HZ = 48_000


@contextmanager
def serve_camera(send_stream, key_pair_path=None):
    """Serve HTTP, or HTTPS with a PEM key pair, and yield the URL.

    For each request, `send_stream(file, wait_for_next_frame)` writes the response's body. The second argument
    sleeps for one frame period, and raises `ConnectionError` when the server stops.
    """
    stop_event = threading.Event()
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if key_pair_path:
        tls_context.load_cert_chain(key_pair_path)

    def wait_for_next_frame():
        if stop_event.wait(1 / RATE_HZ):
            raise ConnectionError

    def handle_request(connection, *_):
        with suppress(OSError, av.FFmpegError):
            if key_pair_path:
                connection = tls_context.wrap_socket(connection, server_side=True)
            with connection, connection.makefile("wb", buffering=0) as file:
                if connection.recv(4096):
                    file.write(_HTTP_HEADER)
                    send_stream(file, wait_for_next_frame)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle_request) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if key_pair_path else 'http'}://127.0.0.1:{server.server_address[1]}"
        finally:
            stop_event.set()
            server.shutdown()


def send_mjpeg(file, wait_for_next_frame, is_damaged=lambda index: False):
    """Send numbered frames as multipart JPEG, with zeros in place of those for which `is_damaged` is true."""
    for index in itertools.count():
        jpeg = cv2.imencode(".jpg", make_numbered_frame(index))[1].tobytes()
        file.write(b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg))
        file.write((bytes(len(jpeg)) if is_damaged(index) else jpeg) + b"\r\n")
        wait_for_next_frame()


def send_mpegts(file, wait_for_next_frame, has_video=lambda index: True):
    """Send endless audio as MPEG-TS, with the numbered H.264 frames for which `has_video` is true."""
    options = {"flush_packets": "1", "max_interleave_delta": "1", "max_delay": "0"}
    with av.open(file, "w", format="mpegts", container_options=options) as container:
        video_stream = add_video_stream(container, tune="zerolatency")
        audio_stream = container.add_stream("mp2", _AUDIO_RATE_HZ, layout="mono")
        samples = np.zeros((1, _AUDIO_RATE_HZ // RATE_HZ), np.int16)
        for index in itertools.count():
            if has_video(index):
                container.mux(encode_frame(video_stream, index, index))
            audio_frame = av.AudioFrame.from_ndarray(samples, layout="mono")
            audio_frame.sample_rate, audio_frame.pts = _AUDIO_RATE_HZ, index * samples.size
            container.mux(audio_stream.encode(audio_frame))
            wait_for_next_frame()


def write_self_signed_certificate(path, common_name="IP Camera", valid_days=1):
    """Write a certificate for `common_name`, followed by its key, as PEM. Return `path`."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    now = datetime.datetime.now(datetime.timezone.utc)
    validity = (now - datetime.timedelta(days=9), now + datetime.timedelta(days=valid_days))
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    pem = serialization.Encoding.PEM
    path.write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path
