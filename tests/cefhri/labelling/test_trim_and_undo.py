"""How trimming and undoing affect the clip store and the holdout."""

import numpy as np
import pytest
from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.labelling.annotation_service import AnnotationEdit, AnnotationService
from cefhri.storage.cell import open_clip_store
from cefhri.storage.holdout import HoldoutSplit
from dev_support.crop_clips import make_crop_clip
from dev_support.synthetic import make_frames
from edge_models.errors import CefhriError
from edge_models.video.encoding import encode_mp4
from edge_models.video.person_clips import load_stored_clip


@pytest.fixture
def store(config):
    return open_clip_store(config, "press")


@pytest.fixture
def service(store, base_model):
    return AnnotationService(store, base_model.manifest)


def test_undo_keeps_a_later_annotation_and_a_trim_of_a_training_clip_is_no_test_clip(store, service):
    store.add_clip(encode_mp4(make_frames("red", 20), 5), 4, import_digest="imported")
    first_result = service.annotate_clips({1: AnnotationEdit(None, "red")})
    service.annotate_clips({1: AnnotationEdit("red", "blue")})
    with pytest.raises(CefhriError, match="answered again"):
        service.undo_change(first_result.undo_token)
    HoldoutSplit(store).mark_trained([1])
    with pytest.raises(CefhriError, match="no frames"):
        service.trim_clip(1, AnnotationEdit("blue", "red"), 5, 6)
    trim_result = service.trim_clip(1, AnnotationEdit("blue", "red"), 1, 3)
    assert HoldoutSplit(store).select_test_clips(store.list_clips(labelled=True), store.list_clips()) == []
    service.undo_change(trim_result.undo_token)
    assert [(clip.id, clip.label) for clip in store.list_clips()] == [(1, "blue")]


def test_a_trim_keeps_crops_windows_boxes_and_framing(store, service, base_model):
    frames = make_crop_clip("red", 20)
    store.add_clip(frames.encode(5), 4, framing="people")
    service.trim_clip(1, AnnotationEdit(None, "red"), 2, 3)
    (clip,) = store.list_clips(labelled=True)
    assert (clip.framing, clip.context_duration_s, clip.duration_s) == ("people", 1.6, 1)
    actual = load_stored_clip(store.get_video_path(clip.id), base_model.manifest.preprocessing, clip.framing)
    expected = frames.slice_frames(2, 15)
    np.testing.assert_allclose(actual[1:], expected[1:], atol=1e-5)
    assert np.abs(actual.pixels.astype(int) - expected.pixels).mean() < 8


def test_a_trim_is_made_once_survives_undo_if_relabelled_and_is_forgotten_with_its_parent(
    store, service, config_path
):
    for _ in range(2):
        store.add_clip(encode_mp4(make_frames("red", 20), 5), 4)
    trim_result = service.trim_clip(1, AnnotationEdit(None, "red"), 1, 3)
    assert service.trim_clip(1, AnnotationEdit(None, "blue"), 1, 3) == (None, [1])
    store.set_label([3], "green")
    with pytest.raises(CefhriError, match="answered again"):
        service.undo_change(trim_result.undo_token)
    assert sorted(store.get_related_clip_ids([3])) == [1, 3]
    assert CliRunner().invoke(app, ["clips", "forget", "1", "--config", str(config_path)]).exit_code == 0
    assert [clip.id for clip in store.list_clips()] == [2]
