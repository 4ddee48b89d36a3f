"""Measure a cell's PyTorch workloads on a GPU, with synthetic video. Prints one line of JSON.

Memory is read for the whole GPU, so no other process should be using it.
"""

import argparse
import functools
import gc
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from cefhri.config.settings import Config, load_config
from cefhri.demo import workcell
from command_profiler import profile_command
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.model_artifact import Model
from edge_models.nn.factory import build_network, move_to_device, select_device
from edge_models.nn.streaming import StreamingNetwork
from edge_models.nn.windowed import WindowedNetwork
from edge_models.schema import DEFAULT_BACKBONE, WINDOW_LENGTH, Array, RuntimeConfig
from edge_models.utils.cpu import count_cores, describe_cpu
from edge_models.video.motion import estimate_clip_motion
from edge_models.video.preprocessing import FramePreprocessor
from training_speed import LabelledClip, Trainer, TrainingBenchmark

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Unlike a new adapter, one whose weights have this standard deviation changes the descriptor.
ADAPTER_WEIGHT_STD = 0.03
# `last_loss` is the loss after this many epochs.
EPOCH_COUNT = 6
DROPPED_BLOCK_COUNT = 4
GPU_POLL_INTERVAL_S = 0.1
# The keys of a command's JSON output that are copied to the results.
REPORTED_OUTPUT_KEYS = ("accuracy", "outcome", "error_before", "error_after")


def main() -> None:
    """Run the selected benchmark, and print its results with a description of the machine."""
    arguments = _parse_arguments()
    device = select_device(RuntimeConfig(device="cuda"))
    config = load_config(None).adapt_to_dataset(
        workcell.ACTIONS, model={"backbone": arguments.backbone}, cell={"framing": "frame"}
    )
    results: dict[str, Any]
    if arguments.benchmark == "descriptions":
        results = measure_descriptor_errors(config, device)
    elif arguments.benchmark == "training":
        results = measure_training(config, device, arguments.clips, arguments.frames, arguments.turns)
    else:
        results = measure_commands(config, arguments.rounds)
    environment = {
        "gpu": torch.cuda.get_device_name(),
        "cpu": describe_cpu(),
        "cores": count_cores(),
        "torch": torch.__version__,
        "providers": onnxruntime.get_available_providers(),
    }
    print(json.dumps(results | environment))


def measure_descriptor_errors(config: Config, device: torch.device) -> dict[str, dict[str, dict[str, float]]]:
    """Return the relative L2 error of descriptors on `device`, by recipe, precision and feature group.

    The reference is float32 on the CPU, and the input is one window of each of the demo's actions.
    """
    errors: dict[str, dict[str, dict[str, float]]] = {}
    for recipe_name in ("default", "paper"):
        base_model = load_or_build_base_model(config.with_overrides(night={"recipe": recipe_name}).model_spec)
        clips = _render_clips(base_model, len(workcell.ACTIONS), WINDOW_LENGTH)
        windows = np.stack([clip.frames for clip in clips])
        reference_groups = _compute_feature_groups(base_model, windows, torch.device("cpu"), torch.float32)
        errors[recipe_name] = {}
        for precision, dtype in DTYPES.items():
            groups = _compute_feature_groups(base_model, windows, device, dtype)
            errors[recipe_name][precision] = {
                name: float((groups[name] - reference).norm() / reference.norm())
                for name, reference in reference_groups.items()
            }
    return errors


def measure_training(
    config: Config, device: torch.device, clip_count: int, frames_per_clip: int, trial_count: int
) -> dict[str, Any]:
    """Return the losses, peak GPU memory and time per clip of both recipes in each precision."""
    base_model = load_or_build_base_model(config.model_spec)
    clips = _render_clips(base_model, clip_count, frames_per_clip)
    with tempfile.TemporaryDirectory() as store_directory:
        benchmark = TrainingBenchmark(base_model, clips, Path(store_directory), device)
        recipe_factories = {
            "default": benchmark.create_default_trainer,
            "paper": benchmark.create_paper_trainer,
        }
        trainer_factories = {
            f"{recipe_name}_{precision}": functools.partial(create_trainer, dtype)
            for recipe_name, create_trainer in recipe_factories.items()
            for precision, dtype in DTYPES.items()
        }
        # Memory is measured with one network on the GPU at a time. Timing then interleaves all of them.
        results = {name: _measure_loss_and_memory(factory) for name, factory in trainer_factories.items()}
        trainers = {name: factory() for name, factory in trainer_factories.items()}
        for name, ms_per_clip in benchmark.measure_ms_per_clip(trainers, trial_count).items():
            results[name]["ms_a_clip"] = ms_per_clip
    return {**results, "caching_ms_a_clip": benchmark.caching_ms_per_clip}


def measure_commands(config: Config, paper_round_count: int | None) -> dict[str, dict[str, Any]]:
    """Profile `simulate` with each recipe, and `distill`, on the demo's clips with the device `auto`.

    A `paper_round_count` of None keeps the number of rounds of the paper's recipe.
    """
    # No timed command builds a base model: this builds the paper's, and `warm_up` builds the default one.
    load_or_build_base_model(
        config.adapt_to_dataset(sorted(workcell.ACTIONS), night={"recipe": "paper"}).model_spec
    )
    with tempfile.TemporaryDirectory() as work_directory:
        train_directory = Path(work_directory, "train")
        val_directory = Path(work_directory, "val")
        for seed, (path, action) in enumerate(workcell.list_dataset_clips(train_directory, val_directory)):
            workcell.write_clip(path, action, seed)
        simulate_command = ("simulate", "--train", train_directory, "--val", val_directory)
        round_options = ("--rounds", paper_round_count) if paper_round_count else ()
        commands: dict[str, tuple[object, ...]] = {
            "warm_up": (*simulate_command, "--recipe", "head"),
            "default": simulate_command,
            "paper": (*simulate_command, "--recipe", "paper", *round_options),
            "distill": ("distill", train_directory, "--drop", DROPPED_BLOCK_COUNT),
        }
        common_options = ("--backbone", config.model.backbone, "--json")
        return {
            name: _profile_gpu_command(*command, *common_options, "--out", Path(work_directory, name))
            for name, command in commands.items()
        }


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("descriptions", "training", "commands"))
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, help="a model name, or an absolute path")
    parser.add_argument("--clips", type=int, default=64, help="training: the number of clips")
    parser.add_argument("--frames", type=int, default=WINDOW_LENGTH, help="training: the frames in each clip")
    parser.add_argument("--turns", type=int, default=7, help="training: the number of timed epochs")
    parser.add_argument("--rounds", type=int, help="commands: the rounds of the paper's recipe (default: 40)")
    return parser.parse_args()


def _render_clips(model: Model, clip_count: int, frames_per_clip: int) -> list[LabelledClip]:
    """Render clips that cycle through the demo's actions, at the input size of `model`."""
    preprocessor = FramePreprocessor(model.manifest.preprocessing)
    clips = []
    for seed, (label_index, action) in zip(range(clip_count), itertools.cycle(enumerate(workcell.ACTIONS))):
        frames = workcell.render_frames(action, frames_per_clip, seed)
        resized_frames = np.stack([preprocessor.transform_image(rgb) for rgb in frames])
        clips.append(LabelledClip(resized_frames, label_index))
    return clips


def _compute_feature_groups(
    base_model: Model, windows: Array, device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the descriptors of `windows` [batch, time, size, size, 3] on the CPU, split by feature group.

    Adapter tensors that are all zero get random values, which are the same in every call.
    """
    network = move_to_device(build_network(base_model.manifest), device, dtype)
    rng = np.random.default_rng(0)
    network.set_parameters(
        {
            name: array if array.any() else rng.normal(0, ADAPTER_WEIGHT_STD, array.shape)
            for name, array in base_model.adapter_tensors.items()
        }
    )
    if network.family.is_streaming:
        grid = base_model.manifest.preprocessing.grid
        motion = np.stack([estimate_clip_motion(window, grid) for window in windows])
        frame_descriptors = cast(StreamingNetwork, network).compute_descriptors(
            network.to_tensor(windows), network.to_tensor(motion)
        )
        descriptors = frame_descriptors[:, -1]
    else:
        descriptors = cast(WindowedNetwork, network).compute_descriptors(network.to_tensor(windows))
    groups = descriptors.cpu().split(list(network.group_dims.values()), dim=1)
    return dict(zip(network.group_dims, groups, strict=True))


def _measure_loss_and_memory(create_trainer: Callable[[], Trainer]) -> dict[str, float]:
    """Return a new trainer's loss after 1 and `EPOCH_COUNT` epochs, and PyTorch's peak reserved memory.

    The memory includes the network's weights.
    """
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    trainer = create_trainer()
    first_loss = trainer(1)
    last_loss = trainer(EPOCH_COUNT)
    peak_gpu_mb = torch.cuda.max_memory_reserved() / 1e6
    return {"first_loss": first_loss, "last_loss": last_loss, "peak_gpu_mb": peak_gpu_mb}


def _profile_gpu_command(*arguments: object) -> dict[str, Any]:
    """Run a command that prints JSON, and return its profile, its main results and its peak GPU memory.

    That memory is the largest decrease in the GPU's free memory, so it includes the command's CUDA context.
    """
    free_byte_counts: list[int] = []

    def sample_free_memory() -> None:
        free_byte_count, _ = torch.cuda.mem_get_info()
        free_byte_counts.append(free_byte_count)

    sample_free_memory()
    with tempfile.TemporaryFile("w+") as stdout:
        results: dict[str, Any] = profile_command(
            *arguments, stdout=stdout, poll_interval_s=GPU_POLL_INTERVAL_S, on_poll=sample_free_memory
        )
        stdout.seek(0)
        output = json.load(stdout)
    results |= {key: output[key] for key in REPORTED_OUTPUT_KEYS if key in output}
    if "curve" in output:
        results["rounds"] = output["curve"][-1]["rounds"]
    results["peak_gpu_mb"] = round((free_byte_counts[0] - min(free_byte_counts)) / 1e6)
    return results


if __name__ == "__main__":
    main()
