"""The caches of a long-lived feature extractor, while its clips and its code change."""

import os

import pytest

from cefhri.operations.backup import back_up_cell, restore_backup
from cefhri.storage.cell import open_clip_store
from cefhri.storage.importing import populate_cells
from cefhri.training import feature_extractor
from cefhri.training.feature_extractor import FeatureExtractor
from edge_models.datasets import load_labelled_directory
from edge_models.errors import VideoError
from edge_models.nn.factory import get_shared_network


class DisabledCache:
    def load_features(self, clip_id, key):
        return None

    def save_features(self, clip_id, key, features):
        pass


def ignore_interrupts():
    pass


@pytest.fixture
def store(config, val_dir):
    (cell,), _ = populate_cells(config, [load_labelled_directory(val_dir)[:3]])
    return open_clip_store(config, cell)


@pytest.fixture
def network(config, base_model):
    return get_shared_network(base_model.manifest, config.cell)


@pytest.fixture
def extractor(config, store, base_model):
    return FeatureExtractor(store, base_model.manifest, config.cell, DisabledCache())


@pytest.fixture
def select_readable_ids(extractor, network, store):
    def select_ids():
        clips = extractor.select_readable_clips(network, store.list_clips(), ignore_interrupts)
        return [clip.id for clip in clips]

    return select_ids


def test_a_clip_is_left_out_while_it_is_damaged_or_missing(store, select_readable_ids):
    assert select_readable_ids() == [1, 2, 3]
    intact_video = store.get_video_path(2).read_bytes()
    store.get_video_path(2).write_bytes(b"junk")
    store.get_video_path(3).unlink()
    assert select_readable_ids() == [1]
    store.get_video_path(2).write_bytes(intact_video)
    assert select_readable_ids() == [1, 2]


def test_damage_that_keeps_the_size_and_time_of_a_file_fails_only_once(store, extractor, select_readable_ids):
    select_readable_ids()
    path = store.get_video_path(2)
    stat = path.stat()
    path.write_bytes(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(VideoError):
        extractor.load_frames(store.get_clips([2])[0])
    assert select_readable_ids() == [1, 3]


def test_a_deleted_clip_leaves_no_descriptors_in_memory(
    store, extractor, network, base_model, select_readable_ids
):
    clips = store.list_clips()
    extractor.compute_model_descriptors(network, base_model, clips, ignore_interrupts)
    store.remove_clips([2])
    select_readable_ids()
    with pytest.raises(VideoError):
        extractor.compute_model_descriptors(network, base_model, clips, ignore_interrupts)


def test_features_that_other_code_cached_are_not_used(config, store, network, base_model, monkeypatch):
    def compute_features():
        FeatureExtractor(store, base_model.manifest, config.cell).compute_frozen_features(network, clip)

    (clip,) = store.get_clips([1])
    compute_features()
    store.get_video_path(1).write_bytes(b"junk")
    compute_features()
    monkeypatch.setattr(feature_extractor, "compute_code_digest", lambda *paths: "upgraded")
    with pytest.raises(VideoError):
        compute_features()


def test_a_restored_clip_stays_on_its_side_of_the_validation_split(
    config, store, network, base_model, tmp_path
):
    def list_validation_flags(clip_store):
        extractor = FeatureExtractor(clip_store, base_model.manifest, config.cell)
        clips = extractor.compute_labelled_descriptors(
            network, base_model, clip_store.list_clips(), ignore_interrupts
        )
        return [clip.is_validation for clip in clips]

    store.remove_clips([1])
    back_up_cell(config, store.directory.name, tmp_path / "backup.zip")
    replacement = open_clip_store(config, "replacement")
    replacement.remove_clips([replacement.add_clip(b"video", 1) for _ in range(2)])
    restore_backup(config, tmp_path / "backup.zip", "replacement")
    assert [clip.id for clip in replacement.list_clips()] == [3, 4]
    assert list_validation_flags(replacement) == list_validation_flags(store) == [False, True]
