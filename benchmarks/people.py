"""Measure what following people costs, and how often a model names an action where nobody is.

`cost VIDEO` feeds the same decoded frames to a recognizer of whole frames and to one of people, in turns, and
compares their CPU time over all threads. `empty MODEL VIDEO...` counts the decisions that name an action.
Prints one line of JSON.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cefhri import Recognizer, load_config
from edge_models.schema import IDLE, UNKNOWN, Array, Framing
from edge_models.utils.cpu import describe_cpu
from edge_models.video.frame_sampling import FrameSampler
from edge_models.video.reader import read_frames
from edge_models.video.source import VideoSource

FRAMINGS: tuple[Framing, ...] = ("frame", "people")


def decode_sampled_frames(source: VideoSource, rate_hz: float) -> list[tuple[Array, float]]:
    """Return the frames of `source` that a model would sample, each with its time."""
    sampler = FrameSampler(rate_hz)
    sampled_frames = (frame for frame in read_frames(source) if sampler.select_frame(frame.time_s).step_count)
    return [(rgb, frame.time_s) for frame in sampled_frames if (rgb := frame.read()) is not None]


def measure_cost(source: VideoSource, turn_count: int, thread_count: int) -> dict[str, object]:
    """Return each framing's median CPU time for a decision. Decoding is left out."""
    config = load_config()
    frames = decode_sampled_frames(source, config.model_spec.sample_rate_hz)
    recognizers = {
        framing: Recognizer.from_labels(
            None, config.with_overrides(cell={"framing": framing}), threads=thread_count
        )
        for framing in FRAMINGS
    }
    cpu_ms: dict[Framing, list[float]] = {framing: [] for framing in FRAMINGS}
    people_counts: list[int] = []
    # The first turn loads the detector.
    for _ in range(1 + turn_count):
        for framing, recognizer in recognizers.items():
            recognizer.reset()
            start_s = time.process_time()
            people_counts = [len(recognizer.predict_frame(rgb, time_s).people) for rgb, time_s in frames]
            cpu_ms[framing].append(1000 * (time.process_time() - start_s) / len(frames))
    frame_ms, people_ms = (statistics.median(cpu_ms[framing][1:]) for framing in FRAMINGS)
    return {
        "whole_frame_cpu_ms": frame_ms,
        "people_cpu_ms": people_ms,
        "people_vs_whole_frame": people_ms / frame_ms,
        "mean_people": statistics.mean(people_counts),
        "cpu": describe_cpu(),
    }


def count_empty_decisions(model_directory: Path, video_paths: Sequence[Path]) -> dict[str, object]:
    """Return the fractions of all decisions on `video_paths` that are `idle`, `unknown` and an action."""
    recognizer = Recognizer.from_pretrained(model_directory)
    counts = Counter(prediction.label for path in video_paths for prediction in recognizer.iter_video(path))
    total = counts.total()
    return {
        "decisions": total,
        "idle_fraction": counts[IDLE] / total,
        "unknown_fraction": counts[UNKNOWN] / total,
        "action_fraction": (total - counts[IDLE] - counts[UNKNOWN]) / total,
    }


def main() -> None:
    """Run the measurement that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    cost = commands.add_parser("cost")
    cost.add_argument("video", type=Path)
    cost.add_argument("--span", type=float, nargs=2, metavar=("START_S", "END_S"))
    cost.add_argument("--turns", type=int, default=3)
    cost.add_argument("--threads", type=int, default=0)
    empty = commands.add_parser("empty")
    empty.add_argument("model", type=Path)
    empty.add_argument("videos", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.command == "cost":
        source = VideoSource(arguments.video, arguments.span and tuple(arguments.span))
        print(json.dumps(measure_cost(source, arguments.turns, arguments.threads)))
    else:
        print(json.dumps(count_empty_decisions(arguments.model, arguments.videos)))


if __name__ == "__main__":
    main()
