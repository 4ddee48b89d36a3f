"""The Mosquitto broker that a coordinator runs as a child process."""

import logging
import os
import re
import resource
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from fl_coordinator.errors import NetworkError
from fl_coordinator.pki import certificates
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.protocol.limits import LOOPBACK_HOST, MAX_MESSAGE_BYTES
from fl_coordinator.storage.files import write_file_atomically
from fl_coordinator.transport.acl import format_acl
from fl_coordinator.transport.mosquitto_installation import (
    find_mosquitto,
    format_acl_settings,
    get_apparmor_hint,
)
from fl_coordinator.transport.network import is_loopback

START_TIMEOUT_S = 10.0
PORT_TIMEOUT_S = 2.0
_OPEN_FILE_LIMIT = 1 << 16
_NOBODY_ID = 65534
_LOG_TAIL_LINE_COUNT = 4

# The lines of mosquitto.conf that a plant needs in any broker, an external one too.
LISTENER_SETTINGS = "require_certificate true\nuse_identity_as_username true\n"
GLOBAL_SETTINGS = (
    "allow_anonymous false\n"
    f"max_packet_size {MAX_MESSAGE_BYTES + 1000}\n"
    "max_queued_messages 10000\n"
    "set_tcp_nodelay true\n"
)

log = logging.getLogger(__name__)


def with_parent_death_signal(command: Sequence[str], *, drop_root: bool = False) -> list[str]:
    """Wrap `command` so that the kernel sends it SIGTERM when this process ends, even by SIGKILL.

    With `drop_root`, a command that root starts runs as the user `nobody`.
    """
    user_options = []
    if drop_root and os.geteuid() == 0:
        user_options = [f"--reuid={_NOBODY_ID}", f"--regid={_NOBODY_ID}", "--clear-groups"]
    return ["setpriv", *user_options, "--pdeathsig", "TERM", *command]


class MosquittoBroker:
    """A Mosquitto process that accepts only the members of `authority`. A context manager that runs it.

    `host` is the address at which clients reach it. Unless that is loopback, it listens on all interfaces.
    """

    def __init__(self, authority: CertificateAuthority, port: int, host: str = LOOPBACK_HOST) -> None:
        self.port = port
        self._authority = authority
        self._hosts = sorted({host, LOOPBACK_HOST})
        # The key is constant, because a reload reads the certificate and then the key. If the key changed
        # between the two reads, no client could connect.
        self._key = certificates.generate_key()
        self._config_directory = authority.path.parent / "broker"
        self._acl_settings = ""
        self._process: subprocess.Popen[str] | None = None

    def __enter__(self) -> "MosquittoBroker":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def format_config(self) -> str:
        """Return the content of mosquitto.conf."""
        bind_addresses = sorted({LOOPBACK_HOST if host == "localhost" else host for host in self._hosts})
        if not all(map(is_loopback, bind_addresses)):
            # A listener without an address binds to all interfaces.
            bind_addresses = [""]
        tls_settings = "cafile ca.pem\ncertfile own.pem\nkeyfile own.pem\n"
        listeners = "".join(
            f"listener {self.port} {address}\n{tls_settings}{LISTENER_SETTINGS}" for address in bind_addresses
        )
        acl_settings = self._acl_settings or format_acl_settings(find_mosquitto(), "acl")
        return f"{listeners}{GLOBAL_SETTINGS}{acl_settings}log_dest stderr\nlog_type error\n"

    def start(self) -> None:
        """Write Mosquitto's config, start it, and wait until it listens.

        This raises the open file limit of the calling process, which Mosquitto inherits.

        Raises:
            NetworkError: If it is not installed, its port is in use, or it exits or hangs during startup.
        """
        executable = find_mosquitto()
        # A reload must use the settings of the running version, even after an upgrade of the package.
        self._acl_settings = format_acl_settings(executable, "acl")
        self._wait_for_free_port()
        self.reload_config()
        _raise_open_file_limit()
        self._process = self._spawn_process(executable)
        self._wait_until_listening(self._process)

    def reload_config(self) -> None:
        """Write the config with the current members and a new certificate, and make Mosquitto reload it.

        The new ACL applies to open connections too.
        """
        contents = {
            "mosquitto.conf": self.format_config().encode(),
            "ca.pem": certificates.encode_pem(self._authority.certificate),
            "own.pem": self._authority.issue_credentials(self._hosts, self._key),
            "acl": format_acl(self._authority.plant, self._authority.get_members().values()).encode(),
        }
        # Mosquitto may run as another user, so these files are world-readable. The parent directory has
        # mode 0o700, so only a process that starts in this directory can reach them.
        self._config_directory.mkdir(exist_ok=True)
        self._config_directory.chmod(0o755)
        for file_name, content in contents.items():
            write_file_atomically(self._config_directory / file_name, content, 0o644)
        if self._process:
            self._process.send_signal(signal.SIGHUP)

    def restart_if_stopped(self) -> None:
        """Restart Mosquitto if it has exited. After a NetworkError, the next call tries again."""
        if self._process is None or self._process.poll() is None:
            return
        exit_code = self._process.returncode
        last_log_message = "".join(self._get_last_log_messages()[-1:])
        self.start()
        log.warning(
            "The broker stopped with status %d, and was started again. %s",
            exit_code,
            last_log_message,
            extra={"event": "broker"},
        )

    def stop(self) -> None:
        """Terminate Mosquitto if it was started, and wait until it has exited."""
        if self._process:
            with self._process:
                self._process.terminate()
                self._stderr_thread.join()
            self._process = None

    def _spawn_process(self, executable: str) -> "subprocess.Popen[str]":
        """Start the Mosquitto process, and a thread that drains its standard error."""
        # If Mosquitto dropped root itself, the kernel would clear its parent-death signal.
        command = with_parent_death_signal([executable, "-c", "mosquitto.conf"], drop_root=True)
        # A session of its own, so that Ctrl-C reaches the coordinator first.
        process = subprocess.Popen(
            command,
            cwd=self._config_directory,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
        # Mosquitto logs a line for every client that disconnects, so only the last lines are kept.
        self._stderr_tail = deque[str](maxlen=_LOG_TAIL_LINE_COUNT)
        self._stderr_thread = threading.Thread(
            target=self._stderr_tail.extend, args=[process.stderr], daemon=True
        )
        self._stderr_thread.start()
        return process

    def _wait_until_listening(self, process: "subprocess.Popen[str]") -> None:
        """Wait for `process` to finish its startup. Raise NetworkError if it fails or times out."""
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while process.poll() is None and time.monotonic() < deadline_s:
            if _has_sighup_handler(process.pid):
                return
            time.sleep(0.01)
        # A process that was killed has not failed, and `restart_if_stopped` starts it again.
        if process.returncode != -signal.SIGKILL:
            process.kill()
            log_text = " ".join(self._get_last_log_messages())
            hint = get_apparmor_hint(log_text, self._config_directory)
            raise NetworkError(f"Mosquitto did not start: {log_text}", hint=hint)

    def _wait_for_free_port(self) -> None:
        """Wait until `port` can be bound: the broker of a killed coordinator takes a moment to exit."""
        deadline_s = time.monotonic() + PORT_TIMEOUT_S
        while True:
            try:
                socket.create_server((LOOPBACK_HOST, self.port)).close()
                return
            except OSError as error:
                if time.monotonic() > deadline_s:
                    raise NetworkError(
                        f"The broker cannot listen on port {self.port} ({os.strerror(error.errno or 0)}).",
                        hint="Change `broker.port`, or set `broker.external` to use a broker that is there.",
                    ) from error
            time.sleep(0.05)

    def _get_last_log_messages(self) -> list[str]:
        """Return the last lines that the stopped process logged, without their timestamps."""
        self._stderr_thread.join(timeout=1)
        return [re.sub(r"^\d+: ", "", line).strip() for line in self._stderr_tail]


def _raise_open_file_limit() -> None:
    """Raise the soft limit on open files, usually 1,024, since the broker needs one for each client."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def _has_sighup_handler(pid: int) -> bool:
    """Return whether the process `pid` catches SIGHUP.

    Mosquitto installs its handler once it is listening. Before that, the reload signal would terminate it.
    """
    process_status = Path(f"/proc/{pid}/status").read_text()
    caught_signal_mask = int(process_status.partition("SigCgt:")[2].split()[0], 16)
    return bool(caught_signal_mask & (1 << (signal.SIGHUP - 1)))
