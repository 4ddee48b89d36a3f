"""Measure commands on one long synthetic recording, as a video and as a ROS 2 bag. Prints one line of JSON.

The recording has 5 frames a second of 256 x 256 pixels. It shows an action for 6 seconds of every 5 minutes,
and is static otherwise. The results are each command's wall time and peak memory.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cefhri.demo import workcell
from command_inputs import write_base_model, write_config, write_looped_video
from command_profiler import profile_command
from dev_support.video_files import make_compressed_image_fields, write_bag
from edge_models.schema import Array
from edge_models.video.resizing import resize_frame

ACTION = workcell.MOVING_ACTIONS[0]
RECORDING_NAME = "shift"
FRAME_RATE_HZ = 5
FRAME_SIZE = 256
KEYFRAME_INTERVAL = 25
LOOP_DURATION_S = 300
ACTION_DURATION_S = 6
SPAN_INTERVAL_S = 30
SPAN_DURATION_S = 3
# A header stamp of 0 would mean that the message has none.
BAG_START_TIME_S = 1


def main() -> None:
    """Profile the commands, and print the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=48, help="the duration of the recording")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        results = profile_recording_commands(Path(work_directory), duration_s=60 * arguments.minutes)
    print(json.dumps(results))


def profile_recording_commands(work_directory: Path, duration_s: int) -> dict[str, dict[str, float]]:
    """Write a recording of `duration_s` to `work_directory`, and return the profile of each command on it."""
    config_path = work_directory / "plant.yaml"
    model_directory = work_directory / "model"
    dataset_directory = work_directory / "data"
    video_path = dataset_directory / ACTION / f"{RECORDING_NAME}.mp4"
    spans_path = work_directory / "spans.csv"
    bag_directory = work_directory / "bag"

    write_base_model(model_directory, write_config(config_path))
    loop_frames = _render_loop_frames()
    video_path.parent.mkdir(parents=True)
    write_looped_video(video_path, loop_frames, FRAME_RATE_HZ, duration_s, {"g": str(KEYFRAME_INTERVAL)})
    _write_spans(spans_path, duration_s)
    _write_looped_bag(bag_directory, loop_frames, duration_s)

    commands: dict[str, tuple[object, ...]] = {
        "recognize": ("recognize", video_path, "--model", model_directory),
        "recognize a bag": ("recognize", bag_directory, "--model", model_directory),
        "evaluate": ("evaluate", dataset_directory, "--model", model_directory),
        "clips import": ("clips", "import", dataset_directory),
        "inspect spans": ("inspect", spans_path, "--sheet", work_directory / "sheet.jpg"),
    }
    return {name: profile_command(*command, "--config", config_path) for name, command in commands.items()}


def _render_loop_frames() -> list[Array]:
    """Render one loop of the recording: the action, and then its last frame for the rest of the loop."""
    rendered_frames = workcell.render_frames(ACTION, ACTION_DURATION_S * FRAME_RATE_HZ, seed=0)
    action_frames = [resize_frame(rgb, FRAME_SIZE) for rgb in rendered_frames]
    static_frame_count = (LOOP_DURATION_S - ACTION_DURATION_S) * FRAME_RATE_HZ
    return action_frames + [action_frames[-1]] * static_frame_count


def _write_spans(path: Path, duration_s: int) -> None:
    """Write a CSV dataset that labels one short span of the recording in every `SPAN_INTERVAL_S`."""
    rows = [
        f"{RECORDING_NAME},{start_s},{start_s + SPAN_DURATION_S},{ACTION}\n"
        for start_s in range(0, duration_s, SPAN_INTERVAL_S)
    ]
    path.write_text("path,start,end,label\n" + "".join(rows))


def _write_looped_bag(bag_directory: Path, loop_frames: Sequence[Array], duration_s: int) -> None:
    """Write a bag of JPEG images that repeats `loop_frames` for `duration_s`. Each is encoded only once."""
    image_fields = itertools.cycle(make_compressed_image_fields(rgb, ".jpg") for rgb in loop_frames)
    messages = []
    for frame_index in range(duration_s * FRAME_RATE_HZ):
        # This is both the recording time and the header stamp.
        time_s = BAG_START_TIME_S + frame_index / FRAME_RATE_HZ
        messages.append((time_s, time_s, next(image_fields)))
    write_bag(bag_directory, {"/image": messages})


if __name__ == "__main__":
    main()
