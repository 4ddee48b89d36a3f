"""Running the tasks of simulated cells on Ray. The plant's state stays on the driver's machine."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, cast

import torch

from cefhri.config.settings import Config
from cefhri.errors import ServiceError
from cefhri.federation.trainer_interface import TaskResult, Trainer, TrainerWrapper
from cefhri.simulation.shared_cache import SharedFeatureCache
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.paths import VIDEO_DIRECTORY
from cefhri.training.factory import create_shared_head_trainer
from edge_models.errors import CefhriError, ConfigError
from edge_models.schema import RuntimeConfig, Tensors
from edge_models.utils.allocator import configure_allocator
from edge_models.utils.files import atomic_write
from fl_coordinator.protocol.messages import ModelVersion, Task

_FileContents = dict[Path, bytes]
"""The contents of files, by their path relative to a cell's directory."""

_LOCAL_ADDRESS = "local"
# By default Ray listens on every interface without authentication, and queries the metadata addresses of
# three cloud providers even with its usage statistics off. A proxy URL without a host makes those requests
# fail before they are sent.
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "http_proxy": "http://",
    "no_proxy": "localhost",
    "RAY_worker_niceness": "0",
}
# All cells evaluate a new version in the driver's process, on the one network that they share.
_SHARED_NETWORK_LOCK = Lock()


@dataclass(frozen=True)
class RayCluster:
    """A connection to Ray.

    Attributes:
        remote_function: `_run_task_on_worker` as a Ray remote function.
        thread_count: The number of threads that each task computes on.
    """

    remote_function: Any
    thread_count: int

    def run_task(
        self, config: Config, cell_name: str, cache_directory: Path | None, task: Task, tensors: Tensors
    ) -> TaskResult:
        """Send a cell's files to a worker, run `task` there, and write the cell's state files back.

        Raises:
            CefhriError: The task raised this error.
            RuntimeError: The task raised any other error, or Ray failed.
        """
        cell_directory = config.get_cell_directory(cell_name)
        cell_files = _read_files(cell_directory, "*") | _read_files(cell_directory, f"{VIDEO_DIRECTORY}/*")
        cell_config = config.cell.model_copy(update={"threads": self.thread_count})
        worker_config = config.model_copy(update={"cell": cell_config})
        reference = self.remote_function.remote(
            worker_config, cell_name, cell_files, cache_directory, task, tensors
        )
        try:
            result, state_files = cast(tuple[TaskResult, _FileContents], reference.future().result())
        except Exception as error:
            # Ray wraps the task's error in one whose message is the whole traceback.
            cause = getattr(error, "cause", error)
            if isinstance(cause, CefhriError):
                raise cause from None
            raise RuntimeError(str(cause)) from error
        _write_files(cell_directory, state_files)
        return result


class RayTrainer(TrainerWrapper):
    """A trainer that runs its tasks on a Ray cluster, and delegates all other calls to `wrapped`."""

    def __init__(
        self,
        wrapped: Trainer,
        cluster: RayCluster,
        config: Config,
        cell_name: str,
        cache_directory: Path | None,
    ) -> None:
        super().__init__(wrapped)
        self._cluster = cluster
        self._config = config
        self._cell_name = cell_name
        self._cache_directory = cache_directory

    def run_task(self, task: Task, tensors: Tensors, check_interrupt: Callable[[], None]) -> TaskResult:
        """Run `task` on a Ray worker, where it cannot be interrupted."""
        return self._cluster.run_task(self._config, self._cell_name, self._cache_directory, task, tensors)

    def evaluate_version(
        self, version: ModelVersion, tensors: Tensors, check_interrupt: Callable[[], None]
    ) -> str | None:
        """Evaluate `version` in this process, one cell at a time."""
        with _SHARED_NETWORK_LOCK:
            return self.wrapped.evaluate_version(version, tensors, check_interrupt)


@contextmanager
def connect_cluster(address: str, runtime: RuntimeConfig) -> Iterator[RayCluster]:
    """Connect to Ray at `address`. The address `local` starts a private Ray instance on loopback.

    Raises:
        ServiceError: Ray is not installed or cannot be reached.
        ConfigError: No node has as many CPUs as a cell has threads.
    """
    is_local = address == _LOCAL_ADDRESS
    # Ray reads these variables when it is imported.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if is_local:
        os.environ.update(_LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ServiceError(
            f"--ray needs {error.name}.", hint="Install cefhri with its `ray` extra."
        ) from error
    try:
        ray.init(
            address, include_dashboard=False if is_local else None, logging_level="error", log_to_driver=False
        )
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise ServiceError(
            f"Ray at {address} cannot be used ({error}).", hint="Check it, or give --ray local."
        ) from error
    try:
        # The rounding of a parallel sum depends on the thread count, so a task uses this process's count.
        thread_count = runtime.threads or torch.get_num_threads()
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        task_resources = _select_task_resources(node_resources, runtime, thread_count)
        # Without `max_calls=0`, a GPU worker would exit after each task, and the next reload the backbone.
        yield RayCluster(ray.remote(max_calls=0, **task_resources)(_run_task_on_worker), thread_count)
    finally:
        ray.shutdown()


def _select_task_resources(
    node_resources: list[dict[str, float]], runtime: RuntimeConfig, thread_count: int
) -> dict[str, int]:
    """Return what Ray reserves for a task: one GPU if allowed and available, else `thread_count` CPUs."""
    if runtime.device != "cpu" and any(resources.get("GPU") for resources in node_resources):
        return {"num_gpus": 1}
    max_cpu_count = max(resources.get("CPU", 0) for resources in node_resources)
    if max_cpu_count < thread_count:
        raise ConfigError(
            f"A cell computes on {thread_count} threads, and Ray's largest node has {max_cpu_count:g} CPUs.",
            hint="Lower `cell.threads`.",
        )
    return {"num_cpus": thread_count}


def _run_task_on_worker(
    config: Config,
    cell_name: str,
    cell_files: _FileContents,
    cache_directory: Path | None,
    task: Task,
    tensors: Tensors,
) -> tuple[TaskResult, _FileContents]:
    """Run `task` on a temporary copy of a cell, and return its result and the cell's state files.

    The worker keeps no clip afterwards. It uses `cache_directory` only if that exists on its machine.
    """
    configure_allocator()
    with tempfile.TemporaryDirectory(prefix="cefhri-") as temporary_directory:
        config = config.model_copy(update={"data_dir": Path(temporary_directory)})
        _write_files(config.get_cell_directory(cell_name), cell_files)
        clip_store = open_clip_store(config, cell_name)
        feature_cache = None
        if cache_directory and cache_directory.is_dir():
            feature_cache = SharedFeatureCache(cache_directory, clip_store)
        trainer = create_shared_head_trainer(
            cell_name, clip_store, open_model_store(config, cell_name), config.cell, feature_cache
        )
        result = trainer.run_task(task, tensors, lambda: None)
        # The database is not returned, because it now lists cache files that are about to be deleted.
        top_level_files = _read_files(clip_store.directory, "*")
        return result, {path: data for path, data in top_level_files.items() if path.suffix != ".db"}


def _read_files(directory: Path, pattern: str) -> _FileContents:
    """Read the regular files in `directory` that match the glob `pattern`."""
    return {
        path.relative_to(directory): path.read_bytes() for path in directory.glob(pattern) if path.is_file()
    }


def _write_files(directory: Path, files: _FileContents) -> None:
    """Write each of `files` atomically under `directory`."""
    for relative_path, data in files.items():
        with atomic_write(directory / relative_path) as temporary_path:
            temporary_path.write_bytes(data)
