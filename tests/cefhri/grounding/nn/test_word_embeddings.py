"""Initial word embeddings, from the real backbone."""

import numpy as np

from cefhri.grounding.nn.word_embeddings import create_word_embeddings
from edge_models.schema import DEFAULT_BACKBONE


def test_similar_words_are_close_and_independent_of_the_vocabulary():
    dog, puppy, table = create_word_embeddings(["dog", "puppy", "table"], DEFAULT_BACKBONE, 256)
    assert dog @ puppy > 0.15 + dog @ table
    assert np.array_equal(create_word_embeddings(["cat", "dog"], DEFAULT_BACKBONE, 256)[1], dog)
