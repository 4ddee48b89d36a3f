"""The captioning decoder: an LSTM with spatial attention, as in the Spatial model of Lu et al. (2017)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from cefhri.grounding.data.vocabulary import END_ID, UNKNOWN_ID

BEAM_SIZE = 3
MAX_CAPTION_WORDS = 20
"""Training captions are truncated to this length, and generation stops at it."""
DROPOUT = 0.4
LABEL_SMOOTHING = 0.1

_LstmState = tuple[Tensor, Tensor]


class _ImageContext(NamedTuple):
    """The decoder's view of the images, with one row for each caption."""

    pooled: Tensor
    keys: Tensor
    values: Tensor


class Captioner(nn.Module):
    """An LSTM that attends to the image after each word. Its output layer is tied to the word embeddings.

    The methods take `features` [images, FEATURE_COUNT, width] and `word_embeddings` [words, width].

    The names of attributes that hold parameters are stored as tensor names. `whole` projects the mean image
    feature, and `mix` combines the hidden state with the attended features.
    """

    def __init__(self, width: int, word_count: int) -> None:
        super().__init__()
        self.whole = nn.Linear(width, width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.mix = nn.Linear(2 * width, width)
        # From the first step, attending to a concept raises the probability of its word.
        self.mix.weight.data[:, width:] += torch.eye(width)
        self.bias = nn.Parameter(torch.zeros(word_count))
        self.dropout = nn.Dropout(DROPOUT)

    def compute_loss(
        self, features: Tensor, image_indices: Tensor, word_ids: Tensor, word_embeddings: Tensor
    ) -> Tensor:
        """Return the mean cross-entropy per word, with teacher forcing.

        Each row of `word_ids` [captions, time] ends with `END_ID` and is padded with -1. `image_indices`
        gives each caption's image.
        """
        # END_ID is also the start token.
        input_ids = functional.pad(word_ids[:, :-1].clamp(min=END_ID), (1, 0), value=END_ID)
        context = self._build_context(features, image_indices)
        outputs, _ = self._decode_words(context, input_ids, word_embeddings, None)
        is_word = word_ids >= 0
        logits = functional.linear(self.dropout(outputs[is_word]), word_embeddings, self.bias)
        return functional.cross_entropy(logits.float(), word_ids[is_word], label_smoothing=LABEL_SMOOTHING)

    def run_beam_search(
        self, features: Tensor, word_embeddings: Tensor, beam_size: int = BEAM_SIZE
    ) -> list[list[int]]:
        """Return for each image the word ids of the caption with the highest log-probability per word."""
        image_count = len(features)
        word_count = len(word_embeddings)
        device = features.device
        image_indices = torch.arange(image_count, device=device)
        beam_starts = image_indices * beam_size
        context = self._build_context(features, image_indices.repeat_interleave(beam_size))
        sequences = torch.full((image_count * beam_size, 1), END_ID, device=device)
        # Each beam starts with one hypothesis, or it would fill with duplicates.
        scores = torch.full((image_count, beam_size), -torch.inf, device=device)
        scores[:, 0] = 0
        is_finished = torch.zeros(image_count * beam_size, dtype=torch.bool, device=device)
        state = None
        for step in range(MAX_CAPTION_WORDS):
            outputs, state = self._decode_words(context, sequences[:, -1:], word_embeddings, state)
            logits = functional.linear(outputs[:, 0], word_embeddings, self.bias)
            log_probabilities = logits.float().log_softmax(dim=1)
            log_probabilities[:, UNKNOWN_ID] = -torch.inf
            if step == 0:
                log_probabilities[:, END_ID] = -torch.inf
            # A finished hypothesis can only repeat END_ID, at no cost.
            log_probabilities[is_finished] = -torch.inf
            log_probabilities[is_finished, END_ID] = 0
            scores, best = (scores.view(-1, 1) + log_probabilities).view(image_count, -1).topk(beam_size)
            parent_rows = (beam_starts[:, None] + best // word_count).flatten()
            next_ids = (best % word_count).flatten()
            sequences = torch.cat([sequences[parent_rows], next_ids[:, None]], dim=1)
            state = (state[0][:, parent_rows], state[1][:, parent_rows])
            is_finished = next_ids == END_ID
            if is_finished.all():
                break
        lengths = ((sequences != END_ID).sum(dim=1) + is_finished).view(image_count, beam_size)
        captions = sequences[beam_starts + (scores / lengths).argmax(dim=1)]
        return [[word_id for word_id in caption if word_id != END_ID] for caption in captions.tolist()]

    def _build_context(self, features: Tensor, image_indices: Tensor) -> _ImageContext:
        """Project each image's features once, and gather them by `image_indices`."""
        tensors = (self.whole(features.mean(dim=1)), self.key(features), features)
        return _ImageContext(*(tensor.index_select(0, image_indices) for tensor in tensors))

    def _decode_words(
        self, context: _ImageContext, word_ids: Tensor, word_embeddings: Tensor, state: _LstmState | None
    ) -> tuple[Tensor, _LstmState]:
        """Run the LSTM and attention over `word_ids`; return [captions, time, width] and the new state."""
        width = word_embeddings.shape[1]
        inputs = functional.embedding(word_ids, word_embeddings) * width**0.5 + context.pooled[:, None]
        hidden, next_state = self.lstm(self.dropout(inputs), state)
        attention_weights = (self.query(hidden) @ context.keys.transpose(1, 2) * width**-0.5).softmax(dim=2)
        return self.mix(torch.cat([hidden, attention_weights @ context.values], dim=2)), next_state
