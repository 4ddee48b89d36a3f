"""The background executor, in a child process."""

import os
import subprocess
import sys

import pytest

from cefhri_ros.runtime.priority import WorkerSample, is_starved

PROGRAM_HEADER = """
import os, resource, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from cefhri_ros.runtime import priority

def get_priority():
    return os.nice(0), os.sched_getscheduler(0)
"""

UNPRIVILEGED_PROGRAM = """
def get_child_thread_priority():
    with ThreadPoolExecutor(1) as child_executor:
        return child_executor.submit(get_priority).result()

resource.setrlimit(resource.RLIMIT_NICE, (0, 0))
if os.geteuid() == 0:
    os.setuid(65534)
priority.SAMPLE_INTERVAL_S = 0.01
initial_priority = get_priority()
expected_priority = (min(19, initial_priority[0] + priority.WORKER_NICENESS), os.SCHED_BATCH)
with priority.open_background_executor() as executor:
    executor.submit(time.sleep, 0.1)
    assert executor.submit(get_priority).result() == expected_priority
    assert executor.submit(get_child_thread_priority).result() == expected_priority
    assert get_priority() == initial_priority
"""

STARVATION_PROGRAM = """
def wait_for_policy(policy):
    while os.sched_getscheduler(0) != policy:
        time.sleep(0.01)

def compute_until_boosted():
    while os.sched_getscheduler(0) == os.SCHED_IDLE:
        pass

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
priority.SAMPLE_INTERVAL_S = 0.1
priority.BOOST_DURATION_S = 0.5
with priority.open_background_executor() as executor:
    executor.submit(wait_for_policy, os.SCHED_IDLE).result()
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as busy_process:
        try:
            executor.submit(compute_until_boosted).result(timeout=30)
        finally:
            busy_process.kill()
    executor.submit(wait_for_policy, os.SCHED_IDLE).result()
"""

BLOCKED_WORKER_PROGRAM = """
priority.SHUTDOWN_TIMEOUT_S = 0.1
with priority.exit_without_joining_threads(), priority.open_background_executor() as executor:
    executor.submit(threading.Event().wait)
    {statement}
"""


def run_program(program):
    command = [sys.executable, "-c", PROGRAM_HEADER + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_worker_that_could_not_leave_the_idle_policy_never_gets_it():
    result = run_program(UNPRIVILEGED_PROGRAM)
    assert result.returncode == 0, result.stderr


def test_an_idle_worker_is_boosted_while_another_program_starves_it():
    if os.nice(0) == 19 or run_program("assert priority._can_raise_priority()").returncode:
        pytest.skip("needs CAP_SYS_NICE or RLIMIT_NICE")
    result = run_program(STARVATION_PROGRAM)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("runnable_counts", "cpu_time_s", "expected"),
    [((1, 1), 0, True), ((8, 8), 0.5, True), ((1, 1), 0.5, False), ((0, 1), 0, False), ((1, 1), -5, False)],
)
def test_only_threads_that_wait_for_a_core_are_starved(runnable_counts, cpu_time_s, expected):
    previous = WorkerSample(0, [], runnable_counts[0], 10)
    assert is_starved(previous, WorkerSample(1, [], runnable_counts[1], 10 + cpu_time_s)) == expected


@pytest.mark.parametrize(
    ("statement", "expected_status", "expected_output"),
    [("pass", 0, ""), ("sys.exit('error: caf\\xe9')", 1, "error: café\n"), ("1 / 0", 1, "by zero\n")],
)
def test_a_blocked_worker_does_not_delay_the_exit(statement, expected_status, expected_output):
    result = run_program(BLOCKED_WORKER_PROGRAM.format(statement=statement))
    assert result.returncode == expected_status
    assert result.stderr.endswith(expected_output)
