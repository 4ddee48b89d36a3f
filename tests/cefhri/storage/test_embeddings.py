"""The named queries on clip embeddings."""

import numpy as np
import pytest

from cefhri.active_learning.label_codes import SKIPPED, UNANNOTATED
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.embeddings import ClipEmbedding


@pytest.fixture
def store(tmp_path):
    """Clips 1 to 3 have an embedding that is filled with their id, and clip 4 has none."""
    store = ClipStore(tmp_path, capacity_mb=1)
    for clip_id in (1, 2, 3):
        store.add_clip(b"video", 1, embedding=ClipEmbedding("hash", (2, 1), np.full(3, clip_id)))
    store.add_clip(b"video", 1)
    return store


def test_the_pool_has_only_embeddings_with_the_compatibility_hash(store):
    pool = store.embeddings.load_pool("hash")
    assert pool.clip_ids.tolist() == pool.vectors[:, 0].tolist() == [1, 2, 3]
    assert pool.group_dims == (2, 1)
    assert store.embeddings.load_pool("other").vectors.shape == (0, 1)
    assert store.embeddings.list_unembedded_clip_ids("hash") == [4]


def test_a_label_that_is_not_an_action_counts_as_skipped(store):
    store.set_labels({1: "blue", 2: "retired"})
    label_indices = store.embeddings.load_label_indices(np.array([1, 2, 3]), ["red", "blue"])
    assert label_indices.tolist() == [1, SKIPPED, UNANNOTATED]


def test_a_transfer_moves_the_embedding_and_changes_the_pool_signature(store):
    signature = store.embeddings.get_pool_signature("hash")
    store.embeddings.transfer_embedding(1, 4)
    pool = store.embeddings.load_pool("hash")
    assert (pool.clip_ids.tolist(), pool.vectors[:, 0].tolist()) == ([2, 3, 4], [2, 3, 1])
    assert store.embeddings.get_pool_signature("hash") != signature
