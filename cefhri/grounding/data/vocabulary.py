"""Tokenization, answer normalization, and each client's private vocabulary."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

SPECIAL_TOKENS = ("<end>", "<unknown>")
END_ID = SPECIAL_TOKENS.index("<end>")
UNKNOWN_ID = SPECIAL_TOKENS.index("<unknown>")
MAX_WORD_COUNT = 10_000
MAX_CONCEPT_COUNT = 1000
# Applies to the words after the `MAX_CONCEPT_COUNT` most frequent ones.
MIN_WORD_FREQUENCY = 3

# They are frequent but name nothing in an image, so they are not concepts.
_STOP_WORDS = "a an and are as at be by for from has have in is it its of on the their there to what with"
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS_BY_WORD = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
# A number keeps its sign and its inner punctuation: -5, 2.5, 10:30, 1/2.
_WORD_PATTERN = re.compile(r"(?:(?<!\S)-(?=\d))?\w+(?:(?:['-]|(?<=\d)[.:/](?=\d))\w+)*")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}\b)")
_LIST_SEPARATOR = re.compile(r",(?!\d)")


class Vocabulary(NamedTuple):
    """The special tokens, then `concept_count` concepts, then the other words. A word's index is its id."""

    words: tuple[str, ...]
    concept_count: int


def tokenize_text(text: str) -> list[str]:
    """Split `text` into case-folded words, without punctuation."""
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("_", " ")
    return _WORD_PATTERN.findall(normalized)


def normalize_answer(answer: str) -> str:
    """Normalize `answer` as VQA does: fold case, drop articles, and write number words as digits.

    The items of a comma-separated list are sorted, because DAQUAR's lists are unordered.
    """
    items = set()
    for item in _LIST_SEPARATOR.split(_THOUSANDS_SEPARATOR.sub("", answer)):
        words = [_DIGITS_BY_WORD.get(word, word) for word in tokenize_text(item)]
        # The last word is never an article, as in "bin A".
        items.add(" ".join([word for word in words[:-1] if word not in _ARTICLES] + words[-1:]))
    return ", ".join(sorted(items - {""}))


def build_vocabulary(texts: Iterable[str]) -> Vocabulary:
    """Build a vocabulary of the most frequent words of `texts`. The concepts are the first non-stop words."""
    frequencies = Counter(word for text in texts for word in tokenize_text(text))
    ranked = sorted(frequencies, key=lambda word: (-frequencies[word], word))[:MAX_WORD_COUNT]
    words = ranked[:MAX_CONCEPT_COUNT]
    words += [word for word in ranked[MAX_CONCEPT_COUNT:] if frequencies[word] >= MIN_WORD_FREQUENCY]
    stop_words = set(_STOP_WORDS.split())
    concepts = [word for word in words if word not in stop_words][:MAX_CONCEPT_COUNT] or words
    return Vocabulary((*SPECIAL_TOKENS, *dict.fromkeys([*concepts, *words])), len(concepts))
