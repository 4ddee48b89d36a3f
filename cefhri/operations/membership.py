"""Setting up a plant and managing its members: what `cefhri init`, `enroll`, `revoke` and `acl` do."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.federation.coordinator_service import open_authority
from cefhri.federation.credentials import (
    create_enrollment_request,
    enroll_local_cell,
    initialize_plant,
    install_certificate,
)
from cefhri.storage.process_lock import is_process_lock_held
from fl_coordinator.pki.certificates import compute_fingerprint, encode_pem
from fl_coordinator.storage.members import Member, Role
from fl_coordinator.transport.acl import format_acl
from fl_coordinator.transport.broker import GLOBAL_SETTINGS, LISTENER_SETTINGS

# No more than this is read of a request or certificate file.
MAX_PEM_FILE_BYTES = 64_000


@dataclass(frozen=True)
class PlantSetup:
    """The result of `set_up_plant`."""

    already_existed: bool
    plant_fingerprint: str
    """Of the root key. An operator compares it with the one that a cell shows after its enrolment."""


@dataclass(frozen=True)
class LocalEnrollment:
    """A cell that was enrolled on the coordinator's own machine."""

    key_fingerprint: str
    is_trainer_running: bool
    """If so, it keeps using the key that it started with."""


@dataclass(frozen=True)
class PendingEnrollment:
    """A cell's signing request, which has to be taken to the coordinator."""

    key_fingerprint: str
    request_path: Path


@dataclass(frozen=True)
class IssuedCertificate:
    """A new member, and the file with its certificate chain, which has to be taken to that member."""

    member: Member
    certificate_path: Path


@dataclass(frozen=True)
class CompletedEnrollment:
    """A cell that has installed its certificate."""

    cell: str
    plant_fingerprint: str
    is_trainer_running: bool
    """If so, it keeps using the key that it started with."""


def set_up_plant(config: Config) -> PlantSetup:
    """Create the plant's certificate authority on this machine, unless it exists."""
    already_existed = config.authority_path.exists()
    with closing(initialize_plant(config, cells=())) as authority:
        return PlantSetup(already_existed, compute_fingerprint(authority.certificate.public_key()))


def start_enrollment(
    config: Config, cell: str, *, replace: bool = False
) -> LocalEnrollment | PendingEnrollment:
    """Enrol `cell` if this is the coordinator's machine. Otherwise write its request to `./<cell>.csr`.

    With `replace`, the cell gets a new key.
    """
    if config.authority_path.exists():
        with closing(open_authority(config)) as authority:
            member = enroll_local_cell(config, authority, cell, replace=replace)
        return LocalEnrollment(member.key_fingerprint, _is_trainer_running(config, cell))
    request = create_enrollment_request(config, cell, regenerate_key=replace)
    request_path = Path(f"{cell}.csr")
    request_path.write_bytes(encode_pem(request))
    return PendingEnrollment(compute_fingerprint(request.public_key()), request_path)


def sign_request_file(
    config: Config, request_path: Path, role: Role, *, replace: bool = False
) -> IssuedCertificate:
    """Enrol the sender of the request at `request_path`, and write `<name>.crt` beside that file.

    With `replace`, a member of the same name is revoked.
    """
    with closing(open_authority(config)) as authority:
        member = authority.sign_request(_read_pem_file(request_path), role, replace=replace)
    certificate_path = request_path.with_name(f"{member.name}.crt")
    certificate_path.write_text(member.certificate, encoding="ascii")
    return IssuedCertificate(member, certificate_path)


def complete_enrollment(config: Config, certificate_path: Path) -> CompletedEnrollment:
    """Install the certificate file from `sign_request_file` on the cell that requested it."""
    credentials = install_certificate(config, _read_pem_file(certificate_path))
    return CompletedEnrollment(
        cell=credentials.name,
        plant_fingerprint=compute_fingerprint(credentials.ca_certificate.public_key()),
        is_trainer_running=_is_trainer_running(config, credentials.name),
    )


def revoke_membership(config: Config, name: str) -> None:
    """Revoke the key of the cell or reader `name`. Raise CredentialsError if it is not enrolled."""
    with closing(open_authority(config)) as authority:
        authority.revoke_member(name)


def format_external_acl(config: Config) -> str:
    """Return the ACL file for an external Mosquitto, with its settings and root certificate as comments."""
    with closing(open_authority(config)) as authority:
        root_pem = encode_pem(authority.certificate).decode()
        members = authority.get_members()
    instructions = (
        "In mosquitto.conf, give a listener a certfile, a keyfile, the certificate below as cafile, and:\n"
        f"{LISTENER_SETTINGS}{GLOBAL_SETTINGS}acl_file THIS_FILE\n"
        "From Mosquitto 2.1 on, replace that last line with:\n"
        "plugin /PATH/TO/mosquitto_acl_file.so\nplugin_opt_acl_file THIS_FILE\n"
        "A user is the common name of a client's certificate. Reload Mosquitto whenever this file changes.\n"
        f"{root_pem}"
    )
    comments = "".join(f"# {line}\n" for line in instructions.splitlines())
    return f"{comments}\n{format_acl(config.plant, members.values())}"


def _is_trainer_running(config: Config, cell: str) -> bool:
    """Return whether the trainer node of `cell` is running on this machine."""
    return is_process_lock_held(config.get_cell_directory(cell) / "trainer")


def _read_pem_file(path: Path) -> bytes:
    """Read at most `MAX_PEM_FILE_BYTES` of the file at `path`."""
    with path.open("rb") as file:
        return file.read(MAX_PEM_FILE_BYTES)
