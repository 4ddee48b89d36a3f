"""Loading captions and questions, in each file format and encoding."""

import json

import pytest

from cefhri.grounding.data.loader import load_dataset
from cefhri.grounding.data.parsers import MAX_JSON_BYTES
from cefhri.grounding.data.samples import TextAnnotation
from dev_support.grounding_data import write_daquar, write_flickr, write_images
from edge_models.errors import DatasetError

CAPTIONS = {"image0": ["A café, at night", "two dogs"], "image1": ["a red square"]}
CAPTION_FILES = {
    "Flickr8k.token.txt": "image0.png#0\tA café, at night\nimage0.png#1\ttwo dogs\n"
    "\nimage1.png#0 a red square\n",
    "captions.txt": 'image,caption\nimage0.png,"A café, at night"\nIMAGE0.PNG,two dogs\nimage1,a red square',
    "custom.csv": "Our images\nCaption;File name\nA café, at night;images\\image0.png\ntwo dogs;image0.png\n"
    "a red square;image1.png",
    "coco.json": json.dumps(
        {
            "images": [
                {"id": image_id, "file_name": f"{name}.png"} for image_id, name in enumerate(CAPTIONS, 7)
            ],
            "annotations": [
                {"image_id": image_id, "caption": caption}
                for image_id, captions in enumerate(CAPTIONS.values(), 7)
                for caption in captions
            ],
        },
        indent=1,
    ),
}
TEXT_VARIANTS = {"plain": str, "bom": "\ufeff{}".format, "crlf": lambda text: text.replace("\n", "\r\n")}


def get_annotations(dataset, subset="all"):
    return {sample.path.stem: list(sample.annotations) for sample in dataset.subsets[subset]}


@pytest.fixture
def dataset_directory(tmp_path):
    """A directory with images/image0.png and images/image1.png."""
    write_images(tmp_path / "dataset" / "images", 2)
    return tmp_path / "dataset"


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("filename", CAPTION_FILES)
def test_all_caption_formats_give_the_same_dataset(dataset_directory, filename, variant):
    path = dataset_directory / filename
    path.write_bytes(TEXT_VARIANTS[variant](CAPTION_FILES[filename]).encode())
    dataset = load_dataset(path)
    assert (dataset.task, dataset.skipped) == ("captions", [])
    expected = {name: [TextAnnotation(text) for text in captions] for name, captions in CAPTIONS.items()}
    assert get_annotations(dataset) == expected


@pytest.mark.parametrize(
    "text",
    [
        'question,answer,image_id\nwhat is on the table,"tape_dispenser, Book",image0\nhow many,Two,image1',
        "what is on the table in the image0 ?\nbook, tape_dispenser\nhow many in image1 ?\n2\n",
    ],
)
def test_both_daquar_formats_give_the_same_dataset(dataset_directory, text):
    path = dataset_directory / "qa.txt"
    path.write_text(text)
    assert get_annotations(load_dataset(path)) == {
        "image0": [TextAnnotation("what is on the table", ("book, tape dispenser",))],
        "image1": [TextAnnotation("how many", ("2",))],
    }


@pytest.mark.parametrize(
    "filename", ["v2_OpenEnded_mscoco_val2014_questions.json", "v2_mscoco_val2014_annotations.json"]
)
def test_either_vqa_file_locates_its_counterpart_and_the_images(dataset_directory, filename):
    image_directory = dataset_directory / "images"
    (image_directory / "image0.png").rename(image_directory / "COCO_val2014_000000000042.png")
    json_directory = dataset_directory / "annotations"
    json_directory.mkdir()
    question = {"image_id": 42, "question": "Is it red?", "question_id": 1}
    annotation = {"question_id": 1, "answers": [{"answer": "Yes"}] * 9 + [{"answer": "the 1,000"}]}
    for subset, questions, annotations in (("train2014", [], []), ("val2014", [question], [annotation])):
        questions_json = json.dumps({"data_subtype": subset, "questions": questions})
        (json_directory / f"v2_OpenEnded_mscoco_{subset}_questions.json").write_text(questions_json)
        annotations_json = json.dumps({"annotations": annotations})
        (json_directory / f"v2_mscoco_{subset}_annotations.json").write_text(annotations_json)
    (sample,) = load_dataset(json_directory / filename).training_samples
    assert sample.annotations == (TextAnnotation("Is it red?", ("yes",) * 9 + ("1000",)),)


@pytest.mark.parametrize("write_dataset", [write_flickr, write_daquar])
def test_split_files_keep_test_images_out_of_training(write_dataset, tmp_path):
    dataset = load_dataset(write_dataset(tmp_path))
    assert (len(dataset.training_samples), len(dataset.subsets["test"])) == (30, 6)
    assert get_annotations(dataset, "train").keys().isdisjoint(get_annotations(dataset, "test"))


def test_rows_without_an_image_or_without_words_are_skipped(dataset_directory):
    text = "image,question,answer\nimage0,why,\nimage1,how,so\nmissing.jpg,who,me"
    (dataset_directory / "data.csv").write_text(text)
    dataset = load_dataset(dataset_directory)
    assert get_annotations(dataset) == {"image1": [TextAnnotation("how", ("so",))]}
    assert [file.path.name for file in dataset.skipped] == ["image0.png", "missing.jpg"]


@pytest.mark.parametrize(
    ("files", "expected_message"),
    [
        ({}, "has none of"),
        ({"data.csv": b""}, "holds no captions or questions"),
        ({"data.csv": "image,caption\nimage0,café".encode("cp1252")}, "not UTF-8"),
        ({"data.csv": b"image,caption\nimage0,a, b"}, "more fields than columns"),
        ({"data.csv": b"image,caption\nother,a"}, "no such image"),
        ({"data.csv": b'{"annotations": [{"image_id": 1}]}'}, "annotations 0 caption"),
        ({"data.csv": b'{"questions": [{"question_id": 1}]}'}, "are two files"),
        ({"data.csv": b"image0.png#0\ta\nimage1.png b"}, "Line 2"),
        ({"data.csv": b"why in the image0 ?\nwho in the image1 ?\nme"}, "Line 1"),
        ({"data.csv": b"image,caption\nimage0,a", "train.txt": b"image0", "test.txt": b"image0.png"}, "both"),
    ],
)
def test_invalid_dataset_is_rejected_with_its_cause(dataset_directory, files, expected_message):
    for filename, content in files.items():
        (dataset_directory / filename).write_bytes(content)
    with pytest.raises(DatasetError, match=expected_message):
        load_dataset(dataset_directory)


def test_file_over_the_size_limit_is_rejected(dataset_directory):
    path = dataset_directory / "large.json"
    with path.open("wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(DatasetError, match="over 500 MB"):
        load_dataset(path)
