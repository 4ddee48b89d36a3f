"""Initial word embeddings, on which clients agree without exchanging their vocabularies."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
from tokenizers import Tokenizer

from cefhri.grounding.data.vocabulary import SPECIAL_TOKENS
from edge_models.backbones.checkpoint import TOKENIZER_FILENAME, WEIGHTS_FILENAME, locate_checkpoint
from edge_models.schema import Array

_TOKEN_EMBEDDING_TENSOR = "text_model.embeddings.token_embedding.weight"


def create_word_embeddings(words: Sequence[str], backbone: str, width: int) -> Array:
    """Return float32 unit vectors [words, width], each determined by its word's spelling and `backbone`.

    With X-CLIP they are a random projection of its text encoder's token embeddings, in which similar words
    are close. With a backbone that has no text encoder they are random.
    """
    checkpoint_directory = locate_checkpoint(backbone)
    token_embeddings = _load_token_embeddings(checkpoint_directory)
    tokenizer_path = checkpoint_directory / TOKENIZER_FILENAME
    # Unlike Generator's, RandomState's output is the same in every NumPy version.
    embeddings = np.stack([np.random.RandomState(zlib.crc32(word.encode())).randn(width) for word in words])
    if token_embeddings is not None and tokenizer_path.is_file():
        tokenizer = Tokenizer.from_file(str(tokenizer_path))
        mean = token_embeddings.mean(axis=0)
        projection = np.random.RandomState(0).randn(token_embeddings.shape[1], width)
        for index, word in enumerate(words):
            if word in SPECIAL_TOKENS:
                continue
            if token_ids := tokenizer.encode(word, add_special_tokens=False).ids:
                embeddings[index] = (token_embeddings[token_ids].mean(axis=0) - mean) @ projection
    normalized: Array = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    return normalized.astype(np.float32)


def _load_token_embeddings(checkpoint_directory: Path) -> Array | None:
    """Return the text encoder's token embeddings [tokens, dim], or None if the checkpoint has none."""
    with safetensors.safe_open(checkpoint_directory / WEIGHTS_FILENAME, "pt") as weights:
        tensor_names = weights.keys()
        if _TOKEN_EMBEDDING_TENSOR not in tensor_names:
            return None
        embeddings: Array = weights.get_tensor(_TOKEN_EMBEDDING_TENSOR).float().numpy()
        return embeddings
