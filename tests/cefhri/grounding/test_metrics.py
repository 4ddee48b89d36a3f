"""VQA accuracy, BLEU-4 and CIDEr."""

import numpy as np
import pytest

from cefhri.grounding.data.samples import ImageSample, TextAnnotation
from cefhri.grounding.metrics import score_captions


def test_vqa_accuracy_is_the_mean_over_leaving_out_each_annotator():
    rng = np.random.default_rng(0)
    for _ in range(50):
        answers = tuple(rng.choice(list("abcd"), 10).tolist())
        accuracies = [min(1, (answers[:index] + answers[index + 1 :]).count("a") / 3) for index in range(10)]
        assert TextAnnotation("?", answers).compute_vqa_accuracy("a") == pytest.approx(np.mean(accuracies))
    assert [TextAnnotation("?", ("a",)).compute_vqa_accuracy(answer) for answer in "ab"] == [1, 0]


def test_caption_scores_ignore_case_and_punctuation():
    references = ["A dog runs, far off.", "Two cats sleep INSIDE today!"]
    samples = [ImageSample(None, (TextAnnotation(text),)) for text in references]
    captions = ["a dog runs far off", "two cats sleep inside today"]
    assert score_captions(captions, samples) == pytest.approx({"bleu4": 1, "cider": 10})
    assert score_captions(captions[::-1], samples) == pytest.approx({"bleu4": 0, "cider": 0}, abs=1e-6)
