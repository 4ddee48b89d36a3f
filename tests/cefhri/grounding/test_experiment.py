"""The classification of a set of datasets as one of the paper's federated settings."""

from pathlib import Path

import pytest

from cefhri.grounding.data.samples import GroundingDataset, ImageSample
from cefhri.grounding.experiment import classify_setting


def make_dataset(task, image_names):
    samples = [ImageSample(Path(name), ()) for name in image_names]
    return GroundingDataset(Path("data"), task, {"all": samples}, [])


@pytest.mark.parametrize(
    ("clients", "expected_setting"),
    [
        ([("captions", "ab")], "alone"),
        ([("captions", "ab"), ("captions", "cd")], "horizontal"),
        ([("captions", "abc"), ("questions", "abdef")], "vertical"),
        ([("captions", "abcd"), ("questions", "abef")], "transfer"),
    ],
)
def test_setting_depends_on_the_tasks_and_the_common_images(clients, expected_setting):
    assert classify_setting([make_dataset(task, names) for task, names in clients]) == expected_setting
