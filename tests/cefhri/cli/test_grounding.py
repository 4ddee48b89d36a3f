"""The commands `cefhri grounding`, `cefhri describe` and `cefhri ask`."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from dev_support.cli import invoke_cli_json
from dev_support.grounding_data import QUESTION, write_daquar, write_flickr
from dev_support.synthetic import make_frames, write_video
from edge_models.errors import DatasetError, InvalidArgumentError, ModelError


@pytest.fixture(scope="module")
def training(backbone, tmp_path_factory):
    """A finished `grounding train` on captions and on questions, of which one image is corrupted."""
    directory = tmp_path_factory.mktemp("grounding")
    flickr = write_flickr(directory / "flickr 8k", 66)
    daquar = write_daquar(directory / "daquar")
    corrupted_image = daquar / "images" / "image500.png"
    corrupted_image.write_bytes(b"junk")
    output_directory = directory / "out"
    arguments = ["grounding", "train", flickr, daquar, "--out", output_directory]
    arguments += ["--backbone", backbone, "--width", 32]
    return SimpleNamespace(
        flickr=flickr,
        green_image=daquar / "images" / "image534.png",
        corrupted_image=corrupted_image,
        output_directory=output_directory,
        arguments=arguments,
        result=invoke_cli_json(*arguments, "--rounds", 5, "--modules", "aligning")[-1],
    )


def test_train_saves_and_scores_a_model_for_each_dataset(training):
    result = training.result
    assert sorted(path.name for path in training.output_directory.iterdir()) == ["daquar", "flickr-8k"]
    assert result["setting"] == "transfer"
    assert [client["trained_on"] for client in result["clients"]] == [60, 29]
    assert [file["path"] for file in result["skipped"]] == [str(training.corrupted_image)]
    (evaluation,) = invoke_cli_json(
        "grounding", "evaluate", training.flickr, "--model", training.output_directory
    )
    assert evaluation["cider"] == result["clients"][0]["cider"] > 1
    with pytest.raises(InvalidArgumentError, match="exists already"):
        invoke_cli_json(*training.arguments)


def test_evaluate_rejects_a_subset_that_the_dataset_lacks(training):
    arguments = [training.flickr, "--model", training.output_directory, "--subset", "dev"]
    with pytest.raises(DatasetError, match="no usable images in the subset 'dev'"):
        invoke_cli_json("grounding", "evaluate", *arguments)


def test_describe_captions_an_image_and_ask_answers_about_a_video(training, tmp_path):
    model_option = ["--model", training.output_directory]
    captions = invoke_cli_json("describe", training.green_image, *model_option)
    assert captions == [{"time_s": 0, "caption": "a green square wanders about"}]
    video = write_video(tmp_path / "a.mp4", np.concatenate([make_frames("red", 10), make_frames("blue", 5)]))
    answers = invoke_cli_json("ask", video, QUESTION, "--every", 1, *model_option)
    assert [(answer["time_s"], answer["answer"]) for answer in answers] == [
        (0, "red"),
        (1, "red"),
        (2, "blue"),
    ]


@pytest.mark.parametrize(
    ("question", "expected_message"), [("", "no word"), ("¿qué?", "no word"), ("what " * 25, "over 24")]
)
def test_ask_rejects_a_question_that_is_too_long_or_has_no_known_word(training, question, expected_message):
    with pytest.raises(InvalidArgumentError, match=expected_message):
        invoke_cli_json("ask", training.green_image, question, "--model", training.output_directory)


def test_model_for_another_task_corrupted_or_of_a_newer_format_is_rejected(training, tmp_path):
    model_directory = shutil.copytree(training.output_directory / "daquar", tmp_path / "model")
    arguments = [training.green_image, "--model", model_directory]
    with pytest.raises(ModelError, match="no model for captions"):
        invoke_cli_json("describe", *arguments)
    shutil.copy(training.output_directory / "flickr-8k" / "weights.safetensors", model_directory)
    with pytest.raises(ModelError, match="is damaged"):
        invoke_cli_json("ask", *arguments, QUESTION)
    (model_directory / "card.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ModelError, match="Upgrade cefhri"):
        invoke_cli_json("ask", *arguments, QUESTION)


@pytest.mark.parametrize(
    ("modules", "forbidden_module"),
    [
        ("cefhri.cli, cefhri_ros.nodes.recognizer", "cefhri.grounding"),
        ("cefhri.grounding.federation.coordinator, cefhri.grounding.federation.plan", "torch"),
    ],
)
def test_modules_do_not_import_what_they_do_not_need(modules, forbidden_module):
    code = f"import sys, {modules}; sys.exit({forbidden_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
