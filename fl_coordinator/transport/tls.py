"""Verifying a broker's certificate, and explaining a failure."""

import ssl
from pathlib import Path

from fl_coordinator.errors import CredentialsError

# OpenSSL's X509_V_ERR codes for the checks of VERIFY_X509_STRICT, which is a default from Python 3.13 on.
_STRICT_CHECK_CODES = range(80, 95)
# X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH.
_NAME_MISMATCH_CODES = (62, 64)


def create_tls_context(ca_path: Path | None) -> ssl.SSLContext:
    """Create a TLS client context that trusts `ca_path`, or the system's trust store if it is None."""
    try:
        return ssl.create_default_context(cafile=ca_path)
    except OSError as error:
        raise CredentialsError(
            f"{ca_path} holds no certificate ({error}).", hint="Check that file."
        ) from error


def get_verification_hint(error: ssl.SSLCertVerificationError) -> str:
    """Return what the user can do about a broker's certificate that failed verification with `error`."""
    if error.verify_code in _STRICT_CHECK_CODES:
        return (
            "Python 3.13 and later enforce RFC 5280, which certificates from Mosquitto's documented commands "
            "violate. Issue the CA again with `keyUsage=critical,keyCertSign` and critical basicConstraints, "
            "and the broker's certificate with `authorityKeyIdentifier=keyid`. See docs/security.md."
        )
    if error.verify_code in _NAME_MISMATCH_CODES:
        return (
            "`broker.host` must be a subjectAltName of the broker's certificate. Use the coordinator's "
            "`broker.host`, or issue an external broker's certificate again."
        )
    return "Check `broker` in the config and this machine's clock. If the plant is new, enrol again."
