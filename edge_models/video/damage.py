"""Counting the frames of a recording that cannot be decoded."""

import logging
from collections.abc import Callable

from edge_models.errors import VideoError
from edge_models.schema import Array

log = logging.getLogger(__name__)


class DamageCounter:
    """Counts the damaged frames of one pass over a source. Its reader continues after them.

    Attributes:
        frame_count: The number of damaged frames so far.
        last_error: The cause of the most recent one, or None.
        is_exhaustive: Whether images are checked even if they are not sampled.
    """

    def __init__(self, *, is_exhaustive: bool = False) -> None:
        self.frame_count = 0
        self.last_error: VideoError | None = None
        self.is_exhaustive = is_exhaustive

    def record_frame(self, error: VideoError) -> None:
        """Count one frame that is damaged because of `error`."""
        self.frame_count += 1
        self.last_error = error

    def try_decode(self, decode_frame: Callable[[], Array]) -> Array | None:
        """Return the result of `decode_frame`. If it raises `VideoError`, count that and return None."""
        try:
            return decode_frame()
        except VideoError as error:
            self.record_frame(error)
            return None

    def log_summary(self, source: object) -> None:
        """Log one warning with the count and the last cause, if any frame of `source` was damaged."""
        if self.last_error:
            log.warning("%d frames of %s are damaged. %s", self.frame_count, source, self.last_error)
