"""Detecting a publisher that waits for each prediction before it sends its next frame."""

import math
from collections import deque

# The longest time from a prediction to the frame that answers it.
MAX_RESPONSE_TIME_S = 0.015
_HISTORY_LENGTH = 16
_MIN_RESPONSE_COUNT = 2


class LockStepDetector:
    """Tells whether frames are paced by the predictions, so that their arrival times mean nothing.

    A camera whose frame period is slightly longer than the inference time has the same timing. So the
    caller must also check that the publisher receives the predictions.
    """

    def __init__(self) -> None:
        self._responses: deque[bool] = deque(maxlen=_HISTORY_LENGTH)
        self._prediction_time_s = -math.inf
        self._is_prediction_pending = False

    @property
    def is_lock_step(self) -> bool:
        """Whether most recent sampled frames were followed by their prediction, and at once by a frame."""
        response_count = sum(self._responses)
        return response_count >= _MIN_RESPONSE_COUNT and 2 * response_count > len(self._responses)

    def add_frame(self, time_s: float) -> None:
        """Record that a frame arrived at the monotonic time `time_s`. Call this on the camera's thread."""
        if self._is_prediction_pending:
            self._is_prediction_pending = False
            self._responses.append(time_s - self._prediction_time_s <= MAX_RESPONSE_TIME_S)

    def add_sample(self) -> None:
        """Record that the last frame was sampled, before it is queued."""
        self._is_prediction_pending = True
        self._prediction_time_s = -math.inf

    def add_prediction(self, time_s: float) -> None:
        """Record that a prediction was published at the monotonic time `time_s`, on any thread."""
        self._prediction_time_s = time_s
