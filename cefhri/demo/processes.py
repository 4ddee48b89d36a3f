"""Child processes whose output is logged, and which are terminated when their parent exits."""

import os
import queue
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cefhri.errors import ServiceError
from fl_coordinator.transport.broker import with_parent_death_signal

STOP_TIMEOUT_S = 15.0
_POLL_TIMEOUT_S = 0.1

LineCallback = Callable[[str], None]


@dataclass
class _ChildProcess:
    """A running process, and the thread that reads its output."""

    process: subprocess.Popen[str]
    reader_thread: threading.Thread


class ProcessGroup:
    """Named child processes. The output of each is appended to `<log_directory>/<name>.log`.

    They get this process's environment variables, and those in `environment`.
    """

    def __init__(self, log_directory: Path, environment: Mapping[str, str]) -> None:
        log_directory.mkdir(parents=True, exist_ok=True)
        self._log_directory = log_directory
        self._environment = {**os.environ, "ROS_LOG_DIR": str(log_directory / "ros"), **environment}
        self._children: dict[str, _ChildProcess] = {}
        self._pending_lines: queue.SimpleQueue[tuple[LineCallback, str]] = queue.SimpleQueue()

    def start(
        self, name: str, command: Sequence[str], on_line: LineCallback | None = None
    ) -> subprocess.Popen[str]:
        """Start `command` as the process `name`. `poll` calls `on_line` with each line of its output."""
        process = subprocess.Popen(
            with_parent_death_signal(command),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # A new process group does not receive Ctrl-C. The process stays in this session, because Linux's
            # autogroup scheduling compares nice values only within a session.
            preexec_fn=os.setpgrp,
        )
        reader_thread = threading.Thread(target=self._copy_output, args=(name, process, on_line), daemon=True)
        reader_thread.start()
        self._children[name] = _ChildProcess(process, reader_thread)
        return process

    def read_log(self, name: str) -> str:
        """Return what the process `name` has printed so far."""
        path = self._get_log_path(name)
        return path.read_text(encoding="utf-8") if path.exists() else ""

    def poll(self) -> None:
        """Wait up to `_POLL_TIMEOUT_S` for output, and pass all pending lines to their callbacks.

        Raises:
            ServiceError: A process has exited without having been stopped.
        """
        with suppress(queue.Empty):
            on_line, line = self._pending_lines.get(timeout=_POLL_TIMEOUT_S)
            while True:
                on_line(line)
                on_line, line = self._pending_lines.get_nowait()
        for name, child in self._children.items():
            if child.process.poll() is not None:
                child.reader_thread.join()
                lines = self.read_log(name).splitlines()
                last_line = lines[-1] if lines else "it printed nothing"
                raise ServiceError(f"{name} stopped with status {child.process.returncode}: {last_line}")

    def stop(self, *names: str) -> None:
        """Terminate the named processes, and kill any that does not exit within `STOP_TIMEOUT_S`."""
        children = [self._children.pop(name) for name in names]
        for child in children:
            child.process.terminate()
        for child in children:
            try:
                child.process.wait(STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                child.process.kill()
                child.process.wait()
            child.reader_thread.join(STOP_TIMEOUT_S)

    def close(self) -> None:
        """Stop all processes."""
        self.stop(*self._children)

    def _get_log_path(self, name: str) -> Path:
        """Return the log file of the process `name`."""
        return self._log_directory / f"{name}.log"

    def _copy_output(self, name: str, process: subprocess.Popen[str], on_line: LineCallback | None) -> None:
        """Append each line of the process's output to its log, and queue it for `on_line`, until EOF."""
        with self._get_log_path(name).open("a", buffering=1, encoding="utf-8") as log_file:
            for line in process.stdout or ():
                log_file.write(line)
                if on_line:
                    self._pending_lines.put((on_line, line.rstrip()))
