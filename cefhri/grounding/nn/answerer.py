"""The question answering decoder: top-down attention, after Anderson et al. (2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_QUESTION_WORDS = 24
DROPOUT = 0.4


class Answerer(nn.Module):
    """Encodes a question with a GRU, attends to the image with it, and classifies the product of the two.

    The names of attributes that hold parameters are stored as tensor names. `seen` projects the attended
    image features, `asked` projects the question, `attend` weights the attention's channels, and `choose`
    is the classifier.
    """

    def __init__(self, width: int, answer_count: int) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, batch_first=True)
        self.key = _create_projection(width)
        self.query = _create_projection(width)
        self.seen = _create_projection(width)
        self.asked = _create_projection(width)
        self.attend = nn.Parameter(torch.full((width,), width**-0.5))
        self.choose = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(2 * width, answer_count)
        )
        self.dropout = nn.Dropout(DROPOUT)

    def forward(
        self, features: Tensor, image_indices: Tensor, word_ids: Tensor, word_embeddings: Tensor
    ) -> Tensor:
        """Return float32 logits [questions, answers].

        Args:
            features: [images, FEATURE_COUNT, width].
            image_indices: The image that each question is about.
            word_ids: [questions, time]. Each row ends with `END_ID` and is padded with -1.
            word_embeddings: [words, width].
        """
        width = word_embeddings.shape[1]
        inputs = functional.embedding(word_ids.clamp(min=0), word_embeddings) * width**0.5
        hidden_states, _ = self.gru(self.dropout(inputs))
        last_steps = (word_ids >= 0).sum(dim=1) - 1
        questions = hidden_states[torch.arange(len(word_ids)), last_steps]
        keys = self.key(features).index_select(0, image_indices)
        values = features.index_select(0, image_indices)
        queries = (self.query(questions) * self.attend)[:, None]
        attention_weights = (queries @ keys.transpose(1, 2)).softmax(dim=2)
        attended = (attention_weights @ values)[:, 0]
        logits: Tensor = self.choose(self.seen(self.dropout(attended)) * self.asked(questions))
        return logits.float()


def _create_projection(width: int) -> nn.Sequential:
    """Return a square linear layer followed by a ReLU."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU())
