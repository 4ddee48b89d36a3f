"""Time Flower's rounds on loopback with TLS. Run this with the Python of a venv that has `flwr`."""

import argparse
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime, timedelta, timezone
from importlib.metadata import version
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from workload import RESULT_FILENAME

SOURCE_DIRECTORY = Path(__file__).resolve().parent
LOOPBACK_HOST = "127.0.0.1"
# The name of the process that exits when the last round has ended.
SERVER_PROCESS = "server"
POLL_INTERVAL_S = 0.2
STOP_TIMEOUT_S = 10
LOG_TAIL_LINE_COUNT = 25

APP_PYPROJECT_TEMPLATE = """
[project]
name = "rounds"
version = "1.0.0"
[tool.flwr.app]
publisher = "cefhri"
components = {{ serverapp = "apps:server_app", clientapp = "apps:client_app" }}
config = {{ client-count = {client_count}, round-count = {round_count}, output-directory = "{directory}" }}
"""
CONNECTION_CONFIG_TEMPLATE = """
[superlink.bench]
address = "{address}"
root-certificates = "{directory}/cert.pem"
"""


class ProcessGroup:
    """Flower's processes, in one process group that is killed when this script exits.

    They run in `work_directory`, and write their logs there. `timeout_s` limits all waits together.
    """

    def __init__(self, work_directory: Path, timeout_s: float) -> None:
        self.work_directory = work_directory
        self._timeout_s = timeout_s
        self._deadline_s = time.monotonic() + timeout_s
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        # The pipe closes however this script exits, even by SIGKILL, and the leader then kills its group.
        self._leader = subprocess.Popen(
            ["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )

    def start_process(self, name: str, *command: object) -> None:
        """Start `command` in the group, with its output in `<name>.log`."""
        # Nothing else is inherited, so no proxy, tracing endpoint or API key can send traffic elsewhere.
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "FLWR_HOME": str(self.work_directory),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            # Flower's default. Polling faster starts a ClientApp sooner, but costs CPU time on every node.
            "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": os.getenv("FLWR_SUPEREXEC_TASK_POLL_INTERVAL", "1"),
        }
        with (self.work_directory / f"{name}.log").open("wb") as log_file:
            self._processes[name] = subprocess.Popen(
                [str(argument) for argument in command],
                cwd=self.work_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                process_group=self._leader.pid,
            )

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Poll until `condition()` is true.

        Raises:
            RuntimeError: A process has exited with a nonzero status.
            TimeoutError: The group's timeout has expired.
        """
        while not condition():
            for name, process in self._processes.items():
                if process.poll():
                    raise RuntimeError(f"Process {name!r} exited with status {process.returncode}.")
            if time.monotonic() > self._deadline_s:
                raise TimeoutError(f"Flower did not finish within --timeout={self._timeout_s:g} seconds.")
            time.sleep(POLL_INTERVAL_S)

    def wait_for_exit(self, name: str) -> None:
        """Wait until the process `name` has exited with status 0."""
        self.wait_until(lambda: self._processes[name].poll() == 0)

    def print_log_tails(self) -> None:
        """Print the last lines of each process's log to standard error."""
        for log_path in sorted(self.work_directory.glob("*.log")):
            lines = log_path.read_text().splitlines()[-LOG_TAIL_LINE_COUNT:]
            print(f"--- {log_path.stem}", *lines, sep="\n", file=sys.stderr)

    def close(self) -> None:
        """Have the leader kill the group, and reap the processes."""
        self._leader.communicate(timeout=STOP_TIMEOUT_S)
        for process in self._processes.values():
            process.wait(STOP_TIMEOUT_S)


def write_certificate(directory: Path) -> None:
    """Write key.pem, and a self-signed cert.pem that is the server's certificate and the clients' root."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=benchmark")
    alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK_HOST))])
    now = datetime.now(timezone.utc)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=1),
    )
    certificate = builder.add_extension(alternative_name, critical=False).sign(key, hashes.SHA256())
    encoding = serialization.Encoding.PEM
    (directory / "cert.pem").write_bytes(certificate.public_bytes(encoding))
    (directory / "key.pem").write_bytes(
        key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct free ports on loopback."""
    with ExitStack() as exit_stack:
        listeners = [exit_stack.enter_context(socket.create_server((LOOPBACK_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def is_listening(port: int) -> bool:
    """Return whether a connection to `port` on loopback succeeds."""
    with socket.socket() as probe_socket:
        probe_socket.settimeout(1)
        return probe_socket.connect_ex((LOOPBACK_HOST, port)) == 0


def start_legacy_runtime(processes: ProcessGroup, client_count: int, round_count: int) -> None:
    """Start the server and the clients of legacy.py."""
    (port,) = find_free_ports(1)
    address = f"{LOOPBACK_HOST}:{port}"
    program = [sys.executable, SOURCE_DIRECTORY / "legacy.py"]
    processes.start_process(SERVER_PROCESS, *program, "server", address, client_count, round_count)
    processes.wait_until(lambda: is_listening(port))
    for client_index in range(client_count):
        processes.start_process(f"client{client_index}", *program, "client", address, client_index)


def start_superlink_runtime(processes: ProcessGroup, client_count: int, round_count: int) -> None:
    """Start a SuperLink, a SuperNode for each client and a SuperExec, and submit the apps of apps.py."""
    port, *node_ports = find_free_ports(1 + client_count)
    address = f"{LOOPBACK_HOST}:{port}"
    directory = processes.work_directory
    shutil.copytree(SOURCE_DIRECTORY, directory / "app")
    (directory / "app" / "pyproject.toml").write_text(
        APP_PYPROJECT_TEMPLATE.format(client_count=client_count, round_count=round_count, directory=directory)
    )
    (directory / "config.toml").write_text(
        CONNECTION_CONFIG_TEMPLATE.format(address=address, directory=directory)
    )

    processes.start_process(
        "superlink",
        "flower-superlink",
        f"--host={LOOPBACK_HOST}",
        f"--port={port}",
        # Otherwise SuperLink starts the ServerApp's SuperExec itself, outside the process group.
        "--isolation=process",
        "--ssl-ca-certfile=cert.pem",
        "--ssl-certfile=cert.pem",
        "--ssl-keyfile=key.pem",
    )
    processes.wait_until(lambda: is_listening(port))
    root_certificate_flag = "--root-certificates=cert.pem"
    for client_index, node_port in enumerate(node_ports):
        processes.start_process(
            f"client{client_index}",
            "flower-supernode",
            f"--superlink={address}",
            root_certificate_flag,
            f"--host={LOOPBACK_HOST}",
            f"--port={node_port}",
            f"--node-config=partition-id={client_index}",
        )
    processes.wait_until(lambda: all(map(is_listening, node_ports)))
    processes.start_process(
        "superexec", "flower-superexec", f"--runtime-api-address={address}", root_certificate_flag
    )
    processes.start_process(SERVER_PROCESS, "flwr", "run", "app", "bench", "--stream")


RUNTIME_STARTERS = {"superlink": start_superlink_runtime, "legacy": start_legacy_runtime}


def time_rounds(processes: ProcessGroup, runtime: str, client_count: int, round_count: int) -> list[float]:
    """Run the workload on `runtime`, and return the duration in seconds of each round after the first."""
    write_certificate(processes.work_directory)
    RUNTIME_STARTERS[runtime](processes, client_count, round_count)
    processes.wait_for_exit(SERVER_PROCESS)
    result_path = processes.work_directory / RESULT_FILENAME
    # `flwr run` exits with status 0 after a failed run too.
    if not result_path.exists():
        raise RuntimeError(f"Flower's run wrote no {RESULT_FILENAME}. The ends of its logs are above.")
    durations_s: list[float] = json.loads(result_path.read_text())
    return durations_s


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=16, help="the number of clients")
    parser.add_argument("--rounds", type=int, default=5, help="including the warm-up, which is not reported")
    parser.add_argument("--runtime", choices=RUNTIME_STARTERS, required=True)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for the whole run")
    arguments = parser.parse_args()
    if arguments.cells < 1:
        parser.error(f"--cells must be at least 1; got {arguments.cells}")
    if arguments.rounds < 2:
        parser.error(f"--rounds must be at least 2; got {arguments.rounds}")
    return arguments


def main() -> None:
    """Time one runtime in a temporary directory, and print one line of JSON."""
    arguments = parse_arguments()
    # SIGTERM raises KeyboardInterrupt, so that the temporary directory is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory() as work_directory,
        closing(ProcessGroup(Path(work_directory), arguments.timeout)) as processes,
    ):
        try:
            durations_s = time_rounds(processes, arguments.runtime, arguments.cells, arguments.rounds)
        except (OSError, RuntimeError):
            processes.print_log_tails()
            raise
    print(json.dumps({"version": version("flwr"), "runtime": arguments.runtime, "round_s": durations_s}))


if __name__ == "__main__":
    main()
