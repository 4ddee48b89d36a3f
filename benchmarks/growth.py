"""Measure how a night's cost grows with clips and actions, and what grows in a year. Prints one line of JSON.

The real coordinator and cells run in one process, on synthetic clips. Each measurement has a new process.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from cefhri.config.settings import Config
from cefhri.simulation.simulator import SimulatedPlant
from cefhri.storage.cell import open_clip_store
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.retention import purge_expired_clips
from dev_support.checkpoints import write_xclip
from edge_models.video.encoding import encode_mp4
from fl_coordinator.storage.reports import RunReport

# The clips in each cell and the actions of each night. Each differs from the one before in one of them.
NIGHT_SIZES = ((100, 30), (1000, 30), (1000, 300))
ROUND_COUNT = 2
YEAR_ACTION_COUNT = 5
YEAR_CLIP_COUNT = 40
CLIPS_REPLACED_DAILY = 10
# The year's first and last figures are medians over this many nights.
SAMPLED_NIGHT_COUNT = 20
_FRAME_COUNT = 10
_FRAME_RATE_HZ = 5
_FRAME_SIZE = 32
_CLIP_INTERVAL_S = 30


def create_config(data_directory: Path, backbone: str, action_count: int) -> Config:
    """Return the config of a plant whose nights start at once."""
    return Config().with_overrides(
        data_dir=data_directory,
        actions=[f"action {index}" for index in range(action_count)],
        model={"backbone": backbone},
        cell={"framing": "frame"},
        night={"window": "any", "settle_s": 0, "rounds": ROUND_COUNT},
    )


def add_clips(clip_store: ClipStore, clip_indices: Iterable[int], action_count: int) -> None:
    """Store a labelled clip for each of `clip_indices`: a square that moves, in its action's colour."""
    for clip_index in clip_indices:
        action_index = clip_index % action_count
        rng = np.random.default_rng([clip_index, *clip_store.directory.name.encode()])
        color = np.random.default_rng(action_index).integers(0, 256, 3)
        frames = np.full((_FRAME_COUNT, _FRAME_SIZE, _FRAME_SIZE, 3), rng.integers(90, 150), np.uint8)
        for frame, (top, left) in zip(frames, rng.integers(0, 8, (_FRAME_COUNT, 2)), strict=True):
            frame[top : top + 24, left : left + 24] = color
        clip_store.add_clip(
            encode_mp4(frames, _FRAME_RATE_HZ),
            _FRAME_COUNT / _FRAME_RATE_HZ,
            label=f"action {action_index}",
            recorded_at=1.7e9 + clip_index * _CLIP_INTERVAL_S,
            age_s=0,
        )


def create_plant(config: Config, cells: list[str], clip_count: int) -> SimulatedPlant:
    """Give each of `cells` `clip_count` labelled clips, and return their plant."""
    for cell in cells:
        add_clips(open_clip_store(config, cell), range(clip_count), len(config.actions) - 1)
    return SimulatedPlant(config, config.build_plan(), cells)


def run_night(plant: SimulatedPlant) -> RunReport:
    """Run one night, or exit if it does not reach the gate."""
    report = plant.run_training()
    if report is None or report.outcome not in ("promoted", "dropped"):
        raise SystemExit(f"The night did not finish: {report.detail if report else 'none started'}")
    return report


def read_memory_mb(field: str) -> int:
    """Return a `field` of this process's /proc status, such as `VmRSS`."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) // 1000


def measure_disk_kb(config: Config, cell: str) -> dict[str, int]:
    """Return the size of each entry in the directories of the coordinator and of `cell`."""
    sizes: Counter[str] = Counter()
    for owner, root in (
        ("coordinator", config.coordinator_directory),
        ("cell", config.get_cell_directory(cell)),
    ):
        for path in root.rglob("*"):
            if path.is_file() and not path.is_symlink():
                sizes[f"{owner}/{path.relative_to(root).parts[0]}"] += path.stat().st_size
    return {name: size // 1000 for name, size in sorted(sizes.items()) if size >= 1000}


def measure_night(
    work_directory: Path, backbone: str, cells: list[str], clip_count: int, action_count: int
) -> dict[str, Any]:
    """Time a plant's first night, after a small one that loads the libraries and the backbone."""
    run_night(create_plant(create_config(work_directory / "warm-up", backbone, 2), cells[:1], 20))
    plant = create_plant(create_config(work_directory / "plant", backbone, action_count), cells, clip_count)
    # This resets the peak resident set size, `VmHWM`.
    Path("/proc/self/clear_refs").write_text("5")
    initial_mb = read_memory_mb("VmRSS")
    start_s = time.perf_counter()
    report = run_night(plant)
    return {
        "clips": clip_count,
        "actions": action_count,
        "seconds": round(time.perf_counter() - start_s, 1),
        "rounds": len(report.rounds),
        "initial_mb": initial_mb,
        "peak_mb": read_memory_mb("VmHWM"),
        "upload_kb": plant.broker.sent_bytes[cells[0]] // 1000,
    }


def measure_year(work_directory: Path, backbone: str, cells: list[str], night_count: int) -> dict[str, Any]:
    """Run `night_count` nights in one plant. Before each, every cell replaces its oldest clips."""
    config = create_config(work_directory, backbone, YEAR_ACTION_COUNT)
    plant = create_plant(config, cells, YEAR_CLIP_COUNT)
    durations_s = []
    samples = []
    for night, first_index in enumerate(
        itertools.islice(itertools.count(YEAR_CLIP_COUNT, CLIPS_REPLACED_DAILY), night_count), start=1
    ):
        for cell in cells:
            clip_store = open_clip_store(config, cell)
            clip_store.remove_clips([clip.id for clip in clip_store.list_clips()[:CLIPS_REPLACED_DAILY]])
            purge_expired_clips(clip_store, config.cell)
            add_clips(clip_store, range(first_index, first_index + CLIPS_REPLACED_DAILY), YEAR_ACTION_COUNT)
        start_s = time.perf_counter()
        run_night(plant)
        durations_s.append(time.perf_counter() - start_s)
        if night in (2 * SAMPLED_NIGHT_COUNT, night_count):
            samples.append(
                {
                    "night": night,
                    "seconds": round(statistics.median(durations_s[-SAMPLED_NIGHT_COUNT:]), 2),
                    "resident_mb": read_memory_mb("VmRSS"),
                    "disk_kb": measure_disk_kb(config, cells[0]),
                }
            )
    return {"outcomes": plant.coordinator.registry.count_runs_by_outcome(), "samples": samples}


def run_in_new_process(measure: Callable[..., dict[str, Any]], *arguments: object) -> dict[str, Any]:
    """Call `measure` with a temporary directory and `arguments`, in a process of its own."""
    with (
        tempfile.TemporaryDirectory(prefix="cefhri-") as work_directory,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
    ):
        return executor.submit(measure, Path(work_directory), *arguments).result()


def main() -> None:
    """Run the selected measurement, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("night", "year"))
    parser.add_argument("--backbone", help="a Hugging Face name or a directory (default: a tiny random one)")
    parser.add_argument("--cells", type=int, default=2, help="the number of cells")
    parser.add_argument("--nights", type=int, default=365, help="year: the number of nights")
    arguments = parser.parse_args()
    cells = [f"cell{index}" for index in range(arguments.cells)]
    with tempfile.TemporaryDirectory(prefix="cefhri-") as backbone_directory:
        backbone = arguments.backbone or str(write_xclip(Path(backbone_directory)))
        if arguments.part == "year":
            results = run_in_new_process(measure_year, backbone, cells, arguments.nights)
        else:
            results = {
                "nights": [run_in_new_process(measure_night, backbone, cells, *size) for size in NIGHT_SIZES]
            }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
