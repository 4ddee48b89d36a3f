"""Answer normalization and vocabularies."""

import pytest

from cefhri.grounding.data.vocabulary import build_vocabulary, normalize_answer


@pytest.mark.parametrize("answer", ["2.5", "-5", "10:30", "1/2", "m8x1.25", "bin a"])
def test_normalization_keeps_signs_inner_punctuation_and_a_final_article(answer):
    assert normalize_answer(f"The {answer.upper()}.") == answer


def test_vocabulary_starts_with_a_thousand_concepts_and_omits_further_rare_words():
    texts = [f"the w{index} " * 3 for index in range(1100)] + ["rare"]
    vocabulary = build_vocabulary(texts)
    assert (vocabulary.concept_count, len(vocabulary.words)) == (1000, 2 + 1101)
    assert vocabulary.words.index("the") >= 1002
