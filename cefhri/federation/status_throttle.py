"""Limiting how often a client repeats an unchanged status during a round."""

# Without the backoff, the statuses of a long training run would add noticeably to its upload.
MAX_STATUS_INTERVAL_S = 20.0


class StatusThrottle:
    """Lets a changed status pass at once, and an unchanged one with exponential backoff."""

    def __init__(self) -> None:
        self._last_status = b""
        self._changed_at_s = 0.0
        self._next_repeat_s = 0.0

    def reset(self) -> None:
        """Treat the next status as changed."""
        self._last_status = b""

    def admit_status(self, status: bytes, now_s: float, *, use_backoff: bool) -> bool:
        """Return whether to send the encoded `status` at `now_s`, and if so, record it as sent.

        Without `use_backoff`, every status is admitted.
        """
        if status != self._last_status:
            self._last_status = status
            self._changed_at_s = now_s
        elif use_backoff and now_s < self._next_repeat_s:
            return False
        unchanged_duration_s = now_s - self._changed_at_s
        self._next_repeat_s = now_s + min(unchanged_duration_s, MAX_STATUS_INTERVAL_S)
        return True
