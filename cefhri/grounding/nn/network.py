"""One client's complete model: the shared modules, and its private embeddings, mapping and decoder."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cefhri.grounding.data.samples import ImageSample
from cefhri.grounding.data.vocabulary import (
    END_ID,
    SPECIAL_TOKENS,
    UNKNOWN_ID,
    build_vocabulary,
    tokenize_text,
)
from cefhri.grounding.nn.aimnet import ConceptDetector, MappingModule, SharedModules
from cefhri.grounding.nn.answerer import MAX_QUESTION_WORDS, Answerer
from cefhri.grounding.nn.captioner import MAX_CAPTION_WORDS, Captioner
from cefhri.grounding.nn.word_embeddings import create_word_embeddings
from cefhri.grounding.schema import FEATURE_COUNT, AimNetConfig, GroundingManifest, GroundingTask
from edge_models.nn.trainable import TrainableModule
from edge_models.schema import Array, Manifest

MAX_ANSWER_COUNT = 3000
# The concept loss is a sum over up to a thousand words, while a decoder's loss is a mean.
CONCEPT_LOSS_WEIGHT = 0.05
# Scales the embeddings' effective learning rate, so that clients' embeddings of a word stay close.
EMBEDDING_GAIN = 0.25
PATCH_MEAN_TENSOR = "centre"
"""The only parameter that is measured rather than trained."""


class ScoredAnswer(NamedTuple):
    """The likeliest answer to a question, and its probability."""

    text: str
    score: float


class GroundingNetwork(TrainableModule):
    """A captioning or question answering model over `patches` [images, FEATURE_COUNT, patch width].

    The names of attributes that hold parameters are stored as tensor names.

    Attributes:
        centre: The mean of this client's patch features.
        embeddings: The word embeddings, divided by `EMBEDDING_GAIN`.
    """

    def __init__(self, card: GroundingManifest) -> None:
        super().__init__()
        self.card = card
        width = card.aimnet_config.width
        self.shared = SharedModules(card.aimnet_config, card.patch_width)
        self.centre = nn.Parameter(torch.zeros(card.patch_width))
        self.embeddings = nn.Parameter(torch.zeros(len(card.words), width))
        self.concepts = ConceptDetector(card.concept_count) if self.shared.detect else None
        self.mapping = MappingModule(width) if self.shared.detect else None
        self.decoder = (
            Captioner(width, len(card.words))
            if card.task == "captions"
            else Answerer(width, len(card.answers))
        )
        self.requires_grad_(False).eval()

    @classmethod
    def from_samples(
        cls,
        task: GroundingTask,
        samples: Sequence[ImageSample],
        aimnet_config: AimNetConfig,
        backbone_manifest: Manifest,
        patch_mean: Array,
    ) -> "GroundingNetwork":
        """Create an untrained network with the words and answers of `samples`. It reseeds PyTorch.

        The word embeddings are initialized from the backbone's text tower, if it has one.
        """
        vocabulary = build_vocabulary(sample.full_text for sample in samples)
        card = GroundingManifest(
            task=task,
            aimnet_config=aimnet_config,
            backbone_manifest=backbone_manifest,
            patch_width=len(patch_mean),
            words=vocabulary.words,
            concept_count=vocabulary.concept_count,
            answers=_list_frequent_answers(samples),
        )
        torch.manual_seed(aimnet_config.seed)
        network = cls(card)
        network.centre.data = torch.tensor(patch_mean)
        embeddings = create_word_embeddings(
            card.words, backbone_manifest.backbone.source, aimnet_config.width
        )
        network.embeddings.data = torch.tensor(embeddings / EMBEDDING_GAIN)
        _initialize_linear_layers(network.shared, aimnet_config.seed)
        if network.concepts:
            network.concepts.initialize_bias(network._build_concept_targets(samples).float().mean(dim=0))
        return network

    @property
    def word_embeddings(self) -> Tensor:
        """The embeddings [words, width] that the concept detector and the decoder share."""
        return self.embeddings * EMBEDDING_GAIN

    def has_word(self, word: str) -> bool:
        """Return whether `word` is in the vocabulary."""
        return word in self._word_ids

    def compute_loss(self, patches: Array, samples: Sequence[ImageSample]) -> Tensor:
        """Return the decoder's cross-entropy on `samples`, plus the weighted concept loss."""
        texts_by_image = [[annotation.text for annotation in sample.annotations] for sample in samples]
        image_indices, word_ids = self._encode_texts(texts_by_image)
        with self.autocast():
            features, concept_evidence = self._encode_patches(patches)
            if isinstance(self.decoder, Captioner):
                loss = self.decoder.compute_loss(features, image_indices, word_ids, self.word_embeddings)
            else:
                logits = self.decoder(features, image_indices, word_ids, self.word_embeddings)
                loss = functional.cross_entropy(logits, self._build_answer_targets(samples))
        if concept_evidence is None:
            return loss
        concept_loss = ConceptDetector.compute_loss(concept_evidence, self._build_concept_targets(samples))
        return loss + CONCEPT_LOSS_WEIGHT * concept_loss

    def generate_captions(self, patches: Array) -> list[str]:
        """Return a caption for each image. The network's task must be `captions`."""
        assert isinstance(self.decoder, Captioner)
        with self.autocast():
            features, _ = self._encode_patches(patches)
            captions = self.decoder.run_beam_search(features, self.word_embeddings)
        return [" ".join(self.card.words[word_id] for word_id in caption) for caption in captions]

    def answer_questions(
        self, patches: Array, questions_by_image: Sequence[Sequence[str]]
    ) -> list[ScoredAnswer]:
        """Return the likeliest answer to every question, as one flat list in the order given."""
        image_indices, word_ids = self._encode_texts(questions_by_image)
        with self.autocast():
            features, _ = self._encode_patches(patches)
            logits = self.decoder(features, image_indices, word_ids, self.word_embeddings)
        scores, answer_ids = logits.softmax(dim=1).max(dim=1)
        return [
            ScoredAnswer(self.card.answers[answer_id], score)
            for answer_id, score in zip(answer_ids.tolist(), scores.tolist(), strict=True)
        ]

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.card.words)}

    @cached_property
    def _answer_ids(self) -> dict[str, int]:
        return {answer: index for index, answer in enumerate(self.card.answers)}

    def _encode_patches(self, patches: Array) -> tuple[Tensor, Tensor | None]:
        """Return the decoder's input [images, FEATURE_COUNT, width] and the concept evidence.

        The evidence is [images, concepts], or None for the baseline, which has no concepts.
        """
        visual, patch_embeddings = self.shared.project_patches(self.to_tensor(patches) - self.centre)
        if not (self.concepts and self.mapping):
            return visual, None
        concept_embeddings = self.word_embeddings[len(SPECIAL_TOKENS) :][: self.card.concept_count]
        evidence = self.concepts(patch_embeddings, functional.normalize(concept_embeddings.detach()))
        textual = _build_textual_features(evidence.detach(), concept_embeddings)
        return self.mapping(*self.shared(visual, textual)), evidence

    def _encode_text(self, text: str) -> list[int]:
        """Return the word ids of `text`, with `UNKNOWN_ID` for words outside the vocabulary."""
        return [self._word_ids.get(word, UNKNOWN_ID) for word in tokenize_text(text)]

    def _encode_texts(self, texts_by_image: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
        """Return each text's image index, and word ids [texts, time] that end in `END_ID` and -1 padding."""
        max_length = MAX_CAPTION_WORDS if self.card.task == "captions" else MAX_QUESTION_WORDS
        sequences = [
            torch.tensor([*self._encode_text(text)[:max_length], END_ID])
            for texts in texts_by_image
            for text in texts
        ]
        word_ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-1)
        image_indices = np.repeat(np.arange(len(texts_by_image)), [len(texts) for texts in texts_by_image])
        return self.to_tensor(image_indices), word_ids.to(self.device)

    def _build_answer_targets(self, samples: Sequence[ImageSample]) -> Tensor:
        """Return soft targets [questions, answers]: the VQA accuracy of each answer."""
        questions = [annotation for sample in samples for annotation in sample.annotations]
        targets = np.zeros((len(questions), len(self._answer_ids)), np.float32)
        for row, question in zip(targets, questions, strict=True):
            for answer in self._answer_ids.keys() & question.answers:
                row[self._answer_ids[answer]] = question.compute_vqa_accuracy(answer)
        return self.to_tensor(targets)

    def _build_concept_targets(self, samples: Sequence[ImageSample]) -> Tensor:
        """Return a mask [images, concepts] of the concepts that occur in each sample's text."""
        is_present = np.zeros((len(samples), len(SPECIAL_TOKENS) + self.card.concept_count), bool)
        for row, sample in zip(is_present, samples, strict=True):
            row[[word_id for word_id in self._encode_text(sample.full_text) if word_id < len(row)]] = True
        return self.to_tensor(is_present[:, len(SPECIAL_TOKENS) :])


def _list_frequent_answers(samples: Sequence[ImageSample]) -> tuple[str, ...]:
    """Return up to `MAX_ANSWER_COUNT` answers of `samples`, the most frequent first."""
    frequencies = Counter(
        answer for sample in samples for annotation in sample.annotations for answer in annotation.answers
    )
    return tuple(sorted(frequencies, key=lambda answer: (-frequencies[answer], answer))[:MAX_ANSWER_COUNT])


def _initialize_linear_layers(module: nn.Module, seed: int) -> None:
    """Draw each linear layer's weights from `seed` and the layer's name, and zero its bias.

    NumPy's RandomState gives every client the same numbers, whatever its PyTorch version.
    """
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear):
            rng = np.random.RandomState(zlib.crc32(f"{seed} {name}".encode()))
            weights = rng.uniform(-1, 1, layer.weight.shape) * layer.in_features**-0.5
            layer.weight.data = torch.tensor(weights).float()
            layer.bias.data = torch.zeros(layer.out_features)


def _build_textual_features(evidence: Tensor, concept_embeddings: Tensor) -> Tensor:
    """Return the embeddings of each image's `FEATURE_COUNT` likeliest concepts, times their probabilities.

    If there are fewer concepts than that, they are repeated.
    """
    concept_count, width = concept_embeddings.shape
    top_ids = evidence.topk(min(FEATURE_COUNT, concept_count)).indices
    concept_ids = top_ids[:, torch.arange(FEATURE_COUNT) % top_ids.shape[1]]
    probabilities = ConceptDetector.compute_probabilities(evidence.gather(1, concept_ids))
    features: Tensor = (
        functional.embedding(concept_ids, concept_embeddings) * probabilities[..., None] * width**0.5
    )
    return features
