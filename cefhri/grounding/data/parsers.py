"""Parsers of annotation files: COCO captions, VQA, Flickr8k, DAQUAR and CSV."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from cefhri.grounding.data.samples import TextAnnotation
from cefhri.grounding.data.vocabulary import normalize_answer
from edge_models.errors import DatasetError
from edge_models.utils import tables

# VQA v2's largest file has 356 MB.
MAX_JSON_BYTES = 500_000_000
_IMAGE_COLUMNS = ("image", "image id", "image name", "file", "file name", "filename")
_CAPTION_COLUMNS = ("caption", "comment")
_FLICKR_LINE = re.compile(r"\s*(?P<image>.+?)#\d+\s+(?P<caption>.*)")
_DAQUAR_QUESTION = re.compile(
    r"(?P<prefix>.*?)(?:\s+(?:in|on|of)(?:\s+the|\s+this)?)?\s+(?P<image>image\d+)\b(?P<suffix>.*)",
    re.IGNORECASE,
)


class AnnotationRecord(NamedTuple):
    """One caption or question, with the names that its image file may have, in order of preference."""

    image_names: tuple[str, ...]
    annotation: TextAnnotation


class _Line(NamedTuple):
    number: int
    text: str


class _JsonModel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _CocoImage(_JsonModel):
    id: str
    file_name: str


class _CocoCaption(_JsonModel):
    image_id: str
    caption: str


class _CocoFile(_JsonModel):
    images: list[_CocoImage] = []
    annotations: list[_CocoCaption]


class _VqaQuestion(_JsonModel):
    question_id: str
    image_id: str
    question: str


class _VqaQuestionsFile(_JsonModel):
    data_subtype: str = ""
    questions: list[_VqaQuestion]


class _VqaAnswer(_JsonModel):
    answer: str


class _VqaAnnotation(_JsonModel):
    question_id: str
    answers: list[_VqaAnswer]


class _VqaAnnotationsFile(_JsonModel):
    annotations: list[_VqaAnnotation]


def read_text_file(path: Path) -> str:
    """Read and decode a UTF-8 file, or raise DatasetError if it is over the size limit for its type."""
    max_bytes = MAX_JSON_BYTES if path.suffix.lower() == ".json" else tables.MAX_FILE_BYTES
    if path.stat().st_size > max_bytes:
        raise DatasetError(f"The file is over {max_bytes // 10**6} MB.", hint="Split it.")
    return tables.decode_text(path.read_bytes(), max_bytes)


def parse_annotation_file(path: Path) -> Iterator[AnnotationRecord]:
    """Detect the format of `path` from its content, and iterate over its captions or questions.

    Raises:
        DatasetError: The format is unknown or, during iteration, a record is malformed.
    """
    text = read_text_file(path)
    if text.lstrip().startswith(("{", "[")):
        return _parse_vqa(path, text) if _has_json_key(text, "question_id") else _parse_coco(text)
    if table := tables.parse_table(text, _is_header):
        return _parse_csv(table)
    numbered_lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    lines = [_Line(number, line.strip()) for number, line in numbered_lines if line.strip()]
    if lines and _FLICKR_LINE.fullmatch(lines[0].text):
        return _parse_flickr(lines)
    if lines and _DAQUAR_QUESTION.fullmatch(lines[0].text):
        return _parse_daquar(lines)
    raise DatasetError(
        "The file holds no captions or questions.",
        hint="Give COCO's or VQA's JSON, Flickr8k.token.txt, DAQUAR's pairs, "
        "or a CSV with the columns image and caption, or image, question and answer.",
    )


def _has_json_key(text: str, key: str) -> bool:
    """Return whether `key` occurs as an object key in JSON `text`, without parsing it."""
    return re.search(rf'"{key}"\s*:', text) is not None


def _create_question(question: str, answers: list[str]) -> TextAnnotation:
    """Return `question` with its normalized, non-empty `answers`.

    If none remains its text is empty too, so that the loader skips it and does not take it for a caption.
    """
    normalized_answers = tuple(filter(None, map(normalize_answer, answers)))
    return TextAnnotation(question if normalized_answers else "", normalized_answers)


def _list_image_names(image_id: str, data_subtype: str = "") -> tuple[str, ...]:
    """Return the file stems that COCO and VQA give to the image with `image_id`."""
    padded_id = image_id.zfill(12)
    return (
        f"COCO_{data_subtype}_{padded_id}",
        f"abstract_v002_{data_subtype}_{padded_id}",
        padded_id,
        image_id,
    )


def _parse_coco(text: str) -> Iterator[AnnotationRecord]:
    """Yield the captions of a COCO JSON file."""
    coco_file = tables.parse_json(_CocoFile, text, "COCO's captions")
    names_by_id = {image.id: (image.file_name,) for image in coco_file.images}
    for entry in coco_file.annotations:
        image_names = names_by_id.get(entry.image_id) or _list_image_names(entry.image_id)
        yield AnnotationRecord(image_names, TextAnnotation(entry.caption))


def _parse_vqa(path: Path, text: str) -> Iterator[AnnotationRecord]:
    """Yield VQA's questions with their answers. `text`, read from `path`, holds either or both."""
    questions_text = annotations_text = text
    if not _has_json_key(text, "questions"):
        questions_text = read_text_file(_find_vqa_counterpart(path))
    elif not _has_json_key(text, "annotations"):
        annotations_text = read_text_file(_find_vqa_counterpart(path))
    questions_file = tables.parse_json(_VqaQuestionsFile, questions_text, "VQA's questions")
    annotations_file = tables.parse_json(_VqaAnnotationsFile, annotations_text, "VQA's annotations")
    answers_by_id = {
        annotation.question_id: [entry.answer for entry in annotation.answers]
        for annotation in annotations_file.annotations
    }
    for entry in questions_file.questions:
        yield AnnotationRecord(
            _list_image_names(entry.image_id, questions_file.data_subtype),
            _create_question(entry.question, answers_by_id.get(entry.question_id, [])),
        )


def _find_vqa_counterpart(path: Path) -> Path:
    """Return the annotations file beside a VQA questions file, or the reverse."""

    def get_common_name(file: Path) -> str:
        """Return the name of `file` without the words in which the two files differ."""
        return re.sub("openended_|questions|annotations", "", file.name.lower())

    counterparts = [
        sibling
        for sibling in path.parent.iterdir()
        if sibling != path and get_common_name(sibling) == get_common_name(path)
    ]
    if len(counterparts) != 1:
        raise DatasetError(
            "VQA's questions and annotations are two files.",
            hint="Keep them in one directory, with names that differ only in those two words.",
        )
    return counterparts[0]


def _is_header(columns: list[str]) -> bool:
    """Return whether `columns` name an image, and either a caption or a question and its answer."""
    names = set(columns)
    has_image = not names.isdisjoint(_IMAGE_COLUMNS)
    has_caption = not names.isdisjoint(_CAPTION_COLUMNS)
    return has_image and (has_caption or names >= {"question", "answer"})


def _parse_csv(table: tables.Table) -> Iterator[AnnotationRecord]:
    """Yield a caption or a question for each row of a table whose header passed `_is_header`."""
    image_column = str(table.find_column(*_IMAGE_COLUMNS))
    caption_column = table.find_column(*_CAPTION_COLUMNS)
    question_column = table.find_column("question")
    answer_column = table.find_column("answer")
    if question_column and answer_column and caption_column == "caption":
        raise DatasetError("The file has both captions and questions.", hint="Make a file of each.")
    for _, row in table.rows:
        if question_column and answer_column:
            annotation = _create_question(row[question_column], [row[answer_column]])
        else:
            annotation = TextAnnotation(row[str(caption_column)])
        yield AnnotationRecord((row[image_column],), annotation)


def _parse_flickr(lines: list[_Line]) -> Iterator[AnnotationRecord]:
    """Yield the captions of Flickr8k's `<image>#<number> <caption>` lines."""
    for line in lines:
        # The space lets a line with an empty caption match.
        match = _FLICKR_LINE.fullmatch(line.text + " ")
        if not match:
            raise DatasetError(
                f"Line {line.number} is not an image's name, #, a number and a caption.", hint="Correct it."
            )
        yield AnnotationRecord((match["image"],), TextAnnotation(match["caption"].strip()))


def _parse_daquar(lines: list[_Line]) -> Iterator[AnnotationRecord]:
    """Yield the questions of DAQUAR's alternating question and answer lines, without the image's name."""
    for index in range(0, len(lines), 2):
        match = _DAQUAR_QUESTION.fullmatch(lines[index].text)
        answer = lines[index + 1].text if index + 1 < len(lines) else ""
        if not match or not answer or re.search(r"\bimage\d+\b", answer):
            raise DatasetError(
                f"Line {lines[index].number} is not a question that names its image, with its answer below.",
                hint="Correct it.",
            )
        question = f"{match['prefix']}{match['suffix']}".rstrip(" ?")
        yield AnnotationRecord((match["image"],), _create_question(question, [answer]))
