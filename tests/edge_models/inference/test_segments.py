from typing import NamedTuple

import numpy as np
import pytest

from edge_models.inference.segments import SegmentDebouncer


class SegmentEvent(NamedTuple):
    label: str
    start_s: float
    end_s: float
    ended: bool


def debounce_labels(letters, period_s=0):
    """Return the events for one prediction per second, with one letter for each label and `?` for unknown."""
    debouncer = SegmentDebouncer(period_s)
    segments = []
    for time_s, letter in enumerate(letters):
        segments += debouncer.add_prediction(time_s, "unknown" if letter == "?" else letter, 0.8)
    segments += debouncer.flush()
    return [
        SegmentEvent(segment.label, segment.start_s, segment.end_s, segment.ended) for segment in segments
    ]


def test_a_segment_is_reported_at_its_start_and_at_its_end():
    assert debounce_labels("aaaaabbbb") == [
        ("a", 0, 3, False),
        ("a", 0, 4, True),
        ("b", 5, 8, False),
        ("b", 5, 8, True),
    ]


def test_a_short_run_of_another_label_neither_starts_nor_ends_a_segment():
    assert debounce_labels("aaaabbbaa") == [("a", 0, 3, False), ("a", 0, 8, True)]


def test_unknown_ends_a_segment_and_starts_none():
    assert debounce_labels("aaaa?????") == [("a", 0, 3, False), ("a", 0, 3, True)]


def test_times_are_shifted_back_by_half_a_window_but_not_before_the_video():
    end_events = [event for event in debounce_labels("aaaaaaaabbbbbb", period_s=1) if event.ended]
    assert end_events == [("a", 0, 3, True), ("b", 4, 9, True)]


@pytest.mark.parametrize("seed", range(20))
def test_starts_and_ends_alternate_and_segments_never_overlap(seed):
    rng = np.random.default_rng(seed)
    events = debounce_labels(np.repeat(rng.choice(list("abc?"), 60), rng.integers(1, 6, 60)))
    starts = events[::2]
    ends = events[1::2]
    assert starts
    for start, end in zip(starts, ends, strict=True):
        assert (start.ended, end.ended) == (False, True)
        assert (start.label, start.start_s) == (end.label, end.start_s)
    assert all(end.end_s < next_start.start_s for end, next_start in zip(ends, starts[1:], strict=False))
