"""Evaluation on unreadable files and on long recordings."""

import shutil

import numpy as np

from dev_support.synthetic import make_frames
from edge_models.datasets import load_labelled_directory
from edge_models.evaluation import clips
from edge_models.evaluation.evaluator import Evaluator
from edge_models.inference.stream import StreamingRecognizer


def test_evaluation_lists_skipped_videos_and_ignores_other_files(base_model, val_dir, tmp_path):
    root = shutil.copytree(val_dir, tmp_path / "données: val")
    valid_video = next((root / "red").iterdir())
    (root / "red" / "cut.mp4").write_bytes(valid_video.read_bytes()[:900])
    (root / "red" / "empty.MP4").touch()
    (root / "red" / "._s00_1.mp4").write_text("junk")
    (root / "red" / "Thumbs.db").write_text("junk")
    (root / "purple").mkdir()
    shutil.copy(valid_video, root / "purple" / "other.mp4")
    result = Evaluator(load_labelled_directory(root), framing="frame").evaluate(base_model)
    assert result.clip_count == 12
    assert {file.path.name for file in result.skipped} == {"cut.mp4", "empty.MP4", "other.mp4"}


def test_long_recording_is_scored_by_evenly_spaced_windows(engine, base_model, monkeypatch):
    recognizer = StreamingRecognizer(engine, base_model)
    predictions = [recognizer.predict_step(frame) for frame in make_frames("red", 30)]
    all_descriptors = clips.extract_clip_features(predictions).descriptors
    monkeypatch.setattr(clips, "MAX_SCORED_WINDOWS", 8)
    np.testing.assert_array_equal(clips.extract_clip_features(predictions).descriptors, all_descriptors[::4])
