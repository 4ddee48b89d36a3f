"""A worker thread that yields the CPU to recognition, but that other programs cannot starve.

The worker has `WORKER_NICENESS` and SCHED_BATCH, which gives it a quarter of a core that one other thread
contends for. SCHED_IDLE disturbs recognition less, but gets 0.3% of such a core, and a thread may leave it
only with RLIMIT_NICE or CAP_SYS_NICE. So it is used only with that permission, and only while it does not
starve the worker. On Linux, the threads that the worker starts inherit its niceness and policy.
"""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

SHUTDOWN_TIMEOUT_S = 1.0
WORKER_NICENESS = 5
SAMPLE_INTERVAL_S = 0.5
# Runnable threads that get less than this fraction of a core each are starved.
MIN_CPU_SHARE = 0.1
# How long starved threads stay at SCHED_BATCH before SCHED_IDLE is tried again.
BOOST_DURATION_S = 30.0

# Indices into /proc/<pid>/task/<tid>/stat, from the first field after the command name.
_STATE_INDEX = 0
_CPU_TICKS_INDICES = slice(11, 13)
_NICENESS_INDEX = 16


class WorkerSample(NamedTuple):
    """The worker's threads at one moment: their ids, how many are runnable, and their total CPU time."""

    time_s: float
    thread_ids: list[int]
    runnable_count: int
    cpu_time_s: float


@contextmanager
def open_background_executor() -> Iterator[Executor]:
    """Yield a single-threaded executor whose thread runs at a low priority.

    On exit it waits at most `SHUTDOWN_TIMEOUT_S` for the submitted tasks, which may take minutes on a loaded
    machine, and cancels those that have not started.
    """
    executor = ThreadPoolExecutor(1, initializer=_lower_thread_priority)
    stop_event = threading.Event()
    if _can_raise_priority():
        threading.Thread(target=_adapt_policy, args=[stop_event], name="priority", daemon=True).start()
    try:
        yield executor
    finally:
        stop_event.set()
        # Tasks run in order, so this one completes after all that were submitted.
        last_task = executor.submit(lambda: None)
        wait([last_task], SHUTDOWN_TIMEOUT_S)
        executor.shutdown(wait=False, cancel_futures=True)


@contextmanager
def exit_without_joining_threads() -> Iterator[None]:
    """Exit when the block ends, even if the worker is still running. Its writes are atomic, so that is safe.

    The status, and the message or traceback of an exception, are those of a normal exit. That would join the
    worker. After `os._exit`, the last thread to end frees the process's memory, and that is the one with a
    low priority. After an exec, the calling thread frees it.
    """
    exit_code: str | int | None = None
    try:
        yield
    except SystemExit as error:
        exit_code = error.code
    except Exception:
        traceback.print_exc()
        exit_code = 1
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-S", "-c", f"raise SystemExit({exit_code!a})"])


def is_starved(previous: WorkerSample, current: WorkerSample) -> bool:
    """Return whether the threads that were runnable in both samples got less than `MIN_CPU_SHARE` each."""
    runnable_count = min(previous.runnable_count, current.runnable_count)
    min_cpu_time_s = MIN_CPU_SHARE * runnable_count * (current.time_s - previous.time_s)
    # The total decreases when a thread ends.
    return 0 <= current.cpu_time_s - previous.cpu_time_s < min_cpu_time_s


def _adapt_policy(stop_event: threading.Event) -> None:
    """Keep the worker's threads at SCHED_IDLE, except after starvation, until `stop_event` is set."""
    boost_end_s = -math.inf
    previous = _sample_worker_threads()
    while not stop_event.wait(SAMPLE_INTERVAL_S):
        current = _sample_worker_threads()
        if is_starved(previous, current):
            boost_end_s = current.time_s + BOOST_DURATION_S
        _set_policy(current.thread_ids, os.SCHED_BATCH if current.time_s < boost_end_s else os.SCHED_IDLE)
        previous = current
    _set_policy(_sample_worker_threads().thread_ids, os.SCHED_BATCH)


def _sample_worker_threads() -> WorkerSample:
    """Sample the threads of this process whose niceness is higher than the calling thread's."""
    own_niceness = os.nice(0)
    thread_ids = []
    runnable_count = cpu_tick_count = 0
    for task_directory in Path("/proc/self/task").iterdir():
        # The thread may have ended.
        with suppress(OSError):
            fields = (task_directory / "stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[_NICENESS_INDEX]) > own_niceness:
                thread_ids.append(int(task_directory.name))
                runnable_count += fields[_STATE_INDEX] == b"R"
                cpu_tick_count += sum(map(int, fields[_CPU_TICKS_INDICES]))
    cpu_time_s = cpu_tick_count / os.sysconf("SC_CLK_TCK")
    return WorkerSample(time.monotonic(), thread_ids, runnable_count, cpu_time_s)


def _can_raise_priority() -> bool:
    """Return whether a thread with `WORKER_NICENESS` may leave SCHED_IDLE, by trying in a new thread."""

    def lower_and_raise_priority() -> None:
        # The kernel requires the same permission for this, and the thread cannot starve meanwhile.
        os.nice(WORKER_NICENESS + 1)
        os.nice(-1)

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lower_and_raise_priority).exception() is None


def _lower_thread_priority() -> None:
    """Give the calling thread `WORKER_NICENESS` and SCHED_BATCH, with which it preempts no other thread."""
    os.nice(WORKER_NICENESS)
    _set_policy([threading.get_native_id()], os.SCHED_BATCH)


def _set_policy(thread_ids: list[int], policy: int) -> None:
    """Set the scheduling policy of each thread, unless it has ended or a sandbox refuses the call."""
    for thread_id in thread_ids:
        with suppress(OSError):
            os.sched_setscheduler(thread_id, policy, os.sched_param(0))
