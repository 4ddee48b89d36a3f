"""Loading of a captioning or question answering dataset: its annotation file, images and splits."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from cefhri.grounding.data.parsers import AnnotationRecord, parse_annotation_file, read_text_file
from cefhri.grounding.data.samples import GroundingDataset, ImageSample, TextAnnotation
from cefhri.grounding.data.vocabulary import tokenize_text
from cefhri.grounding.schema import GroundingTask
from edge_models.datasets import SkippedFile
from edge_models.datasets.discovery import find_images
from edge_models.datasets.path_resolver import PathResolver
from edge_models.errors import CefhriError, DatasetError, InvalidArgumentError
from edge_models.video.source import is_image_file

# Looked for in a directory, in order of preference.
ANNOTATION_FILENAMES = (
    "Flickr8k.token.txt",
    "captions.txt",
    "data.csv",
    "all_qa_pairs.txt",
    "qa.894.raw.txt",
)
_SPLIT_FILENAME = re.compile(
    r"(?:flickr_?8k\.)?(?P<subset>train|dev|test)(?:_?images(?:_list)?)?\.txt", re.IGNORECASE
)


def load_dataset(source: Path, image_directory: Path | None = None) -> GroundingDataset:
    """Load the captions or questions of `source`, which is an annotation file or a directory with one.

    Images are searched under `image_directory`. The default is the annotation file's directory if that has
    any, and otherwise its parent.

    Raises:
        DatasetError: A file is missing or malformed, or no annotation is usable.
        InvalidArgumentError: `image_directory` is not a directory.
    """
    path = _find_annotation_file(source) if source.is_dir() else source
    if image_directory and not image_directory.is_dir():
        raise InvalidArgumentError(f"--images is {image_directory}, which is not a directory.")
    with _prefix_errors(path):
        records = list(parse_annotation_file(path))
    directory = path.absolute().parent
    if image_directory is None:
        image_directory = directory if any(find_images(directory)) else directory.parent
    samples, skipped = _group_by_image(records, image_directory)
    if not samples:
        cause = f"{skipped[0].path}: {skipped[0].reason}" if skipped else "It has no rows."
        raise DatasetError(
            f"{path} has no usable annotation. {cause}", hint="Check the file, or give --images."
        )
    splits = {} if path.suffix.lower() == ".json" else _read_split_files(directory)
    subsets = {
        subset: [sample for sample in samples if _normalize_image_name(sample.path.name) in image_names]
        for subset, image_names in splits.items()
    }
    task: GroundingTask = "questions" if samples[0].annotations[0].answers else "captions"
    return GroundingDataset(source, task, subsets or {"all": samples}, skipped)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Re-raise an expected error as a DatasetError whose message starts with `path`."""
    try:
        yield
    except CefhriError as error:
        raise DatasetError(f"{path}: {error.message}", hint=error.hint) from error


def _find_annotation_file(directory: Path) -> Path:
    """Return the first of `ANNOTATION_FILENAMES` that is in `directory` or one level below it."""
    paths = [*sorted(directory.glob("*/*.*")), *directory.glob("*.*")]
    paths_by_name = {path.name.lower(): path for path in paths}
    for name in ANNOTATION_FILENAMES:
        if name.lower() in paths_by_name:
            return paths_by_name[name.lower()]
    raise DatasetError(
        f"{directory} has none of {', '.join(ANNOTATION_FILENAMES)}.",
        hint="Give the file of captions or questions.",
    )


def _group_by_image(
    records: Iterable[AnnotationRecord], image_directory: Path
) -> tuple[list[ImageSample], list[SkippedFile]]:
    """Return a sample for each image, sorted by path, and the images that are missing or have empty text."""
    resolver = PathResolver(image_directory, image_directory, option_name="--images", find_media=find_images)
    paths_by_names: dict[tuple[str, ...], Path | None] = {}
    annotations_by_path: defaultdict[Path, list[TextAnnotation]] = defaultdict(list)
    skip_reasons: dict[Path, str] = {}
    for image_names, annotation in records:
        if image_names not in paths_by_names:
            paths_by_names[image_names] = _resolve_image(resolver, image_names)
        path = paths_by_names[image_names]
        if path is None:
            skip_reasons[Path(image_names[-1])] = f"There is no such image under {image_directory}."
        elif tokenize_text(annotation.text):
            annotations_by_path[path].append(annotation)
        else:
            skip_reasons[path] = "One of its captions, questions or answers has no words."
    samples = [ImageSample(path, tuple(annotations_by_path[path])) for path in sorted(annotations_by_path)]
    return samples, [SkippedFile(path, reason) for path, reason in skip_reasons.items()]


def _resolve_image(resolver: PathResolver, image_names: Iterable[str]) -> Path | None:
    """Return the first image file that one of `image_names` resolves to, or None."""
    for name in image_names:
        path = resolver.resolve(name)
        if path and is_image_file(path):
            return path
    return None


def _read_split_files(directory: Path) -> dict[str, set[str]]:
    """Read Flickr8k's or DAQUAR's split files, and return the normalized image names of each subset."""
    splits = {}
    for path in sorted(directory.iterdir()):
        if match := _SPLIT_FILENAME.fullmatch(path.name):
            with _prefix_errors(path):
                lines = read_text_file(path).splitlines()
            splits[match["subset"].lower()] = {_normalize_image_name(line) for line in lines} - {""}
    evaluation_names = splits.get("test", set()) | splits.get("dev", set())
    if overlap := splits.get("train", set()) & evaluation_names:
        raise DatasetError(
            f"The split files in {directory} list {min(overlap)} for both training and evaluation.",
            hint="Keep it in one of them.",
        )
    return splits


def _normalize_image_name(name: str) -> str:
    """Return `name` case-folded, without its directory and without an image suffix."""
    path = PureWindowsPath(name.strip())
    return (path.stem if is_image_file(Path(path.name)) else path.name).casefold()
