"""Verifying a camera's TLS certificate, and naming the cause when FFmpeg rejects it."""

import ipaddress
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes

from edge_models.errors import VideoError
from edge_models.video.redaction import redact_url

_DEFAULT_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322, "tls": 443}

_Endpoint = tuple[str, int]


def get_tls_options(url: str, certificate_path: Path | None, timeout_s: float) -> dict[str, str]:
    """Return FFmpeg's options for verifying the server of `url`, or of a URL that it redirects to.

    A server that presents one of the certificates in `certificate_path` is pinned: its name need not match
    the URL, as a camera's seldom does. A certificate that one of them signed must match it.

    Raises:
        VideoError: `certificate_path` is unreadable.
    """
    # Before version 9, FFmpeg verifies nothing by default.
    options = {"tls_verify": "1"}
    # The TLS library in PyAV's wheels looks for the authorities where its build machine had them.
    if trust_path := certificate_path or ssl.get_default_verify_paths().cafile:
        options["ca_file"] = str(trust_path)
    if certificate_path and (endpoint := _parse_endpoint(url)):
        trusted_certificates = _load_certificates(certificate_path)
        certificate = _fetch_certificate(endpoint, timeout_s)
        if certificate and certificate in trusted_certificates and (name := _get_host_name(certificate)):
            options["verifyhost"] = name
    return options


def diagnose_handshake(url: str, certificate_path: Path | None, timeout_s: float) -> VideoError | None:
    """Return an error that says why the certificate of `url` is rejected, or None if that is not the fault.

    FFmpeg reports only an I/O error, so this repeats the handshake. It sends no request and no credentials.
    """
    endpoint = _parse_endpoint(url)
    certificate = _fetch_certificate(endpoint, timeout_s) if endpoint else None
    if endpoint is None or certificate is None:
        return None
    is_pinned = certificate_path is not None and certificate in _load_certificates(certificate_path)
    context = ssl.create_default_context(cafile=certificate_path)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = not is_pinned
    try:
        _perform_handshake(context, endpoint, timeout_s)
    except ssl.SSLCertVerificationError as error:
        cause = error.verify_message.rstrip(".")
    except OSError:
        return None
    else:
        if not is_pinned or _get_host_name(certificate):
            return None
        cause = "it has neither a host name nor a subject alternative name"
    message = f"The TLS certificate of {redact_url(url)} is rejected ({cause})."
    if is_pinned:
        return VideoError(message, hint="Check both clocks, or create a new certificate on the camera.")
    fingerprint = certificate.fingerprint(hashes.SHA256()).hex(":").upper()
    return VideoError(
        message,
        hint=f"If the camera's own has the SHA-256 fingerprint {fingerprint}, save it as a PEM file and set "
        "`cell.capture.certificate` to that: see docs/cameras.md.",
    )


def _parse_endpoint(url: str) -> _Endpoint | None:
    """Return the host and port of a URL that uses TLS, or None if it does not or they are ambiguous."""
    parts = urlsplit(redact_url(url))
    try:
        port = parts.port
    except ValueError:
        return None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or not parts.hostname.strip("."):
        return None
    return parts.hostname, port or _DEFAULT_PORTS[parts.scheme]


def _load_certificates(path: Path) -> list[x509.Certificate]:
    """Parse the PEM file at `path`, or raise `VideoError`."""
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it holds no PEM certificate"
        raise VideoError(
            f"{path} cannot be read ({cause}).", hint="Correct `cell.capture.certificate`."
        ) from error


def _fetch_certificate(endpoint: _Endpoint, timeout_s: float) -> x509.Certificate | None:
    """Return the unverified certificate that `endpoint` presents, or None if the handshake fails."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    try:
        return x509.load_der_x509_certificate(_perform_handshake(context, endpoint, timeout_s))
    except (OSError, ValueError):
        return None


def _perform_handshake(context: ssl.SSLContext, endpoint: _Endpoint, timeout_s: float) -> bytes:
    """Connect to `endpoint`, and return its certificate as DER. Raise `OSError` on failure."""
    with (
        socket.create_connection(endpoint, timeout_s) as connection,
        context.wrap_socket(connection, server_hostname=endpoint[0]) as tls_connection,
    ):
        return tls_connection.getpeercert(binary_form=True) or b""


def _get_host_name(certificate: x509.Certificate) -> str | None:
    """Return a name or an address that `certificate` is valid for, or None."""
    for extension in certificate.extensions:
        if isinstance(names := extension.value, x509.SubjectAlternativeName):
            for name in (
                *names.get_values_for_type(x509.DNSName),
                *names.get_values_for_type(x509.IPAddress),
            ):
                return str(name)
    for attribute in certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME):
        try:
            # GnuTLS compares an address only with the alternative names.
            ipaddress.ip_address(attribute.value)
        except ValueError:
            return str(attribute.value)
    return None
