"""The in-memory form of a captioning or question answering dataset, whatever its file format."""

from pathlib import Path
from typing import NamedTuple

from cefhri.grounding.schema import GroundingTask
from edge_models.datasets import SkippedFile

# In VQA accuracy, an answer scores 1 if this many annotators gave it.
FULL_SCORE_ANSWER_COUNT = 3


class TextAnnotation(NamedTuple):
    """A caption, or a question with one answer from each annotator."""

    text: str
    answers: tuple[str, ...] = ()

    def compute_vqa_accuracy(self, answer: str) -> float:
        """Return the VQA accuracy of `answer`, averaged over leaving out each annotator.

        With `FULL_SCORE_ANSWER_COUNT` annotators or fewer, it is the fraction who gave `answer`.
        """
        annotator_count = len(self.answers)
        match_count = self.answers.count(answer)
        if annotator_count <= FULL_SCORE_ANSWER_COUNT:
            return match_count / annotator_count
        score_without_match = min(1, (match_count - 1) / FULL_SCORE_ANSWER_COUNT)
        score_without_mismatch = min(1, match_count / FULL_SCORE_ANSWER_COUNT)
        mismatch_count = annotator_count - match_count
        return (match_count * score_without_match + mismatch_count * score_without_mismatch) / annotator_count


class ImageSample(NamedTuple):
    """An image file with its captions, or with its questions."""

    path: Path
    annotations: tuple[TextAnnotation, ...]

    @property
    def full_text(self) -> str:
        """Every caption or question, each followed by its distinct answers, joined by spaces."""
        texts = []
        for annotation in self.annotations:
            texts += [annotation.text, *dict.fromkeys(annotation.answers)]
        return " ".join(texts)


class GroundingDataset(NamedTuple):
    """One client's data.

    Attributes:
        source: The file or directory that it was loaded from.
        task: Whether it has captions or questions.
        subsets: `train`, `dev` and `test` as far as split files list them, or else only `all`.
        skipped: The images that cannot be used, each with the reason.
    """

    source: Path
    task: GroundingTask
    subsets: dict[str, list[ImageSample]]
    skipped: list[SkippedFile]

    @property
    def training_samples(self) -> list[ImageSample]:
        """The `train` subset, or every sample if the dataset is not split."""
        return self.subsets.get("all") or self.subsets.get("train", [])
