"""Timing the rounds of `cefhri coordinator`, whose clients return precomputed tensors."""

import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from cefhri.config.settings import load_config
from cefhri.federation.credentials import initialize_plant
from fl_coordinator.protocol.messages import Phase
from fl_coordinator.serialization.tensors import Tensors, dequantize_tensors, unpack_tensors
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.transport.network import find_free_port
from synthetic_clients import (
    CLASS_COUNT,
    DENSE_TENSOR_NAMES,
    ResultFactory,
    format_cell_name,
    generate_default_results,
    generate_dense_results,
    run_clients,
)

DENSE_CLIENT_COUNT = 16
DENSE_ROUND_COUNT = 12
FLOWER_ROUND_COUNTS = {"superlink": 3, "legacy": DENSE_ROUND_COUNT}
# paho waits with select(), which handles at most 1,024 file descriptors.
MAX_CLIENTS_PER_PROCESS = 125

_FLOWER_SCRIPT = Path(__file__).with_name("flower") / "run.py"
# The coordinator's log events that are not copied to standard error.
_ROUTINE_EVENTS = ("cell_here", "night", "serving", "page")


class RoundTiming(NamedTuple):
    """The phase of a round, and the time from its start to the next round's start or the promotion."""

    phase: Phase
    duration_s: float


@dataclass
class CoordinatorTrace:
    """What was observed of a coordinator process during one training run."""

    round_boundaries: list[datetime] = field(default_factory=list)
    """The start of each round, and then the time of the promotion."""
    coordinator_peak_mb: float = 0.0
    broker_peak_mb: float = 0.0


class TimedRun(NamedTuple):
    """The measurements of a training run, and the tensors of the version that it produced."""

    rounds: list[RoundTiming]
    trace: CoordinatorTrace
    tensors: Tensors


def compare_with_flower(work_directory: Path, python: str | None, runtimes: Sequence[str]) -> dict[str, Any]:
    """Time dense FedAvg rounds in cefhri, and in each of Flower's `runtimes` under the interpreter `python`.

    Each side's first round is a warm-up. cefhri's last round is excluded too, since it includes writing a
    version. The ratio of a runtime that fails is None.
    """
    run = time_training_run(
        work_directory / "dense",
        generate_dense_results,
        client_count=DENSE_CLIENT_COUNT,
        clients_per_process=1,
        run_settings={"recipe": "paper", "rounds": DENSE_ROUND_COUNT},
    )
    _verify_dense_model(run.tensors)
    round_s = statistics.median(timing.duration_s for timing in run.rounds[1:-1])
    metrics: dict[str, Any] = {"round_s": round_s}
    for runtime in runtimes:
        key = "flower" if runtime == "superlink" else f"flower_{runtime}"
        metrics[f"vs_{key}"] = None
        flower_result = _run_flower(work_directory, python or sys.executable, runtime)
        if flower_result:
            flower_round_s = statistics.median(flower_result["round_s"])
            metrics["flower"] = flower_result["version"]
            metrics[f"{key}_s"] = flower_round_s
            metrics[f"vs_{key}"] = flower_round_s / round_s
    return metrics


def measure_scaling(work_directory: Path, max_client_count: int) -> dict[str, Any]:
    """Time a run of the default recipe with a quarter, a half and all of `max_client_count` clients.

    `train_s` is the second training round, in which adapters are both downloaded and uploaded.
    """
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rows = []
    for client_count in (max_client_count // 4, max_client_count // 2, max_client_count):
        run = time_training_run(
            work_directory / str(client_count),
            generate_default_results,
            client_count=client_count,
            clients_per_process=MAX_CLIENTS_PER_PROCESS,
            run_settings={"rounds": 2},
        )
        train_s = [timing.duration_s for timing in run.rounds if timing.phase == "train"][-1]
        rows.append(
            {
                "cells": client_count,
                "train_s": train_s,
                "train_ms_a_cell": 1000 * train_s / client_count,
                "night_s": sum(timing.duration_s for timing in run.rounds),
                "coordinator_mb": run.trace.coordinator_peak_mb,
                "broker_mb": run.trace.broker_peak_mb,
            }
        )
    return {"max_cells": max_client_count, "coordinator_mb": rows[-1]["coordinator_mb"], "scaling": rows}


def time_training_run(
    plant_directory: Path,
    generate_results: ResultFactory,
    *,
    client_count: int,
    clients_per_process: int,
    run_settings: dict[str, Any],
) -> TimedRun:
    """Create a plant in `plant_directory`, and time one run. `run_settings` go in the config's `night`.

    Raises:
        SystemExit: The run promoted no version, or a round lacked a client's update.
    """
    config_path = _write_config(plant_directory, run_settings | {"min_cells": client_count, "settle_s": 5})
    config = load_config(config_path)
    client_indices = range(client_count)
    initialize_plant(config, map(format_cell_name, client_indices)).close()
    client_processes = [
        multiprocessing.get_context("spawn").Process(
            target=run_clients,
            args=(config_path, client_indices[start : start + clients_per_process], generate_results),
            daemon=True,
        )
        for start in range(0, client_count, clients_per_process)
    ]
    trace = _trace_coordinator(config_path, client_processes)

    stored_version = ModelRegistry(config.registry_path).get_version(1)
    if not stored_version:
        raise SystemExit("The training run promoted no version.")
    rounds = []
    intervals = itertools.pairwise(trace.round_boundaries)
    for record, (start, end) in zip(stored_version.report.rounds, intervals, strict=True):
        if len(record.updates) != client_count:
            raise SystemExit(
                f"Round {record.task_id} has {len(record.updates)} updates; expected {client_count}."
            )
        rounds.append(RoundTiming(record.phase, (end - start).total_seconds()))
    return TimedRun(rounds, trace, unpack_tensors(stored_version.packed_tensors))


def _write_config(plant_directory: Path, run_settings: dict[str, Any]) -> Path:
    """Create `plant_directory` with a config file for JSON logs and free ports, and return its path."""
    settings = {
        # The config adds the idle action.
        "actions": [f"action{index}" for index in range(CLASS_COUNT - 1)],
        "data_dir": ".",
        "broker": {"port": find_free_port()},
        "night": run_settings,
        "log_format": "json",
        "page": {"port": 0},
    }
    plant_directory.mkdir()
    config_path = plant_directory / "plant.yaml"
    config_path.write_text(yaml.safe_dump(settings))
    return config_path


def _trace_coordinator(config_path: Path, client_processes: Sequence[BaseProcess]) -> CoordinatorTrace:
    """Run `cefhri coordinator --once` and follow its log. `client_processes` start once its broker is up."""
    command = [sys.executable, "-m", "cefhri", "coordinator", "--once", "--config", str(config_path)]
    trace = CoordinatorTrace()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as coordinator:
        try:
            for line in coordinator.stderr or ():
                record = json.loads(line) if line.startswith("{") else {}
                event = record.get("event")
                if event == "start":
                    for process in client_processes:
                        process.start()
                elif event in ("round", "promoted"):
                    trace.round_boundaries.append(datetime.fromisoformat(record["time"]))
                    trace.coordinator_peak_mb = _read_peak_memory_mb(coordinator.pid)
                    trace.broker_peak_mb = _read_peak_memory_mb(_read_child_pid(coordinator.pid))
                elif event not in _ROUTINE_EVENTS:
                    print(line, end="", file=sys.stderr)
        finally:
            coordinator.terminate()
            for process in client_processes:
                if process.is_alive():
                    process.kill()
    return trace


def _read_child_pid(pid: int) -> int:
    """Return the id of the only child of the process `pid`."""
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def _read_peak_memory_mb(pid: int) -> float:
    """Return the peak resident set size of the process `pid`."""
    status = Path(f"/proc/{pid}/status").read_text()
    peak_kib = int(status.partition("VmHWM:")[2].split()[0])
    return peak_kib * 1024 / 1e6


def _verify_dense_model(tensors: Tensors) -> None:
    """Raise AssertionError unless `tensors` are the weighted mean update times the number of rounds."""
    results = [generate_dense_results(index) for index in range(DENSE_CLIENT_COUNT)]
    clip_counts = [result.clip_count for result in results]
    updates = [dequantize_tensors(result.tensors_by_phase["train"]) for result in results]
    for name in DENSE_TENSOR_NAMES:
        mean_update = np.average([update[name] for update in updates], axis=0, weights=clip_counts)
        np.testing.assert_allclose(tensors[name], DENSE_ROUND_COUNT * mean_update, atol=1e-5)


def _run_flower(work_directory: Path, python: str, runtime: str) -> dict[str, Any] | None:
    """Run flower/run.py under `python`, and return the JSON that it prints, or None if it fails."""
    command = [
        python,
        str(_FLOWER_SCRIPT),
        f"--cells={DENSE_CLIENT_COUNT}",
        f"--rounds={FLOWER_ROUND_COUNTS[runtime]}",
        f"--runtime={runtime}",
    ]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=work_directory)
    if process.returncode:
        return None
    result: dict[str, Any] = json.loads(process.stdout.splitlines()[-1])
    return result
