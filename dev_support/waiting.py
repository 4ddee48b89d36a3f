"""Polling with a timeout."""

import time

POLL_INTERVAL_S = 0.02


def wait_until(condition, timeout_s=60, on_poll=lambda: time.sleep(POLL_INTERVAL_S)):
    """Call `condition` until it returns a truthy value, and return that value.

    `on_poll` runs between attempts; the default sleeps briefly. An assertion fails after `timeout_s`.
    """
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"timed out after {timeout_s} s"
        on_poll()
    return result
