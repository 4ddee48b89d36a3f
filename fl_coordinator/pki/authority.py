"""The plant's certificate authority, which enrols, renews and revokes members."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.x509.oid import NameOID

from fl_coordinator.errors import CredentialsError
from fl_coordinator.pki import certificates
from fl_coordinator.pki.certificates import PrivateKey, PublicKey
from fl_coordinator.protocol.limits import NAME_PATTERN
from fl_coordinator.protocol.wire_model import sanitize_text
from fl_coordinator.storage.members import Member, MemberStore, Role

COORDINATOR_USERNAME = "coordinator"

_DAY_S = 86_400
_YEAR_S = 365 * _DAY_S
ROOT_LIFETIME_S = 50 * _YEAR_S
# A reader is a PLC or a similar device, which cannot install a renewed certificate by itself.
CERTIFICATE_LIFETIME_S: dict[Role, int] = {"cell": _YEAR_S, "reader": 20 * _YEAR_S}
# A cell's certificate is renewed at this age, so a cell may be offline for eleven months.
RENEWAL_AGE_S = 30 * _DAY_S
# 2026-01-01. An earlier time is from a clock that has not been set.
_MIN_VALID_TIME_S = 1_767_225_600


class CertificateAuthority:
    """The root key of `plant` and its members, in the database at `path`.

    With `create`, the database and the root key are created unless they exist.

    Attributes:
        certificate: The root certificate.

    Raises:
        CredentialsError: If the plant has not been set up, and `create` is false.
    """

    def __init__(self, path: Path, plant: str, *, create: bool = False) -> None:
        self.path = path
        self.plant = plant
        if not create and not path.exists():
            raise self._build_uninitialized_error()
        self._store = MemberStore(path)
        if create:
            self._store.verify_integrity()
            if self._store.get_root_pem() is None:
                self._store.initialize_root(_generate_root_pem(plant))
        root_pem = self._store.get_root_pem()
        if root_pem is None:
            raise self._build_uninitialized_error()
        self._key = certificates.load_key(root_pem)
        self.certificate = x509.load_pem_x509_certificate(root_pem)

    def get_members(self) -> dict[str, Member]:
        """Return the members that are not revoked, keyed and sorted by name."""
        return {member.name: member for member in self._store.list_members()}

    def sign_request(self, request_pem: bytes, role: Role = "cell", *, replace: bool = False) -> Member:
        """Enrol the sender of a certificate signing request, of which only the key and the name are used.

        Signing the same request again changes nothing. With `replace`, a member of that name is revoked.

        Raises:
            CredentialsError: If the request is invalid, or its name or key is already in use.
        """
        name, public_key = _parse_signing_request(request_pem)
        key_fingerprint = certificates.compute_fingerprint(public_key)
        with self._store.begin_transaction():
            existing_member = self._store.find_member(name)
            if existing_member:
                if existing_member.role == role and existing_member.key_fingerprint == key_fingerprint:
                    return existing_member
                if not replace:
                    raise CredentialsError(
                        f"{name} is enrolled already.",
                        hint="Use another name, or --replace to revoke its old key.",
                    )
                self._store.mark_revoked(name, time.time())
            if self._store.has_key(key_fingerprint):
                raise CredentialsError(
                    "That request's key was revoked, or belongs to another member.",
                    hint=f"Make a new one with `cefhri enroll {name} --replace`.",
                )
            member = self._certify_member(name, role, public_key, _get_issue_time_s())
            self._store.add_member(member)
        return member

    def revoke_member(self, name: str) -> None:
        """Revoke the key of the member `name`. Raise CredentialsError if it is not enrolled."""
        if not self._store.mark_revoked(name, time.time()):
            raise CredentialsError(f"{name!r} is not enrolled.", hint="`cefhri status` lists those that are.")

    def renew_certificates(self, wall_time_s: float) -> None:
        """Reissue, for the same key, each cell's certificate that is older than `RENEWAL_AGE_S`."""
        expiry_threshold_s = wall_time_s + CERTIFICATE_LIFETIME_S["cell"] - RENEWAL_AGE_S
        renewed_members = []
        for member in self._store.list_expiring_cells(expiry_threshold_s):
            public_key = x509.load_pem_x509_certificate(member.certificate.encode()).public_key()
            renewed_members.append(self._certify_member(member.name, member.role, public_key, wall_time_s))
        self._store.update_certificates(renewed_members)

    def issue_credentials(self, hosts: Sequence[str] = (), key: PrivateKey | None = None) -> bytes:
        """Issue credentials for the coordinator or, with `hosts`, for a broker at those hosts.

        Returns:
            PEM with `key` (by default a new one), its certificate and the root certificate.
        """
        key = key or certificates.generate_key()
        subject = certificates.build_subject(self.plant, "broker" if hosts else COORDINATOR_USERNAME)
        # The cells' certificates keep this one valid while the clock is behind, and after it is corrected.
        cell_expiries_s = [member.expiry_s for member in self._store.list_members() if member.role == "cell"]
        expiry_s = max([time.time() + CERTIFICATE_LIFETIME_S["cell"], *cell_expiries_s])
        certificate = self._issue_certificate(subject, key.public_key(), expiry_s, hosts)
        return certificates.encode_pem(key, certificate, self.certificate)

    def sign_message(self, payload: bytes) -> bytes:
        """Return the root key's signature of `payload`, followed by `payload`."""
        return certificates.sign_message(self._key, payload)

    def poll_external_changes(self) -> bool:
        """Return whether another process changed the members since the last call, or True on the first."""
        return self._store.poll_external_changes()

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy of the database, which includes the root key, to `path`."""
        self._store.copy_to(path)

    def close(self) -> None:
        """Close the database."""
        self._store.close()

    def _certify_member(self, name: str, role: Role, public_key: PublicKey, wall_time_s: float) -> Member:
        """Issue a client certificate whose lifetime starts at `wall_time_s`. Nothing is stored."""
        key_fingerprint = certificates.compute_fingerprint(public_key)
        subject = certificates.build_subject(self.plant, key_fingerprint, name)
        certificate = self._issue_certificate(subject, public_key, wall_time_s + CERTIFICATE_LIFETIME_S[role])
        chain = certificates.encode_pem(certificate, self.certificate).decode()
        return Member(name, role, key_fingerprint, certificates.get_expiry(certificate), chain)

    def _issue_certificate(
        self, subject: x509.Name, public_key: PublicKey, expiry_s: float, hosts: Sequence[str] = ()
    ) -> x509.Certificate:
        """Sign a client certificate or, with `hosts`, a server certificate with the root key."""
        issuer = self.certificate.subject
        return certificates.issue_certificate(subject, public_key, expiry_s, self._key, issuer, hosts)

    def _build_uninitialized_error(self) -> CredentialsError:
        """Build the error for a plant that has no root key on this machine."""
        return CredentialsError(
            f"The plant {self.plant} has not been set up in {self.path.parent}.",
            hint="Run `cefhri init` on the coordinator.",
        )


def _get_issue_time_s() -> float:
    """Return the Unix time, or raise CredentialsError if a certificate issued at it would be expired."""
    wall_time_s = time.time()
    if wall_time_s < _MIN_VALID_TIME_S:
        raise CredentialsError(
            f"The system clock is in {time.gmtime(wall_time_s).tm_year}, so a new certificate would expire "
            "as soon as it is corrected.",
            hint="Set the clock, and run the command again.",
        )
    return wall_time_s


def _generate_root_pem(plant: str) -> bytes:
    """Generate a root key and its self-signed certificate, as PEM."""
    key = certificates.generate_key()
    subject = certificates.build_subject(plant, "cefhri authority")
    certificate = certificates.issue_certificate(
        subject, key.public_key(), _get_issue_time_s() + ROOT_LIFETIME_S, key
    )
    return certificates.encode_pem(key, certificate)


def _parse_signing_request(request_pem: bytes) -> tuple[str, PublicKey]:
    """Verify an untrusted certificate signing request, and return its common name and public key."""
    try:
        request = x509.load_pem_x509_csr(request_pem)
        if not request.is_signature_valid:
            raise ValueError("The request's signature is invalid.")
        name = certificates.get_subject_attribute(request.subject, NameOID.COMMON_NAME)
        public_key = request.public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise CredentialsError(
            "The file is not a valid certificate request.",
            hint="Give the file that `cefhri enroll CELL` made.",
        ) from error
    if not re.fullmatch(NAME_PATTERN, name):
        raise CredentialsError(
            f"The request's name (CN) is {sanitize_text(name)!r}.",
            hint="It must start with a letter and hold only letters, digits, - and _.",
        )
    return name, public_key
