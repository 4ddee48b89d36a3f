"""Deleting expired clips. Their age is by `retention_clock`. For a full store, see `eviction`."""

import logging
import threading

from cefhri.config.cell import CellConfig
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.holdout import HoldoutSplit
from cefhri.storage.quarantine import expire_quarantined_files
from cefhri.storage.retention_clock import SECONDS_PER_DAY

EXPIRY_INTERVAL_S = 600.0
# How long a clip is kept after its label was removed, since the removal may have been a mistake.
GRACE_PERIOD_S = SECONDS_PER_DAY

log = logging.getLogger(__name__)


def purge_expired_clips(clip_store: ClipStore, config: CellConfig) -> None:
    """Remove the clips and quarantined files that are older than their retention period in `config`."""
    expired_ids = clip_store.remove_expired_clips(
        unlabelled_period_s=convert_retention_period(config.keep_unlabelled_days),
        labelled_period_s=convert_retention_period(config.keep_labelled_days),
        grace_period_s=GRACE_PERIOD_S,
    )
    if expired_ids:
        log.info("Deleted %d expired clips.", len(expired_ids))
    if periods_days := list(filter(None, (config.keep_unlabelled_days, config.keep_labelled_days))):
        now_s = clip_store.get_retention_time_s()
        for path in expire_quarantined_files(
            clip_store.directory, now_s, min(periods_days) * SECONDS_PER_DAY
        ):
            log.info("Deleted %s, which has expired.", path)
    HoldoutSplit(clip_store).prune_record()


def convert_retention_period(retention_days: float | None) -> float | None:
    """Return `retention_days` in seconds, or None for unlimited retention."""
    return retention_days * SECONDS_PER_DAY if retention_days else None


class ExpiryWorker:
    """A thread that purges expired clips at once, every `EXPIRY_INTERVAL_S`, and when it is closed.

    It runs beside a recognizer, whether or not that is recording.
    """

    def __init__(self, clip_store: ClipStore, config: CellConfig) -> None:
        self._clip_store = clip_store
        self._config = config
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._purge_periodically, name="expiry", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread, and wait for its last pass to finish."""
        self._stop_requested.set()
        self._thread.join()

    def _purge_periodically(self) -> None:
        """Purge expired clips until closed, and remove orphaned files in the first successful pass."""
        has_removed_orphans = False
        is_last_pass = False
        while True:
            try:
                purge_expired_clips(self._clip_store, self._config)
                if not has_removed_orphans:
                    self._clip_store.remove_orphaned_files()
                    has_removed_orphans = True
            except EXPECTED_ERRORS as error:
                log.warning("Expired clips could not be removed. %s", format_error(error))
            if is_last_pass:
                return
            # The last pass counts the time since the previous one, which a reboot could lose.
            is_last_pass = self._stop_requested.wait(EXPIRY_INTERVAL_S)
