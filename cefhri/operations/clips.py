"""Listing, labelling, selecting and repairing a cell's clips, for `cefhri clips`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from cefhri.config.settings import Config
from cefhri.storage.cell import open_clip_store
from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.eviction import DiskUsage
from cefhri.storage.repair import RepairResult, repair_database
from cefhri.storage.verification import iter_verified_videos
from edge_models.errors import InvalidArgumentError
from edge_models.schema import Action, find_action

_CLIP_ADAPTER = TypeAdapter(Clip)
_INTERNAL_FIELDS = {"imported_label", "sha256", "original_key", "stream_id", "stream_time_s", "first_id"}


class ListedClip(NamedTuple):
    """A clip with its video's path, and the display name of its label or pseudo-label, if it has one."""

    clip: Clip
    video_path: Path
    action_name: str | None


@dataclass(frozen=True)
class ClipListing:
    """Some of a cell's clips, oldest first, and the disk usage of the whole store."""

    entries: list[ListedClip]
    usage: DiskUsage
    capacity_bytes: int

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object of `cefhri clips list --json`."""
        return {
            "clips": [
                _CLIP_ADAPTER.dump_python(entry.clip, by_alias=True, exclude=_INTERNAL_FIELDS)
                | {"path": str(entry.video_path)}
                for entry in self.entries
            ],
            "bytes": {
                "labelled": self.usage.labelled_bytes,
                "unlabelled": self.usage.unlabelled_bytes,
                "caches": self.usage.cache_bytes,
            },
        }


@dataclass(frozen=True)
class ClipCriteria:
    """Selects the clips that match every criterion that is set.

    Attributes:
        clip_ids: These clips, and those that share their video through a trim.
        since: Clips that end at or after this time of day, in the plant's time zone.
        until: Clips that start before this time of day.
        only_unlabelled: Clips without a person's label.
        select_all: Must be true to select without any other criterion.

    Raises:
        InvalidArgumentError: No criterion is set, or `since` is not before `until`.
    """

    clip_ids: Sequence[int] = ()
    since: datetime | None = None
    until: datetime | None = None
    only_unlabelled: bool = False
    select_all: bool = False

    def __post_init__(self) -> None:
        if not (self.clip_ids or self.since or self.until or self.only_unlabelled or self.select_all):
            raise InvalidArgumentError(
                "No clips are named.", hint="Give their ids, --since, --until, --unlabelled or --all."
            )
        if self.since and self.until and self.since >= self.until:
            raise InvalidArgumentError(
                f"--since {self.since} is not before --until {self.until}.", hint="Give each a time of day."
            )


@dataclass(frozen=True)
class ClipSelection:
    """The clips that matched some `ClipCriteria`."""

    clips: list[Clip]

    @property
    def labelled_count(self) -> int:
        """The number of selected clips that have a person's label."""
        return sum(1 for clip in self.clips if clip.label)


class RepairReport(NamedTuple):
    """How the database was rebuilt, if it was, the number of intact clips, and the others' damage."""

    repair: RepairResult | None
    intact_count: int
    damage_by_id: dict[int, str]


def build_clip_listing(
    clip_store: ClipStore, actions: Sequence[Action], *, labelled: bool | None = None
) -> ClipListing:
    """List all clips, or those with or without a person's label.

    A label that is not in `actions` has its id as its name.
    """
    names_by_id = {action.id: action.name for action in actions}
    usage = clip_store.get_disk_usage()
    entries = []
    for clip in clip_store.list_clips(labelled=labelled):
        action_id = clip.label or clip.pseudo_label
        action_name = names_by_id.get(action_id, action_id) if action_id else None
        entries.append(ListedClip(clip, clip_store.get_video_path(clip.id), action_name))
    return ClipListing(entries, usage, clip_store.capacity_bytes)


def label_clips(
    clip_store: ClipStore, actions: Sequence[Action], clip_ids: Sequence[int], action_name: str
) -> Action:
    """Label `clip_ids` with the action whose name or id is `action_name`, and return that action."""
    action = find_action(actions, action_name)
    clip_store.set_label(clip_ids, action.id)
    return action


def select_clips(clip_store: ClipStore, criteria: ClipCriteria, time_zone: tzinfo | None) -> ClipSelection:
    """Return the clips that match `criteria`, whose times are in `time_zone`, or in local time if it is None.

    Raises:
        StorageError: One of `criteria.clip_ids` does not exist.
    """
    if criteria.clip_ids:
        clip_store.require_clips(criteria.clip_ids)
        clips = clip_store.get_clips(clip_store.get_related_clip_ids(criteria.clip_ids))
    else:
        clips = clip_store.list_clips()
    if criteria.only_unlabelled:
        clips = [clip for clip in clips if not clip.label]
    if criteria.since:
        since_s = criteria.since.replace(tzinfo=time_zone).timestamp()
        clips = [clip for clip in clips if clip.time_span[1] >= since_s]
    if criteria.until:
        until_s = criteria.until.replace(tzinfo=time_zone).timestamp()
        clips = [clip for clip in clips if clip.time_span[0] < until_s]
    return ClipSelection(clips)


def repair_cell(config: Config, cell: str) -> RepairReport:
    """Rebuild the database of `cell` if it is corrupted, and read and verify every video."""
    repair = repair_database(config.get_cell_directory(cell))
    clip_store = open_clip_store(config, cell)
    damage_by_id: dict[int, str] = {}
    intact_count = sum(1 for _ in iter_verified_videos(clip_store, clip_store.list_clips(), damage_by_id))
    return RepairReport(repair, intact_count, damage_by_id)
