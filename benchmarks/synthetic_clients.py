"""Real federated clients whose trainers return precomputed random tensors, for timing the coordinator."""

import logging
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cefhri.config.settings import Config, load_config
from cefhri.federation.client import FederatedClient
from cefhri.federation.credentials import ClientCredentials
from cefhri.federation.trainer_interface import InterruptCheck, Inventory, TaskResult
from cefhri.training.compression import sparsify_top_k
from edge_models.utils.allocator import configure_allocator
from fl_coordinator.lda.calibration import get_result_shapes
from fl_coordinator.lda.statistics import SufficientStatistics
from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.protocol.messages import ModelVersion, Phase, Task
from fl_coordinator.protocol.tensor_names import CLASS_PRESENCE, HEAD_MOMENTS
from fl_coordinator.serialization.tensors import PackableTensors, Tensors
from fl_coordinator.transport.mqtt_connection import MqttConnection

CLASS_COUNT = 8
CLIP_COUNT = 40
WINDOWS_PER_CLIP = 3

# The same 1.2 million parameters as in flower/workload.py.
DENSE_TENSOR_NAMES = tuple(f"w{index}" for index in range(12))
DENSE_TENSOR_SIZE = 100_000

# The sizes of the default model.
GROUP_DIMS = {"content": 512, "flow": 73, "mover": 768, "slope": 512}
ADAPTER_COUNT = 4
ADAPTER_SHAPES = {
    "down": (64, 768),
    "down_bias": (64,),
    "taps": (3, 64),
    "tap_bias": (64,),
    "up": (768, 64),
    "up_bias": (768,),
}

_BASE_MODEL_TAG = "v0000-"


class PrecomputedResults(NamedTuple):
    """The clip count that a client reports, and the tensors that it returns in each phase."""

    clip_count: int
    tensors_by_phase: dict[Phase, PackableTensors]


ResultFactory = Callable[[int], PrecomputedResults]
"""Generates the results of the client with a given index."""


class StubTrainer:
    """A `Trainer` that computes nothing: it returns `results`, and accepts every version."""

    compatibility_hash = "random"

    def __init__(self, state_directory: Path, results: PrecomputedResults) -> None:
        self.state_directory = state_directory
        self._results = results
        self._installed_tag = _BASE_MODEL_TAG

    def get_installed_tag(self) -> str:
        """Return the tag of the version that was installed last."""
        return self._installed_tag

    def get_inventory(self) -> Inventory:
        """Return a constant inventory with balanced classes."""
        label_counts = {f"action{index}": CLIP_COUNT // CLASS_COUNT for index in range(CLASS_COUNT)}
        return Inventory(self._results.clip_count, labels_digest="labels", label_counts=label_counts)

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: InterruptCheck) -> TaskResult:
        """Return the precomputed result for the task's phase."""
        return TaskResult(self._results.clip_count, self._results.tensors_by_phase[task.phase])

    def evaluate_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: InterruptCheck
    ) -> str | None:
        """Return None, which accepts `version`."""
        return None

    def can_install_immediately(self, version: ModelVersion) -> bool:
        """Return True, since no version is evaluated."""
        return True

    def install_version(self, version: ModelVersion | None, tensors: Tensors) -> None:
        """Store the tag of `version`, and discard its tensors."""
        self._installed_tag = version.tag if version else _BASE_MODEL_TAG


def generate_dense_results(client_index: int) -> PrecomputedResults:
    """Generate a dense float32 update for the paper's recipe. Each client has a different clip count."""
    rng = np.random.default_rng(client_index)
    deltas = {name: 0.01 * rng.standard_normal(DENSE_TENSOR_SIZE, np.float32) for name in DENSE_TENSOR_NAMES}
    auxiliary_tensors = dict.fromkeys((CLASS_PRESENCE, *HEAD_MOMENTS), np.ones(CLASS_COUNT, np.float32))
    return PrecomputedResults(20 + client_index, {"train": deltas | auxiliary_tensors})


def generate_default_results(client_index: int) -> PrecomputedResults:
    """Generate a result for each phase of the default recipe, with the default model's sizes."""
    rng = np.random.default_rng(client_index)
    clips = []
    for clip_index in range(CLIP_COUNT):
        descriptors = {group: rng.normal(1, 1, (WINDOWS_PER_CLIP, dim)) for group, dim in GROUP_DIMS.items()}
        clips.append((descriptors, clip_index % CLASS_COUNT))
    validation_tensors = {
        name: np.full(shape, CLIP_COUNT, np.float32)
        for name, shape in get_result_shapes(len(GROUP_DIMS)).items()
    }
    adapter_deltas = {
        f"adapters.{adapter_index}.{name}": sparsify_top_k(rng.normal(0, 0.003, shape))
        for adapter_index in range(ADAPTER_COUNT)
        for name, shape in ADAPTER_SHAPES.items()
    }
    tensors_by_phase: dict[Phase, PackableTensors] = {
        "head": SufficientStatistics.from_clips(clips, CLASS_COUNT).encode(),
        "check": validation_tensors,
        "train": adapter_deltas,
        "score": PairedEvaluation(clip_count=CLIP_COUNT, both_correct_count=CLIP_COUNT).to_tensors(),
    }
    return PrecomputedResults(CLIP_COUNT, tensors_by_phase)


def format_cell_name(client_index: int) -> str:
    """Return the cell name of the client with `client_index`."""
    return f"cell{client_index}"


def run_clients(config_path: Path, client_indices: range, generate_results: ResultFactory) -> None:
    """Run a client thread for each of `client_indices`, until the parent process exits.

    Each client has its own key and connection. All return the results of the first index.
    """
    configure_allocator()
    # Otherwise every client would warn about the lost broker when the coordinator exits.
    logging.getLogger(MqttConnection.__module__).setLevel(logging.ERROR)
    config = load_config(config_path)
    results = generate_results(client_indices[0])
    executor = ThreadPoolExecutor(max_workers=1)
    for client_index in client_indices:
        cell = format_cell_name(client_index)
        threading.Thread(target=_run_client, args=(config, cell, results, executor), daemon=True).start()
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()


def _run_client(config: Config, cell: str, results: PrecomputedResults, executor: Executor) -> None:
    """Run the event loop of one client forever."""
    credentials = ClientCredentials(config, cell)
    trainer = StubTrainer(config.get_cell_directory(cell), results)
    with MqttConnection(credentials.connection_settings, hint="") as connection:
        client = FederatedClient(credentials, trainer, connection, executor)
        while True:
            connection.process_events(client, timeout_s=1)
