"""Embedding stored clips of both framings in the background."""

from contextlib import closing

import numpy as np

from cefhri.labelling.embedding_worker import EmbeddingWorker
from cefhri.storage.cell import open_clip_store, open_model_store
from dev_support.crop_clips import make_crop_clip
from dev_support.waiting import wait_until
from edge_models.video.encoding import encode_mp4


def test_both_framings_are_embedded_independently_and_a_clip_without_boxes_is_omitted(
    config, base_model, engine
):
    store = open_clip_store(config, "press")
    frames = make_crop_clip("red")
    whole_frame_mp4 = encode_mp4(frames.pixels, 5)
    for _ in range(2):
        store.add_clip(frames.encode(5), 2, framing="people")
    store.add_clip(whole_frame_mp4, 2)
    store.add_clip(whole_frame_mp4, 2, framing="people")
    compatibility_hash = base_model.manifest.compatibility_hash
    with closing(EmbeddingWorker(store, open_model_store(config, "press"), config.cell)) as worker:
        worker.notify_activity()
        wait_until(lambda: store.embeddings.list_unembedded_clip_ids(compatibility_hash) == [4])
    first_crop, second_crop, whole_frame = store.embeddings.load_pool(compatibility_hash).vectors
    np.testing.assert_array_equal(first_crop, second_crop)
    # The pixels are equal, so only the motion of the window can differ.
    assert not np.allclose(first_crop, whole_frame)
