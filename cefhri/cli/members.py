"""The commands `cefhri init`, `enroll`, `revoke` and `acl`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.options import ConfigFile

if TYPE_CHECKING:
    from cefhri.config.settings import Config
    from cefhri.operations.membership import (
        CompletedEnrollment,
        IssuedCertificate,
        LocalEnrollment,
        PendingEnrollment,
    )

_RESTART_REMINDER = "The cell is running. If it had another key until now, restart it."


def init_plant(config_path: ConfigFile = None) -> None:
    """Set up a plant on the coordinator's machine, with a certificate authority of its own."""
    from cefhri.config.settings import load_config
    from cefhri.operations.membership import set_up_plant

    config = load_config(config_path)
    setup = set_up_plant(config)
    outcome = "was set up already" if setup.already_existed else "is set up"
    print(f"The plant {config.plant} {outcome}, in {config.coordinator_directory}.")
    print(f"Its fingerprint is {setup.plant_fingerprint}.")
    print("Next, run `cefhri enroll CELL` on each cell.")


def enroll_member(
    cell: Annotated[str | None, typer.Argument(help="On a cell: make its key and a request.")] = None,
    request_path: Annotated[
        Path | None, typer.Option("--request", help="On the coordinator: admit this request.", metavar="FILE")
    ] = None,
    certificate_path: Annotated[
        Path | None, typer.Option("--certificate", help="On the cell again: take the answer.", metavar="FILE")
    ] = None,
    is_reader: Annotated[
        bool, typer.Option("--reader", help="Admit a PLC or MES, to read decisions only.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Use a new key, and revoke the one that has this name.")
    ] = False,
    config_path: ConfigFile = None,
) -> None:
    """Admit a cell, in three steps. On the coordinator's own machine, the first does all three."""
    from cefhri.config.settings import load_config
    from cefhri.operations import membership

    if sum(argument is not None for argument in (cell, request_path, certificate_path)) != 1:
        raise typer.BadParameter("Give one of CELL, --request and --certificate.")
    if is_reader and not request_path:
        raise typer.BadParameter("--reader goes with --request.")
    config = load_config(config_path)
    if certificate_path:
        _print_completed_enrollment(membership.complete_enrollment(config, certificate_path))
    elif request_path:
        issued_certificate = membership.sign_request_file(
            config, request_path, "reader" if is_reader else "cell", replace=replace
        )
        _print_issued_certificate(issued_certificate, config)
    elif cell is not None:
        enrolment = membership.start_enrollment(config, cell, replace=replace)
        if isinstance(enrolment, membership.LocalEnrollment):
            _print_local_enrollment(cell, enrolment, config)
        else:
            _print_pending_enrollment(cell, enrolment, replace=replace)


def revoke_member(
    name: Annotated[str, typer.Argument(help="A cell or a reader.")], config_path: ConfigFile = None
) -> None:
    """Remove a member. It gets nothing more, even on a connection that is open."""
    from cefhri.config.settings import load_config
    from cefhri.operations.membership import revoke_membership

    config = load_config(config_path)
    revoke_membership(config, name)
    print(f"{name} is revoked.")
    _print_acl_reminder(config)


def print_acl(config_path: ConfigFile = None) -> None:
    """Print the ACL file that a plant's own Mosquitto needs, with its settings as comments."""
    from cefhri.config.settings import load_config
    from cefhri.operations.membership import format_external_acl

    print(format_external_acl(load_config(config_path)), end="")


def _print_local_enrollment(cell: str, enrolment: "LocalEnrollment", config: "Config") -> None:
    """Print the key of a cell that was enrolled on the coordinator's machine, and any reminders."""
    print(f"{cell} is enrolled on this machine, with the key {enrolment.key_fingerprint}.")
    if enrolment.is_trainer_running:
        print(_RESTART_REMINDER)
    _print_acl_reminder(config)


def _print_pending_enrollment(cell: str, enrolment: "PendingEnrollment", *, replace: bool) -> None:
    """Print the result of the first step, and the command for the second."""
    path = enrolment.request_path
    replace_flag = " --replace" if replace else ""
    print(
        f"{cell} has made the key {enrolment.key_fingerprint}. "
        f"Take {path}, which holds no secret, to the coordinator.\n"
        f"There, run `cefhri enroll --request {path}{replace_flag}`."
    )


def _print_issued_certificate(issued_certificate: "IssuedCertificate", config: "Config") -> None:
    """Print the result of the second step and, for a cell, the command for the third."""
    member = issued_certificate.member
    path = issued_certificate.certificate_path
    print(f"{member.name} is admitted, with the key {member.key_fingerprint}. Its certificate is {path}.")
    if member.role == "reader":
        print("It holds the plant's certificate too.")
    else:
        print(f"Run `cefhri enroll --certificate {path.name}` on the cell.")
    _print_acl_reminder(config)


def _print_completed_enrollment(enrolment: "CompletedEnrollment") -> None:
    """Print the result of the third step, with the plant's fingerprint for the operator to compare."""
    print(
        f"{enrolment.cell} is enrolled. "
        f"The plant's fingerprint is {enrolment.plant_fingerprint}, as `cefhri init` must show too."
    )
    if enrolment.is_trainer_running:
        print(_RESTART_REMINDER)


def _print_acl_reminder(config: "Config") -> None:
    """Remind the operator of an external broker that its ACL has to be updated."""
    if config.broker.external:
        print("Your broker must now be given the output of `cefhri acl`. Until then, it admits whom it did.")
