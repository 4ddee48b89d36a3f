"""Importing crops of people, and training on them and on stored whole frames."""

import numpy as np
import pytest

from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.importing import import_videos
from cefhri.training.clip_loader import ClipLoader
from dev_support.crop_clips import make_crop_clip
from dev_support.people import compute_color_mask, compute_person_box, render_scenes
from dev_support.synthetic import COLORS, FRAME_SIZE, make_frames, write_video
from edge_models.datasets import LabelledVideo
from edge_models.video.person_clips import ClipFrames, load_stored_clip
from edge_models.video.resizing import resize_frame

CENTER = (240, 160)

pytestmark = pytest.mark.usefixtures("rectangle_detector")


@pytest.fixture
def clip_store(config):
    return open_clip_store(config, "cell1")


@pytest.fixture
def manifest(base_model):
    return base_model.manifest


def add_labelled_clip(clip_store, frames, label):
    """Store the `ClipFrames` `frames`, and return the clip."""
    clip_id = clip_store.add_clip(
        frames.encode(5), len(frames.pixels) / 5, label=label, framing=frames.framing
    )
    return next(clip for clip in clip_store.list_clips() if clip.id == clip_id)


def make_wide_shot(**paths):
    return ClipFrames(np.stack([resize_frame(rgb, FRAME_SIZE) for rgb in render_scenes(2, **paths)]))


def test_import_crops_the_person_and_keeps_an_empty_scene_only_as_idle(clip_store, manifest, tmp_path):
    person_path = write_video(tmp_path / "person.mp4", render_scenes(1, red=CENTER, has_machine=True))
    empty_path = write_video(tmp_path / "empty.mp4", render_scenes(1, has_machine=True))
    videos = [
        LabelledVideo(person_path, "red"),
        LabelledVideo(empty_path, "blue"),
        LabelledVideo(empty_path, "idle"),
    ]
    (skipped_file,) = import_videos(clip_store, videos, manifest, "people")
    assert "Nobody was found" in skipped_file.reason
    clips = {clip.label: clip for clip in clip_store.list_clips()}
    assert {label: clip.framing for label, clip in clips.items()} == {"red": "people", "idle": "frame"}
    crops = load_stored_clip(clip_store.get_video_path(clips["red"].id), manifest.preprocessing, "people")
    np.testing.assert_allclose(crops.boxes, [compute_person_box(*CENTER)] * 5, atol=0.02)
    assert all(compute_color_mask(pixels, "red").mean() > 0.2 for pixels in crops.pixels)


def test_import_of_a_stored_crop_clip_keeps_its_boxes(clip_store, manifest, tmp_path, rectangle_detector):
    expected = make_crop_clip("green")
    (tmp_path / "clip.mp4").write_bytes(expected.encode(5))
    assert not import_videos(clip_store, [LabelledVideo(tmp_path / "clip.mp4", "green")], manifest)
    (clip,) = clip_store.list_clips()
    crops = load_stored_clip(clip_store.get_video_path(clip.id), manifest.preprocessing, clip.framing)
    np.testing.assert_allclose([crops.windows, crops.boxes], [expected.windows, expected.boxes], atol=1e-5)
    assert not rectangle_detector.request_times_s


def test_loader_crops_whole_frames_of_a_wide_shot_without_changing_the_file(config, clip_store, manifest):
    # Nobody is in the first frames.
    wide_shot = make_wide_shot(red=lambda time_s: CENTER if time_s else None)
    clip = add_labelled_clip(clip_store, wide_shot, "red")
    empty_clip = add_labelled_clip(clip_store, make_wide_shot(), "idle")
    original_bytes = clip_store.get_video_path(clip.id).read_bytes()
    loader = ClipLoader(clip_store, manifest, config.cell.model_copy(update={"framing": "auto"}))
    crops = loader.load_clip(clip)
    assert crops.pixels.shape == wide_shot.pixels.shape
    np.testing.assert_allclose(crops.boxes, [compute_person_box(*CENTER)] * 10, atol=0.07)
    assert (loader.get_framing(clip), loader.get_framing(empty_clip)) == ("people", "frame")
    assert loader.load_clip(clip, allow_cropping=False).framing == "frame"
    assert ClipLoader(clip_store, manifest, config.cell).load_clip(clip).framing == "frame"
    assert clip_store.get_video_path(clip.id).read_bytes() == original_bytes


def test_training_run_learns_from_crops_and_close_ups_together(config, clip_store):
    for seed, color in enumerate(COLORS):
        for index in range(6):
            clip_seed = 100 * seed + index
            frames = (
                make_crop_clip(color, seed=clip_seed)
                if index % 2
                else ClipFrames(make_frames(color, seed=clip_seed))
            )
            add_labelled_clip(clip_store, frames, color)
    config = config.with_overrides(cell={"framing": "auto"}, night={"rounds": 1})
    assert SimulatedPlant(config, config.build_plan(), ["cell1"]).run_training().outcome == "promoted"
    assert 0.3 < open_model_store(config, "cell1").load_current().model.crop_fraction < 0.7
