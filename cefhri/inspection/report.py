"""The result of inspecting a dataset, as JSON fields and as text."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cefhri.inspection.clip_scan import ScannedClip
from edge_models.datasets import LabelledVideo, SkippedFile
from edge_models.schema import WINDOW_LENGTH

MAX_LISTED_DUPLICATES = 5


@dataclass(frozen=True)
class InspectionReport:
    """The contents of a dataset.

    Attributes:
        subsets: The names of its parts, such as `train` and `val`.
        clips: Every readable clip. There is at least one.
        clips_by_action: The same clips, under their actions' names.
        sample_rate_hz: The rate at which the clips' frames were sampled.
        duplicates: (train clip, val clip) for each validation clip that is also in the training set.
        shared_people: The people in both of those sets, or None if either identifies nobody.
        skipped: The files that could not be used.
        sheet_path: Where the contact sheet was written.
    """

    subsets: list[str]
    clips: list[ScannedClip]
    clips_by_action: dict[str, list[ScannedClip]]
    sample_rate_hz: float
    duplicates: list[tuple[LabelledVideo, LabelledVideo]]
    shared_people: list[str] | None
    skipped: list[SkippedFile]
    sheet_path: Path

    @property
    def short_clip_count(self) -> int:
        """The number of clips that are shorter than one window."""
        return sum(clip.frame_count < WINDOW_LENGTH for clip in self.clips)

    @property
    def damaged_clips(self) -> list[ScannedClip]:
        """The clips that are used although some of their frames are damaged."""
        return [clip for clip in self.clips if clip.damaged_frame_count]

    @property
    def damaged_frame_count(self) -> int:
        """The number of damaged frames in all clips."""
        return sum(clip.damaged_frame_count for clip in self.clips)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON fields of `cefhri inspect --json`."""
        classes = {
            name: {"clips": self._count_by_subset(clips), "seconds": self._summarize_durations(clips)}
            for name, clips in self.clips_by_action.items()
        }
        duplicates = [{"train": str(train.source), "val": str(val.source)} for train, val in self.duplicates]
        return {
            "clips": len(self.clips),
            "classes": classes,
            "seconds": self._summarize_durations(self.clips),
            "shorter_than_window": self.short_clip_count,
            "clips_in_both": duplicates if "val" in self.subsets else None,
            "people_in_both": self.shared_people,
            "damaged_frames": self.damaged_frame_count,
            "damaged_clips": [
                {"clip": str(clip.video.source), "damaged_frames": clip.damaged_frame_count}
                for clip in self.damaged_clips
            ],
            "skipped": [{"path": str(file.path), "reason": file.reason} for file in self.skipped],
            "contact_sheet": str(self.sheet_path),
        }

    def format_text(self) -> str:
        """Format the table of actions, the totals, and the comparison of `train` with `val`."""
        total_minutes = self._summarize_durations(self.clips)["total"] / 60
        window_s = WINDOW_LENGTH / self.sample_rate_hz
        lines = [
            *self._format_action_table(),
            "",
            f"{len(self.clips)} clips of {len(self.clips_by_action)} actions, {total_minutes:.1f} minutes. "
            f"{self.short_clip_count} are shorter than the window of {window_s:.1f} s, and are used too.",
        ]
        if "val" in self.subsets:
            lines.extend(self._format_comparison())
        if self.damaged_clips:
            lines.append(
                f"{self.damaged_frame_count} damaged frames in {len(self.damaged_clips)} clips, "
                "whose other frames are used."
            )
        lines.append(f"{len(self.skipped)} skipped. What the model will see is in {self.sheet_path}.")
        return "\n".join(lines)

    def _format_action_table(self) -> Iterator[str]:
        """Yield a header, and a line for each action with its clip counts and durations."""
        name_width = max(map(len, ["Action", *self.clips_by_action]))
        subset_headers = "".join(f"{subset:>7}" for subset in self.subsets)
        yield f"{'Action':{name_width}}{subset_headers}  Seconds: least, median, most"
        for name, clips in self.clips_by_action.items():
            count_columns = "".join(f"{count:7}" for count in self._count_by_subset(clips).values())
            durations_s = self._summarize_durations(clips)
            duration_columns = "".join(f"{durations_s[key]:8.1f}" for key in ("least", "median", "most"))
            yield f"{name:{name_width}}{count_columns}      {duration_columns}"

    def _format_comparison(self) -> Iterator[str]:
        """Yield lines on the actions that only one subset has, and the clips and people that are in both."""
        for name, clips in self.clips_by_action.items():
            subsets = {clip.subset for clip in clips}
            if len(subsets) == 1:
                yield f"{name} is only in {subsets.pop()}."
        if self.duplicates:
            yield f"{len(self.duplicates)} clips of val are in train too:"
            for train_video, val_video in self.duplicates[:MAX_LISTED_DUPLICATES]:
                yield f"  {val_video.source} is {train_video.source}"
        else:
            yield "No clips of val are in train too."
        if self.shared_people is None:
            yield "The names do not say who is in a clip. Give --people to compare that."
        else:
            yield f"People in both: {', '.join(self.shared_people) or 'none'}."

    def _count_by_subset(self, clips: Sequence[ScannedClip]) -> dict[str, int]:
        """Count how many of `clips` each subset has."""
        return {subset: sum(clip.subset == subset for clip in clips) for subset in self.subsets}

    def _summarize_durations(self, clips: Sequence[ScannedClip]) -> dict[str, float]:
        """Return the minimum, median, maximum and total duration of `clips` in seconds, by JSON key."""
        durations_s = [clip.frame_count / self.sample_rate_hz for clip in clips]
        return {
            "least": min(durations_s),
            "median": statistics.median(durations_s),
            "most": max(durations_s),
            "total": round(sum(durations_s), 3),
        }
