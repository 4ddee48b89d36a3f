"""BLEU-4 and CIDEr of a captioning model, and VQA accuracy of a question answering model."""

from collections.abc import Sequence

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from cefhri.grounding.data.samples import ImageSample
from cefhri.grounding.data.vocabulary import tokenize_text
from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.network import GroundingNetwork

EVALUATION_BATCH_SIZE = 100


def evaluate_network(
    network: GroundingNetwork, feature_cache: ImageFeatureCache, samples: Sequence[ImageSample]
) -> dict[str, float]:
    """Score `network` on `samples`, whose images must have been added to `feature_cache`.

    Returns:
        `bleu4` (0 to 1) and `cider` (0 to 10) for captions, or `accuracy` (0 to 1) for questions.
    """
    predictions: list[str] = []
    for start in range(0, len(samples), EVALUATION_BATCH_SIZE):
        batch = samples[start : start + EVALUATION_BATCH_SIZE]
        patches = feature_cache.load_features([sample.path for sample in batch])
        if network.card.task == "captions":
            predictions += network.generate_captions(patches)
        else:
            questions = [[annotation.text for annotation in sample.annotations] for sample in batch]
            predictions += [answer.text for answer in network.answer_questions(patches, questions)]
    if network.card.task == "captions":
        return score_captions(predictions, samples)
    return score_answers(predictions, samples)


def score_captions(captions: Sequence[str], samples: Sequence[ImageSample]) -> dict[str, float]:
    """Return the `bleu4` and `cider` of one caption for each sample, against its tokenized references."""
    hypotheses = {index: [caption] for index, caption in enumerate(captions)}
    references = {
        index: [" ".join(tokenize_text(annotation.text)) for annotation in sample.annotations]
        for index, sample in enumerate(samples)
    }
    bleu_scores, _ = Bleu().compute_score(references, hypotheses, verbose=0)
    cider, _ = Cider().compute_score(references, hypotheses)
    return {"bleu4": float(bleu_scores[3]), "cider": float(cider)}


def score_answers(answers: Sequence[str], samples: Sequence[ImageSample]) -> dict[str, float]:
    """Return the mean VQA `accuracy` of one answer for each question of `samples`."""
    questions = [annotation for sample in samples for annotation in sample.annotations]
    accuracies = [
        question.compute_vqa_accuracy(answer) for question, answer in zip(questions, answers, strict=True)
    ]
    return {"accuracy": sum(accuracies) / len(accuracies)}
