"""`inspect`, and the dataset options of the commands, on recordings with time spans."""

import shutil

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.storage.cell import open_clip_store
from dev_support.cli import invoke_cli_json
from dev_support.synthetic import COLORS, make_frames, write_config, write_video
from dev_support.video_files import make_raw_image_fields, write_bag, write_timestamped_video
from edge_models.errors import InvalidArgumentError
from edge_models.video.reader import load_clip, read_frames
from edge_models.video.source import VideoSource

RIGHT_HALF = "0.5,0,1,1"
RED_BGR = COLORS["red"][::-1]


@pytest.fixture
def spans_csv(tmp_path):
    """A table of 2 s spans of two people's recordings.

    The right half of each frame shows its span's colour, and the left half the next span's.
    """
    colors = list(COLORS)
    lines = ["file;subject;start;end;label"]
    for person, span_count in (("P01", 15), ("P02", 6)):
        span_frames = []
        for index in range(span_count):
            color = colors[index % 3]
            left_half = make_frames(colors[(index + 1) % 3], seed=index + span_count)
            right_half = make_frames(color, seed=index + span_count)
            span_frames.append(np.concatenate([left_half, right_half], axis=2))
            lines.append(f"{person}_R01;{person};{2 * index},0;{2 * index + 2},0;{color}")
        write_video(tmp_path / "RGB" / f"{person}_R01.mp4", np.concatenate(span_frames))
    path = tmp_path / "spans.csv"
    path.write_text("\r\n".join(lines))
    return path


@pytest.mark.usefixtures("engine")
def test_model_is_trained_evaluated_and_run_on_the_same_region(spans_csv, config_path, tmp_path):
    val = f"{spans_csv}#P02"
    data_options = ["--train", f"{spans_csv}#P01", "--val", val, "--region", RIGHT_HALF]
    run_options = ["--cells", 1, "--recipe", "head", "--config", config_path, "--out", tmp_path / "out"]
    (simulation,) = invoke_cli_json("simulate", *data_options, *run_options)
    assert (simulation["accuracy"], simulation["clips"]) == (1, 6)
    model_option = ["--model", simulation["model"]]
    (evaluation,) = invoke_cli_json("evaluate", val, *model_option)
    assert (evaluation["accuracy"], evaluation["decisions"], evaluation["segments"]["expected"]) == (1, 60, 6)
    for key in ("decision_accuracy", "unknown_fraction", "decisions", "segments"):
        assert evaluation[key] == simulation[key]
    assert invoke_cli_json("evaluate", val, *model_option, "--region", "0,0,.5,1")[0]["accuracy"] == 0

    frames = np.concatenate([make_frames("red"), make_frames("blue")], axis=2)
    images = [
        (9 + index / 5, 1 + index / 5, make_raw_image_fields(rgb, "nv21")) for index, rgb in enumerate(frames)
    ]
    bag_path = write_bag(tmp_path / "bag", {"/camera": images})
    scores = invoke_cli_json("recognize", bag_path, *model_option)[-1]["scores"]
    assert max(scores, key=scores.get) == "blue"


def test_imported_clips_are_cropped_to_the_camera_region(spans_csv, config, backbone, tmp_path, base_model):
    cameras = ["a", {"name": "b", "region": [0.5, 0, 1, 1]}]
    config_path = write_config(tmp_path, backbone, cell={"cameras": cameras})
    command = ["clips", "import", f"{spans_csv}#P02", "--cell", "press", "--config", config_path]
    with pytest.raises(InvalidArgumentError, match="Give --region one of: a, b"):
        invoke_cli_json(*command)
    assert invoke_cli_json(*command, "--region", "b") == [{"imported": 6, "skipped": []}]
    store = open_clip_store(config, "press")
    for clip in store.list_clips():
        frames = load_clip(store.get_video_path(clip.id), base_model.manifest.preprocessing)
        assert len(frames) == 10
        assert np.abs(frames[:, 16, [10, 20]] - np.array(COLORS[clip.label])).max() < 25


def test_inspect_counts_clips_and_finds_unreadable_and_duplicate_ones(val_dir, tmp_path):
    train = shutil.copytree(val_dir, tmp_path / "train")
    val = tmp_path / "val"
    sheet_path = tmp_path / "sheet.png"
    (train / "red" / "empty.mp4").touch()
    write_video(train / "RED " / "s50_1.mp4", make_frames("red", 3, seed=5))
    write_video(val / "green" / "s01_9.mp4", make_frames("green", seed=7))
    write_video(val / "purple" / "s60_1.mp4", make_frames("blue", seed=8))
    original_frames = [frame.read() for frame in read_frames(VideoSource(train / "blue" / "s02_1.mp4"))]
    write_timestamped_video(val / "blue" / "copy.mkv", original_frames, np.arange(10) / 5, qp="4")

    (report,) = invoke_cli_json("inspect", train, "--val", val, "--sheet", sheet_path)
    assert {name: list(fields["clips"].values()) for name, fields in report["classes"].items()} == {
        "RED": [5, 0],
        "blue": [4, 1],
        "green": [4, 1],
        "purple": [0, 1],
    }
    assert report["seconds"] == {"least": 0.6, "median": 2, "most": 2, "total": 30.6}
    assert report["shorter_than_window"] == 1
    assert report["people_in_both"] == ["s01"]
    assert report["clips_in_both"] == [{"train": f"{train}/blue/s02_1.mp4", "val": f"{val}/blue/copy.mkv"}]
    assert [file["path"] for file in report["skipped"]] == [f"{train}/red/empty.mp4"]
    assert cv2.imread(str(sheet_path))[94, 72].tolist() == pytest.approx(RED_BGR, abs=15)
    assert invoke_cli_json("inspect", tmp_path, "--sheet", sheet_path) == [report]


def test_inspect_shows_overlapping_spans_and_the_region(spans_csv, tmp_path):
    sheet_path = tmp_path / "sheet.png"
    options = ["--val", f"{spans_csv}#P02", "--sheet", str(sheet_path), "--region", RIGHT_HALF]
    result = CliRunner().invoke(app, ["inspect", str(spans_csv), *options])
    assert "6 clips of val are in train too" in result.stdout
    assert "People in both: p02." in result.stdout
    assert cv2.imread(str(sheet_path))[94, 50].tolist() == pytest.approx(RED_BGR, abs=15)
