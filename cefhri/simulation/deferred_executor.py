"""An executor that makes the timing of simulated cells deterministic."""

import functools
from collections.abc import Callable
from concurrent.futures import Executor, Future
from threading import Thread
from typing import Any, NamedTuple, ParamSpec, TypeVar

from cefhri.errors import SimulationError, format_error

_Parameters = ParamSpec("_Parameters")
_ResultT = TypeVar("_ResultT")


class _Job(NamedTuple):
    """A submitted call, and the future that receives its outcome."""

    future: Future[Any]
    function: Callable[[], Any]

    def execute(self) -> None:
        """Call the function, and store its result or exception in the future."""
        try:
            self.future.set_result(self.function())
        except Exception as error:
            self.future.set_exception(error)


class DeferredExecutor(Executor):
    """An executor whose jobs run only in `run_pending_jobs`.

    The cells' messages therefore do not depend on where or how fast their jobs run. With `parallel`, the
    pending jobs run concurrently, on one thread each.
    """

    def __init__(self, *, parallel: bool) -> None:
        self._parallel = parallel
        self._pending_jobs: list[_Job] = []

    def submit(
        self,
        function: Callable[_Parameters, _ResultT],
        /,
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> Future[_ResultT]:
        """Queue a call of `function` without running it."""
        future: Future[_ResultT] = Future()
        self._pending_jobs.append(_Job(future, functools.partial(function, *args, **kwargs)))
        return future

    def run_pending_jobs(self) -> None:
        """Run the queued jobs to completion.

        Raises:
            SimulationError: A job raised MemoryError, RuntimeError or OSError. A real plant would continue
                without that cell, but a measurement must not depend on a transient fault of the machine.
        """
        jobs = self._pending_jobs
        self._pending_jobs = []
        if self._parallel:
            _execute_in_threads(jobs)
        # Each job is removed as it runs, which frees its arguments before the next one starts.
        while jobs:
            job = jobs.pop(0)
            if not job.future.done():
                job.execute()
            error = job.future.exception()
            if isinstance(error, MemoryError | RuntimeError | OSError):
                raise SimulationError(
                    f"A cell's computation failed ({format_error(error)}).",
                    hint="Run the same command again to resume.",
                ) from error


def _execute_in_threads(jobs: list[_Job]) -> None:
    """Execute each job on its own thread, and wait for all of them."""
    # They are daemon threads so that an interrupt does not wait for them.
    threads = [Thread(target=job.execute, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
