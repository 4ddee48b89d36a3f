"""The HTTP server of a page. It runs on a thread, and uses TLS unless it listens on loopback."""

import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from fastapi import FastAPI

from fl_coordinator.errors import CredentialsError, NetworkError
from fl_coordinator.pki import certificates
from fl_coordinator.storage.files import write_file_atomically
from fl_coordinator.transport.network import is_loopback

SELF_SIGNED_LIFETIME_S = 20 * 365 * 86_400
_MAX_COMMON_NAME_LENGTH = 64
_WILDCARD_HOSTS = ("0.0.0.0", "::")
_SHUTDOWN_TIMEOUT_S = 3

log = logging.getLogger(__name__)


@contextmanager
def serve_app(
    app: FastAPI, host: str, port: int, certificate_directory: Path, certificate_path: Path | None = None
) -> Iterator[str]:
    """Serve `app` from a thread, and yield its URL. Port 0 selects a free port.

    `certificate_path` is a PEM file with a key and its certificate. Without one, a server that is not on
    loopback uses a self-signed certificate, which it keeps in `certificate_directory`.

    Raises:
        CredentialsError: If the certificate cannot be loaded.
        NetworkError: If the address cannot be bound.
    """
    public_host = socket.gethostname() if host in _WILDCARD_HOSTS else host
    if not certificate_path and not is_loopback(host):
        certificate_path = certificate_directory / "page.pem"
        _ensure_self_signed_certificate(certificate_path, public_host)
    server = uvicorn.Server(_load_server_config(app, certificate_path))
    listener = _create_listener(host, port)
    thread = threading.Thread(target=server.run, args=([listener],), name="page", daemon=True)
    url = _format_url(public_host, listener.getsockname()[1], uses_tls=certificate_path is not None)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join(_SHUTDOWN_TIMEOUT_S)
        listener.close()


def _load_server_config(app: FastAPI, certificate_path: Path | None) -> uvicorn.Config:
    """Build uvicorn's config, and load the certificate now so that an error is raised on this thread."""
    server_config = uvicorn.Config(
        app,
        log_config=None,
        log_level=logging.ERROR,
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        ws="none",
        ssl_certfile=certificate_path,
        timeout_graceful_shutdown=1,
    )
    try:
        server_config.load()
    except OSError as error:
        cause = "it lacks a certificate or its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise CredentialsError(
            f"{certificate_path} cannot be used ({cause}).", hint="Give one PEM file with both."
        ) from error
    return server_config


def _create_listener(host: str, port: int) -> socket.socket:
    """Bind a listening TCP socket. Raise NetworkError if that fails."""
    address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=address_family)
    except OSError as error:
        # The errors of name resolution have negative numbers, which os.strerror does not know.
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise NetworkError(
            f"The page cannot listen at {host}:{port} ({cause}).", hint="Give it another port."
        ) from error
    # Connections inherit this option. Without it, each response's body would follow its header by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_url(host: str, port: int, *, uses_tls: bool) -> str:
    """Return the URL of a server's root, with an IPv6 `host` in brackets."""
    scheme = "https" if uses_tls else "http"
    url_host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{url_host}:{port}/"


def _ensure_self_signed_certificate(path: Path, host: str) -> None:
    """Write a key and a certificate for `host` to `path` unless it exists, and log its fingerprint."""
    if not path.exists():
        key = certificates.generate_key()
        subject = certificates.build_subject("cefhri", host[:_MAX_COMMON_NAME_LENGTH])
        expiry_s = time.time() + SELF_SIGNED_LIFETIME_S
        certificate = certificates.issue_certificate(
            subject, key.public_key(), expiry_s, key, issuer=subject, hosts=[host]
        )
        write_file_atomically(path, certificates.encode_pem(key, certificate))
    try:
        fingerprint = x509.load_pem_x509_certificate(path.read_bytes()).fingerprint(hashes.SHA256())
    except ValueError as error:
        raise CredentialsError(
            f"{path} is damaged.", hint="Delete it, and the page makes another."
        ) from error
    log.info("A browser will ask about the page's certificate. Its SHA-256 is %s.", fingerprint.hex())
