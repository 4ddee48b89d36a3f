"""The signal handlers, in a child process."""

import subprocess
import sys

SIGNAL_IN_FINALIZER_PROGRAM = """
import signal, time
from cefhri_ros.runtime.signals import install_signal_handlers

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

install_signal_handlers()
try:
    SignalOnDelete()
    time.sleep(10)
except KeyboardInterrupt:
    signal.raise_signal(signal.SIGINT)
    print("cleaned up")
"""


def test_a_signal_during_a_finalizer_stops_a_node_and_a_second_does_not_interrupt_its_cleanup():
    command = [sys.executable, "-c", SIGNAL_IN_FINALIZER_PROGRAM]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("cleaned up\n", "")
