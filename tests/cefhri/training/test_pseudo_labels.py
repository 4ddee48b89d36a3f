"""Training runs with `cell.auto_label`."""

import itertools

import pytest

from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_clip_store
from cefhri.storage.embeddings import compute_clip_embedding
from cefhri.storage.holdout import MIN_SEPARATION_S, HoldoutSplit
from cefhri.training import cross_validation
from dev_support.synthetic import COLORS, make_frames
from edge_models.inference.stream import StreamingRecognizer
from edge_models.video.encoding import encode_mp4

LABELS = list(COLORS)
LABELLED_CLIP_COUNT = 18


@pytest.fixture
def store(config, base_model, engine, tmp_path):
    """48 clips, of which the first are labelled. The last three repeat the first three, one second later."""
    store = open_clip_store(config, "cell1")
    video_path = tmp_path / "clip.mp4"
    for index in range(48):
        repeat_index, scene_index = divmod(index, 45)
        color = LABELS[index % 3]
        recorded_at = 100 * (1 + scene_index) + repeat_index
        mp4 = encode_mp4(make_frames(color, seed=scene_index % 21), 5)
        if index < LABELLED_CLIP_COUNT:
            # These lack an embedding, as imported clips do.
            store.add_clip(mp4, 2, label=color, recorded_at=recorded_at)
            continue
        video_path.write_bytes(mp4)
        predictions = StreamingRecognizer(engine, base_model).predict_source(video_path)
        descriptors = [prediction.descriptor for _, prediction in predictions]
        embedding = compute_clip_embedding(
            descriptors, base_model.manifest.compatibility_hash, engine.group_dims
        )
        store.add_clip(mp4, 2, recorded_at=recorded_at, embedding=embedding)
    return store


def run_training(config, **cell_settings):
    config = config.with_overrides(cell=cell_settings, night={"recipe": "head"})
    return SimulatedPlant(config, config.build_plan(), ["cell1"]).run_training()


def test_pseudo_labelled_clips_are_trained_on_but_never_scored(config, store, monkeypatch):
    labelled_clips = store.list_clips(labelled=True)
    score_clip = cross_validation._score_clip
    scored_ids = set()

    def score_and_record_clip(clip, *arguments):
        scored_ids.add(clip.clip_id)
        return score_clip(clip, *arguments)

    monkeypatch.setattr(cross_validation, "_score_clip", score_and_record_clip)
    assert run_training(config, auto_label=True).version.number == 1

    pseudo_labelled_clips = store.list_pseudo_labelled_clips()
    assert len(pseudo_labelled_clips) >= 10
    for clip in pseudo_labelled_clips:
        assert (clip.pseudo_label, clip.label) == (LABELS[(clip.id - 1) % 3], None)
    assert store.list_clips(labelled=True) == labelled_clips
    holdout = HoldoutSplit(store)
    assert {clip.id for clip in pseudo_labelled_clips} <= holdout.get_trained_clip_ids()
    test_clips = holdout.select_test_clips(labelled_clips, store.list_clips())
    assert [clip.id for clip in test_clips] == [1, 2, 3]
    for test_clip, training_clip in itertools.product(test_clips, pseudo_labelled_clips):
        assert abs(test_clip.recorded_at - training_clip.recorded_at) > MIN_SEPARATION_S
    assert scored_ids == {clip.id for clip in labelled_clips[3:]}


def test_by_default_a_cell_neither_assigns_nor_trains_on_pseudo_labels(config, store):
    store.set_pseudo_labels({20: "red"})
    assert run_training(config).version.number == 1
    assert [clip.id for clip in store.list_pseudo_labelled_clips()] == [20]
    assert max(HoldoutSplit(store).get_trained_clip_ids()) <= LABELLED_CLIP_COUNT
