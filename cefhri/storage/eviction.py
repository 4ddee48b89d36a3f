"""Clip eviction: which clips and cached features a full store deletes. Labelled clips are never evicted."""

import shutil
import sqlite3
from dataclasses import dataclass

from cefhri.storage import paths
from cefhri.storage._clip_rows import delete_clip_rows
from cefhri.storage._database import Transaction

# Left free on a disk that is smaller than the store's capacity, for model versions and other programs.
DISK_RESERVE_BYTES = 200_000_000

SELECT_DISK_USAGE = "SELECT labelled_bytes, video_bytes - labelled_bytes, cache_bytes FROM disk_usage"
# Clips with a pseudo-label, or whose label was removed, are evicted last. Within each of the two classes,
# routine clips are evicted first, and then the oldest.
_SELECT_NEXT_CLIP_TO_EVICT = """SELECT id FROM clips INDEXED BY clips_to_evict WHERE label IS NULL
    ORDER BY coalesce(model_label, unlabelled_at) IS NOT NULL, routine DESC, id LIMIT 1"""


@dataclass(frozen=True)
class DiskUsage:
    """The sizes of a clip store's videos and cached features."""

    labelled_bytes: int
    unlabelled_bytes: int
    cache_bytes: int

    @property
    def total_bytes(self) -> int:
        """The size that counts against the store's capacity."""
        return self.labelled_bytes + self.unlabelled_bytes + self.cache_bytes


def query_disk_usage(connection: sqlite3.Connection) -> DiskUsage:
    """Return the total file sizes that the database records."""
    return DiskUsage(*connection.execute(SELECT_DISK_USAGE).fetchone())


class ClipEvictor:
    """Frees space in a clip store during one write transaction.

    Attributes:
        usage: The current disk usage, which each eviction updates.
        limit_bytes: The store's capacity, or less if the disk has less free space.
    """

    def __init__(self, transaction: Transaction, capacity_bytes: int) -> None:
        self._transaction = transaction
        self.usage = query_disk_usage(transaction.connection)
        available_bytes = shutil.disk_usage(transaction.cell_directory).free - DISK_RESERVE_BYTES
        self.limit_bytes = min(capacity_bytes, self.usage.total_bytes + available_bytes)

    @property
    def cache_quota_bytes(self) -> int:
        """The space reserved for cached features: half of what the labelled clips leave.

        A recording cell's buffer is always full, so without a quota no cache would last until training.
        """
        return (self.limit_bytes - self.usage.labelled_bytes) // 2

    def evict_until_free(self, required_bytes: int) -> None:
        """Evict until `required_bytes` fit, which the labelled clips must leave room for.

        The order is: cached features above their quota, unlabelled clips, the remaining cached features.
        """
        while self.usage.total_bytes + required_bytes > self.limit_bytes:
            if self.usage.unlabelled_bytes and self.usage.cache_bytes <= self.cache_quota_bytes:
                self._evict_unlabelled_clip()
            else:
                self._evict_oldest_cached_features()
            self.usage = query_disk_usage(self._transaction.connection)

    def _evict_unlabelled_clip(self) -> None:
        """Delete the next clip in eviction order, with its cached features."""
        (clip_id,) = self._transaction.connection.execute(_SELECT_NEXT_CLIP_TO_EVICT).fetchone()
        delete_clip_rows(self._transaction, [clip_id])

    def _evict_oldest_cached_features(self) -> None:
        """Delete the cached features of the oldest clip that has any."""
        transaction = self._transaction
        (clip_id,) = transaction.connection.execute("SELECT min(clip) FROM caches").fetchone()
        transaction.connection.execute("DELETE FROM caches WHERE clip = ?", (clip_id,))
        transaction.paths_to_delete.append(paths.get_feature_cache_path(transaction.cell_directory, clip_id))
