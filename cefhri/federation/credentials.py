"""A cell's key and certificates. The key is generated on the cell, and never leaves it.

Enrolment has three steps: `create_enrollment_request` on the cell, `CertificateAuthority.sign_request` on the
coordinator, and `install_certificate` on the cell again.
"""

from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.oid import NameOID

from cefhri.config.settings import Config
from cefhri.storage.paths import CREDENTIALS_DIRECTORY
from edge_models.errors import InvalidArgumentError, StorageError
from edge_models.utils.files import atomic_write
from fl_coordinator.pki import certificates
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.storage.members import Member
from fl_coordinator.transport.mqtt_connection import ConnectionSettings


class ClientCredentials:
    """The key, certificate and root certificate of an enrolled cell, loaded from the file at `path`.

    Raises:
        StorageError: If `cell` is not enrolled, or its file is corrupted.
    """

    def __init__(self, config: Config, cell: str) -> None:
        self.name = cell
        self.path = get_credentials_path(config, cell)
        self._config = config
        if not self.path.exists():
            raise StorageError(
                f"{cell} is not enrolled in {config.plant}.", hint=f"Run `cefhri enroll {cell}`."
            )
        pem = self.path.read_bytes()
        try:
            self._key = certificates.load_key(pem)
            self.certificate, self.ca_certificate = x509.load_pem_x509_certificates(pem)
        except ValueError as error:
            raise StorageError(
                f"{self.path} is damaged.", hint=f"Delete it, and enrol {cell} again."
            ) from error

    @property
    def expiry_s(self) -> int:
        """When the cell's certificate expires, as Unix time."""
        return certificates.get_expiry(self.certificate)

    @property
    def connection_settings(self) -> ConnectionSettings:
        """The settings with which the cell connects to the plant's broker."""
        broker = self._config.broker
        host, port = broker.address
        ca_path = broker.ca_file if broker.external else self.path
        return ConnectionSettings(host, port, self._config.plant, self.path, ca_path)

    def renew_certificate(self, chain_pem: str) -> None:
        """Store the renewed certificate in `chain_pem`. The root certificate stays as it is.

        Raises:
            InvalidArgumentError: If `chain_pem` is not a valid chain.
            StorageError: If the certificate is for another key than the one that was loaded.
        """
        certificate, _ = _parse_chain(chain_pem.encode())
        if certificate.public_key() != self._key.public_key():
            raise StorageError(
                f"The key of {self.name} has been replaced.", hint="Restart the cell, or enrol it again."
            )
        if certificate != self.certificate:
            write_private_file(
                self.path, certificates.encode_pem(self._key, certificate, self.ca_certificate)
            )
            self.certificate = certificate


def get_credentials_path(config: Config, cell: str) -> Path:
    """Return the path of the PEM file that an enrolled `cell` has."""
    return config.get_cell_directory(cell) / CREDENTIALS_DIRECTORY / "credentials.pem"


def create_enrollment_request(
    config: Config, cell: str, *, regenerate_key: bool = False
) -> x509.CertificateSigningRequest:
    """Create a signing request for a pending key, which is stored beside any key that is in use.

    Repeated calls reuse the pending key, unless `regenerate_key` is set.
    """
    key_path = _get_pending_key_path(config, cell)
    if regenerate_key or not key_path.exists():
        write_private_file(key_path, certificates.encode_pem(certificates.generate_key()))
    key = certificates.load_key(key_path.read_bytes())
    return certificates.create_signing_request(key, config.plant, cell)


def install_certificate(config: Config, chain_pem: bytes) -> ClientCredentials:
    """Store a certificate chain from the coordinator, with the pending or current key that it certifies.

    Raises:
        InvalidArgumentError: If `chain_pem` is invalid, or is for another plant or another machine's key.
    """
    certificate, ca_certificate = _parse_chain(chain_pem)
    plant = certificates.get_subject_attribute(certificate.subject, NameOID.ORGANIZATION_NAME)
    cell = certificates.get_subject_attribute(certificate.subject, NameOID.ORGANIZATIONAL_UNIT_NAME)
    if plant != config.plant:
        raise InvalidArgumentError(
            f"That certificate is for the plant {plant!r}, not {config.plant}.", hint="Check --config."
        )
    pending_key_path = _get_pending_key_path(config, cell)
    credentials_path = get_credentials_path(config, cell)
    for key_path in filter(Path.exists, (pending_key_path, credentials_path)):
        key = certificates.load_key(key_path.read_bytes())
        if key.public_key() == certificate.public_key():
            write_private_file(credentials_path, certificates.encode_pem(key, certificate, ca_certificate))
            if key_path == pending_key_path:
                pending_key_path.unlink()
            return ClientCredentials(config, cell)
    raise InvalidArgumentError(
        "That certificate is not for a key on this machine.",
        hint=f"Take it to where `cefhri enroll {cell}` ran.",
    )


def enroll_local_cell(
    config: Config, authority: CertificateAuthority, cell: str, *, replace: bool = False
) -> Member:
    """Run all three steps of enrolment for a cell on the coordinator's machine.

    A cell that is already enrolled keeps its key, unless `replace` is set.
    """
    member = authority.get_members().get(cell)
    installed_fingerprint = _get_installed_fingerprint(config, cell)
    if replace or member is None or member.key_fingerprint != installed_fingerprint:
        request = create_enrollment_request(config, cell, regenerate_key=replace)
        member = authority.sign_request(certificates.encode_pem(request), replace=replace)
    install_certificate(config, member.certificate.encode())
    return member


def initialize_plant(config: Config, cells: Iterable[str]) -> CertificateAuthority:
    """Create the certificate authority unless it exists, and enrol `cells`, all on this machine."""
    authority = CertificateAuthority(config.authority_path, config.plant, create=True)
    for cell in cells:
        enroll_local_cell(config, authority, cell)
    return authority


def write_private_file(path: Path, content: bytes) -> None:
    """Atomically write a file that only its owner can read."""
    with atomic_write(path) as temporary_path:
        temporary_path.touch(0o600)
        temporary_path.write_bytes(content)


def _parse_chain(chain_pem: bytes) -> tuple[x509.Certificate, x509.Certificate]:
    """Parse a cell's certificate and the root certificate, and verify that the second issued the first."""
    try:
        certificate, ca_certificate = x509.load_pem_x509_certificates(chain_pem)
        certificate.verify_directly_issued_by(ca_certificate)
    except (ValueError, TypeError, InvalidSignature, x509.InvalidVersion) as error:
        raise InvalidArgumentError(
            "That is not a cell's certificate.", hint="Give the file that `cefhri enroll --request` made."
        ) from error
    return certificate, ca_certificate


def _get_installed_fingerprint(config: Config, cell: str) -> str | None:
    """Return the fingerprint of the key in the credentials of `cell`, or None if it has none."""
    if not get_credentials_path(config, cell).exists():
        return None
    return certificates.compute_fingerprint(ClientCredentials(config, cell).certificate.public_key())


def _get_pending_key_path(config: Config, cell: str) -> Path:
    """Return the path of the key whose certificate has been requested but not installed."""
    return get_credentials_path(config, cell).with_name("requested.key")
