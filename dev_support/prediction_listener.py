"""A `PredictionListener` for tests, which records what it receives and can block the inference thread."""

import threading


class RecordingListener:
    """Records predictions by their context, and segments in order.

    Clear `may_continue` to block the inference thread after its next prediction.
    """

    def __init__(self):
        self.predictions = {}
        self.segments = []
        self.may_continue = threading.Event()
        self.may_continue.set()

    def on_prediction(self, prediction, context, rgb):
        """Record `prediction`, and wait until `may_continue` is set."""
        self.predictions[context] = prediction
        self.may_continue.wait()

    def on_segment(self, segment):
        """Record `segment`."""
        self.segments.append(segment)
