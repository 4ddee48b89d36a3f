"""`python -m tests.samples tests/stored/N` writes a small sample of every stored format, as it is today.

A sample is never rewritten once its formats are released. Its private keys belong to no real plant.
All samples share the backbone of the first. Only that one has a question-answering model, whose format has
not changed since; call `write_answerer` again when it does.
"""

import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.grounding.federation.plan import create_plan
from cefhri.grounding.federation.runners import train_in_process
from cefhri.operations.backup import back_up_cell
from cefhri.operations.coordinator_backup import back_up_coordinator
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage import paths
from cefhri.storage.cell import open_clip_store
from cefhri.storage.importing import populate_cells
from dev_support.crop_clips import make_crop_clip
from dev_support.grounding_data import create_trainer, write_daquar
from dev_support.synthetic import COLORS, write_dataset
from edge_models.backbones.checkpoint import PACKED_BACKBONES_VARIABLE
from edge_models.datasets import load_labelled_directory

BACKBONE = "sample/tiny"
BACKBONES_DIRECTORY = Path(__file__).absolute().with_name("stored") / "1" / "backbones"


def create_sample_config(data_directory):
    """Create the config of the sample plant in `data_directory`."""
    return Config.model_validate(
        {
            "actions": list(COLORS),
            # With `auto`, a training run would load the person detector.
            "cell": {"framing": "frame"},
            "data_dir": data_directory,
            "model": {"backbone": BACKBONE},
            "night": {"rounds": 1, "settle_s": 0, "window": "any"},
        }
    )


def write_sample(sample_directory, scratch_directory):
    """Write a trained plant with its backups."""
    os.environ[PACKED_BACKBONES_VARIABLE] = str(BACKBONES_DIRECTORY)
    os.environ["CEFHRI_CACHE"] = str(scratch_directory)
    write_trained_plant(sample_directory, scratch_directory)


def write_trained_plant(sample_directory, scratch_directory):
    """Train one cell on both framings, pin its version, back up both sides, and delete what is optional."""
    config = create_sample_config(sample_directory)
    dataset_directory = write_dataset(scratch_directory / "videos", clips_per_label=2, first_seed=0)
    (cell_name,), _ = populate_cells(config, [load_labelled_directory(dataset_directory)])
    clip_store = open_clip_store(config, cell_name)
    for seed, color in enumerate(2 * list(COLORS)):
        mp4 = make_crop_clip(color, seed=seed).encode(rate_hz=5)
        clip_store.add_clip(mp4, duration_s=2, label=color, framing="people")
    plant = SimulatedPlant(config, config.build_plan(), [cell_name])
    plant.run_training()
    plant.coordinator.registry.pin_version()
    # The deleted checkpoints' free pages are most of the registry's size.
    with closing(sqlite3.connect(config.registry_path)) as connection:
        connection.execute("VACUUM")
    back_up_coordinator(config, sample_directory / "coordinator.zip")
    back_up_cell(config, cell_name, sample_directory / "cell.zip")
    for subdirectory in ("cache", "transfers"):
        shutil.rmtree(clip_store.directory / subdirectory)
    for base_model_directory in clip_store.directory.glob("models/v0000-*"):
        shutil.rmtree(base_model_directory)
    (clip_store.directory / paths.RESIDUAL_FILE).unlink()


def write_answerer(model_directory, scratch_directory):
    """Train a tiny question-answering model, and move it to `model_directory`."""
    dataset_directory = write_daquar(scratch_directory / "daquar")
    trainer = create_trainer(
        dataset_directory, BACKBONE, scratch_directory / "client", width=16, feed_forward=8
    )
    train_in_process([trainer], create_plan(1, round_count=12), scratch_directory)
    shutil.move(trainer.model_directory, model_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_sample(Path(sys.argv[1]).absolute(), Path(temporary_directory))
