"""Running a process's database calls in a child process, so that it holds no lock when it is suspended.

SQLite cannot preempt a lock, and even a reader blocks a commit. The trainer can be starved or stopped at any
point, so it sends each whole call to a child, which releases the lock before it replies.
"""

import functools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

from edge_models.errors import StorageError

_Parameters = ParamSpec("_Parameters")
_ResultT = TypeVar("_ResultT")


class _DatabaseProcess:
    """A child process that runs pickled calls in order, and exits when its standard input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # A child inherits the priority of the thread that starts it, and a caller's may be SCHED_IDLE.
        self._launcher = ThreadPoolExecutor(1)
        self._process = self._launcher.submit(_start_process).result()

    def run_call(self, call: Callable[[], Any]) -> Any:
        """Return the result of `call` in the child, or raise its exception. A dead child is restarted."""
        request = pickle.dumps(call)
        with self._lock:
            if self._process.poll() is not None:
                self.close()
                self._process = self._launcher.submit(_start_process).result()
            assert self._process.stdin
            assert self._process.stdout
            try:
                self._process.stdin.write(request)
                self._process.stdin.flush()
                result, error = pickle.load(self._process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError) as pipe_error:
                self.close()
                message = f"The database process exited with status {self._process.returncode}."
                raise StorageError(message, hint="It restarts with the next query.") from pipe_error
            except BaseException:
                # Otherwise the next call would read this call's reply.
                self.close()
                raise
        if error:
            raise error
        return result

    def close(self) -> None:
        """Close the pipes, and wait for the child to exit."""
        with suppress(BrokenPipeError), self._process:
            pass


_active_process: _DatabaseProcess | None = None


@contextmanager
def isolate_database_calls() -> Iterator[None]:
    """Run this process's `isolatable` calls in a child process, which has the calling thread's priority."""
    global _active_process
    with closing(_DatabaseProcess()) as _active_process:
        try:
            yield
        finally:
            _active_process = None


def isolatable(function: Callable[_Parameters, _ResultT]) -> Callable[_Parameters, _ResultT]:
    """Decorate a function that locks the database. Its arguments and its result must be picklable."""

    @functools.wraps(function)
    def dispatch_call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _ResultT:
        process = _active_process
        if process is None:
            return function(*args, **kwargs)
        result: _ResultT = process.run_call(functools.partial(dispatch_call, *args, **kwargs))
        return result

    return dispatch_call


def serve_calls() -> None:
    """Run each pickled call from standard input, and write its result and exception to standard output."""
    # A service manager signals every process, and the parent may need the database while it shuts down.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            call = pickle.load(sys.stdin.buffer)
            reply: tuple[object, Exception | None]
            try:
                reply = call(), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _start_process() -> "subprocess.Popen[bytes]":
    """Start `serve_calls` in a new session, which signals to the parent's process group do not reach."""
    return subprocess.Popen(
        [sys.executable, "-c", f"import sys; del sys.path[0]; import {__name__} as m; m.serve_calls()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,
    )
