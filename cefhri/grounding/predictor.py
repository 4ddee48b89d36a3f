"""Inference with a trained model: captions of images and videos, and answers to questions about them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cefhri.config.grounding_defaults import DEFAULT_FRAME_INTERVAL_S
from cefhri.grounding.data.vocabulary import tokenize_text
from cefhri.grounding.model_artifact import load_network
from cefhri.grounding.nn.answerer import MAX_QUESTION_WORDS
from cefhri.grounding.nn.image_encoder import ImageEncoder
from cefhri.grounding.nn.network import ScoredAnswer
from cefhri.grounding.schema import GroundingTask
from edge_models.errors import InvalidArgumentError
from edge_models.nn.factory import select_device
from edge_models.schema import Array, RuntimeConfig, Sampling
from edge_models.video.reader import sample_at_interval
from edge_models.video.source import VideoSource

MAX_QUESTION_CHARACTERS = 1000

log = logging.getLogger(__name__)


class FrameCaption(NamedTuple):
    """The caption of the frame at `time_s`, which is 0 for an image file."""

    time_s: float
    caption: str


class FrameAnswer(NamedTuple):
    """The answer about the frame at `time_s`, which is 0 for an image file, and its probability."""

    time_s: float
    answer: str
    score: float


class GroundingPredictor:
    """The model for `task` in `model_directory`, with its backbone. It takes RGB images of any size."""

    def __init__(self, model_directory: Path, task: GroundingTask, runtime: RuntimeConfig) -> None:
        device = select_device(runtime)
        self._network = load_network(model_directory, task, device)
        self._encoder = ImageEncoder(self._network.card.backbone_manifest, device)

    @property
    def sampling(self) -> Sampling:
        """The model's preprocessing settings, which include its input size."""
        return self._encoder.manifest.preprocessing

    def generate_caption(self, rgb: Array) -> str:
        """Return a caption for one image."""
        return self._network.generate_captions(self._encoder.encode_images([rgb]))[0]

    def answer_question(self, rgb: Array, question: str) -> ScoredAnswer:
        """Return the likeliest answer to `question` about one image, without calling `validate_question`."""
        return self._network.answer_questions(self._encoder.encode_images([rgb]), [[question]])[0]

    def validate_question(self, question: str) -> str:
        """Return a warning that lists the words of `question` outside the vocabulary, or an empty string.

        Raises:
            InvalidArgumentError: `question` is too long, or has no word of the vocabulary.
        """
        words = tokenize_text(question[: MAX_QUESTION_CHARACTERS + 1])
        if len(question) > MAX_QUESTION_CHARACTERS or len(words) > MAX_QUESTION_WORDS:
            raise InvalidArgumentError(
                f"The question has over {MAX_QUESTION_WORDS} words or {MAX_QUESTION_CHARACTERS} characters.",
                hint="Shorten it.",
            )
        unknown_words = [word for word in words if not self._network.has_word(word)]
        if len(unknown_words) == len(words):
            raise InvalidArgumentError(
                "The question has no word that the model knows.", hint="Use the words of its training data."
            )
        if not unknown_words:
            return ""
        return f"The model does not know these words: {', '.join(dict.fromkeys(unknown_words))}."

    def caption_source(
        self, source: VideoSource, interval_s: float = DEFAULT_FRAME_INTERVAL_S
    ) -> Iterator[FrameCaption]:
        """Yield a caption for an image file, or for one frame in every `interval_s` seconds of a video."""
        for time_s, rgb in self._sample_frames(source, interval_s):
            yield FrameCaption(time_s, self.generate_caption(rgb))

    def answer_about_source(
        self, source: VideoSource, question: str, interval_s: float = DEFAULT_FRAME_INTERVAL_S
    ) -> Iterator[FrameAnswer]:
        """Check `question`, log any warning, and yield an answer for each frame, as in `caption_source`."""
        if warning := self.validate_question(question):
            log.warning("%s", warning)
        for time_s, rgb in self._sample_frames(source, interval_s):
            answer = self.answer_question(rgb, question)
            yield FrameAnswer(time_s, answer.text, answer.score)

    def _sample_frames(self, source: VideoSource, interval_s: float) -> Iterator[tuple[float, Array]]:
        """Yield the time, rounded to a millisecond, and the preprocessed pixels of each sampled frame."""
        for time_s, rgb in sample_at_interval(source, self.sampling, interval_s):
            yield round(time_s, 3), rgb
