"""Converting SIGINT and SIGTERM into a single KeyboardInterrupt."""

import signal
import sys

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RETRY_DELAY_S = 0.01


def install_signal_handlers() -> None:
    """Make the first SIGINT or SIGTERM raise KeyboardInterrupt in the main thread, and ignore later ones.

    SIGALRM is used to raise the exception again if Python discards it.
    """
    for signal_number in (*STOP_SIGNALS, signal.SIGALRM):
        signal.signal(signal_number, _raise_interrupt)
    sys.unraisablehook = _retry_discarded_interrupt


def _raise_interrupt(*_: object) -> None:
    """Raise KeyboardInterrupt, and ignore `STOP_SIGNALS` from now on.

    A terminal and a launcher may both send a signal, and the second must not interrupt the cleanup.
    """
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _retry_discarded_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Schedule a SIGALRM if the unraisable exception is a KeyboardInterrupt, and otherwise report it.

    Python discards an exception that is raised during a `__del__`, and rclpy runs one for every callback.
    """
    if unraisable.exc_type is KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, _RETRY_DELAY_S)
    else:
        sys.__unraisablehook__(unraisable)
