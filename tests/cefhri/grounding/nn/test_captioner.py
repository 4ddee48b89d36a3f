"""Beam search, against exhaustive search."""

import functools
import itertools

import pytest
import torch

from cefhri.grounding.data.vocabulary import END_ID
from cefhri.grounding.nn import captioner


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_wide_beam_finds_the_likeliest_caption(seed, monkeypatch):
    monkeypatch.setattr(captioner, "MAX_CAPTION_WORDS", 3)
    monkeypatch.setattr(captioner, "LABEL_SMOOTHING", 0)
    torch.manual_seed(seed)
    decoder = captioner.Captioner(width=8, word_count=5).eval()
    word_embeddings = 3 * torch.randn(5, 8)
    features = torch.randn(2, 36, 8)
    captions = [list(ids) for length in (1, 2, 3) for ids in itertools.product((2, 3, 4), repeat=length)]

    def compute_loss(image_index, caption):
        word_ids = torch.tensor([[*caption, END_ID][:3]])
        return decoder.compute_loss(features, torch.tensor([image_index]), word_ids, word_embeddings)

    expected = [min(captions, key=functools.partial(compute_loss, image_index)) for image_index in range(2)]
    assert decoder.run_beam_search(features, word_embeddings, beam_size=50) == expected
