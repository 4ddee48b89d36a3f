"""Reading and verifying whole videos of a clip store, which may be in use."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from sqlite3 import OperationalError

from cefhri.storage.clip import Clip
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.integrity import compute_checksum, read_verified_video


def iter_verified_videos(
    clip_store: ClipStore, clips: Sequence[Clip], damage_by_id: dict[int, str]
) -> Iterator[tuple[Clip, bytes]]:
    """Yield each intact clip of `clips`, with its checksum, and its video. Then record the results.

    Args:
        clip_store: The store of `clips`.
        clips: The clips to read. Those that are removed meanwhile are omitted.
        damage_by_id: Receives how the video of each other clip is damaged.
    """
    newly_hashed_clips = []
    damaged_clips = []
    for listed_clip in clips:
        clip, path = listed_clip, clip_store.get_video_path(listed_clip.id)
        mp4, damage = read_verified_video(clip, path)
        if mp4 is None:
            # Another process may have removed or shortened the clip.
            current_clips = clip_store.get_clips([clip.id])
            if not current_clips:
                continue
            (clip,) = current_clips
            mp4, damage = read_verified_video(clip, path)
        if mp4 is None:
            damage_by_id[clip.id] = damage
            damaged_clips.append(clip)
            continue
        if clip.sha256 is None:
            clip = replace(clip, sha256=compute_checksum(mp4))
            newly_hashed_clips.append(clip)
        yield clip, mp4
    # A backup must succeed on a full or read-only disk.
    with suppress(OperationalError):
        clip_store.record_verification(newly_hashed_clips, damaged_clips)
