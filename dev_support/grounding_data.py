"""Small synthetic datasets of images with captions or questions, and a trainer for them."""

import itertools

import cv2
import torch

from cefhri.grounding.data.loader import load_dataset
from cefhri.grounding.federation.trainer import GroundingTrainer
from cefhri.grounding.nn.feature_cache import ImageFeatureCache
from cefhri.grounding.nn.image_encoder import ImageEncoder, create_backbone_manifest
from cefhri.grounding.schema import AimNetConfig
from dev_support.synthetic import COLORS, make_frames

QUESTION = "What colour is the square?"
TEST_IMAGE_COUNT = 6


def write_images(directory, image_count, first_seed=0):
    """Write PNG files of a red, green or blue square, and return each one's colour by file stem."""
    directory.mkdir(parents=True, exist_ok=True)
    colors_by_name = {}
    for seed, color in zip(range(first_seed, first_seed + image_count), itertools.cycle(COLORS)):
        (rgb,) = make_frames(color, 1, seed)
        cv2.imwrite(str(directory / f"image{seed}.png"), rgb[:, :, ::-1])
        colors_by_name[f"image{seed}"] = color
    return colors_by_name


def write_flickr(directory, image_count=36, first_seed=0):
    """Write a captioning dataset in Flickr8k's layout, and return `directory`."""
    colors_by_name = write_images(directory / "Flicker8k_Dataset", image_count, first_seed)
    text_directory = directory / "Flickr8k_text"
    text_directory.mkdir()
    lines = [f"{name}.png#0\tA {color} square wanders about ." for name, color in colors_by_name.items()]
    (text_directory / "Flickr8k.token.txt").write_text("\n".join(lines))
    for subset, names in _split_names(list(colors_by_name)).items():
        (text_directory / f"Flickr_8k.{subset}Images.txt").write_text(
            "".join(f"{name}.png\n" for name in names)
        )
    return directory


def write_daquar(directory, image_count=36, first_seed=500):
    """Write a dataset with two questions for each image in DAQUAR's CSV layout, and return `directory`."""
    colors_by_name = write_images(directory / "images", image_count, first_seed)
    lines = ["question,answer,image_id"]
    for name, color in colors_by_name.items():
        lines += [f"{QUESTION},{color},{name}", f"how many squares are there,1,{name}"]
    (directory / "data.csv").write_text("\n".join(lines))
    for subset, names in _split_names(list(colors_by_name)).items():
        (directory / f"{subset}_images_list.txt").write_text("\n".join(names))
    return directory


def create_trainer(source, backbone, directory, device="cpu", **aimnet_overrides):
    """Return a trainer of a small network on the dataset at `source`, with all its subsets encoded."""
    dataset = load_dataset(source)
    encoder = ImageEncoder(create_backbone_manifest(str(backbone)), torch.device(device))
    feature_cache = ImageFeatureCache(encoder, directory / "features")
    feature_cache.add_images([sample.path for samples in dataset.subsets.values() for sample in samples])
    aimnet_config = AimNetConfig(**{"width": 32, "feed_forward": 64} | aimnet_overrides)
    return GroundingTrainer(
        dataset.task,
        dataset.training_samples,
        feature_cache,
        aimnet_config,
        directory / "work",
        directory / "model",
    )


def _split_names(names):
    """Return `names` by subset: the last `TEST_IMAGE_COUNT` for "test", and the others for "train"."""
    return {"train": names[:-TEST_IMAGE_COUNT], "test": names[-TEST_IMAGE_COUNT:]}
