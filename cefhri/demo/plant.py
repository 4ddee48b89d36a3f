"""The demo's processes: a coordinator with its broker, and the ROS nodes of each cell."""

import json
import math
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import yaml

from cefhri.config.settings import Config
from cefhri.demo.processes import LineCallback, ProcessGroup
from cefhri.errors import SimulationError
from cefhri.ros_nodes import get_node_command
from cefhri.storage.cell import open_model_store
from fl_coordinator.protocol.limits import LOOPBACK_HOST
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.transport.network import find_free_port
from fl_coordinator.web.password import PasswordFile, generate_password

# The predictions that each cell must publish before training, and again after it.
_REQUIRED_PREDICTION_COUNT = 30
_WAIT_TIMEOUT_S = 180.0
# How often a prediction of each cell is printed.
_PRINT_INTERVAL_S = 2.0
_TRAINING_PRINT_INTERVAL_S = 10.0
# The coordinator logs its addresses with these events. The demo prints the pages' addresses itself.
_STARTUP_EVENTS = ("start", "page")


def format_coordinator_line(line: str) -> str | None:
    """Convert a line of the coordinator's JSON log to text, or return None for a startup announcement.

    A line that is not JSON, such as a fatal error, is returned unchanged.
    """
    record = _parse_json_object(line)
    if record is None:
        return line
    if record["level"] != "INFO":
        return f"warning: {record['message']}"
    return None if record.get("event") in _STARTUP_EVENTS else str(record["message"])


class DemoPlant:
    """A plant whose coordinator and ROS nodes run as child processes until `close`.

    The config files and the logs are written to `config.data_dir`. Each cell needs a video at
    `get_camera_video_path`. Progress is passed to `print_message`, a line at a time.

    Attributes:
        prediction_count: The number of predictions that the cells have published.
        ros_domain_id: The ROS domain of the nodes, chosen at random.
    """

    def __init__(
        self, config: Config, cell_names: Sequence[str], print_message: Callable[[str], None]
    ) -> None:
        self.prediction_count = 0
        self.ros_domain_id = random.randint(1, 100)
        self._cell_names = cell_names
        self._print_message = print_message
        # By default, each cell would use every core.
        thread_count = max(1, len(os.sched_getaffinity(0)) // len(cell_names))
        self._config = config.with_overrides(cell={"threads": thread_count})
        self._config_path = config.data_dir / "plant.yaml"
        _write_config(self._config, self._config_path)
        self._processes = ProcessGroup(config.data_dir / "logs", {"ROS_DOMAIN_ID": str(self.ros_domain_id)})
        # Keyed by cell name and model version.
        self._prediction_counts: Counter[tuple[str, int]] = Counter()
        self._last_print_times_s: dict[str, float] = {}
        # None prints no predictions.
        self._print_interval_s: float | None = _PRINT_INTERVAL_S
        self._page_ports = {name: find_free_port() for name in cell_names}
        self._password = generate_password()
        for directory in (config.coordinator_directory, *map(config.get_cell_directory, cell_names)):
            PasswordFile(directory).set_password(self._password)

    @property
    def page_urls(self) -> dict[str, str]:
        """The URL of the plant's page, under `plant`, and of each cell's page, under its name."""
        ports = {"plant": self._config.page.port} | self._page_ports
        return {name: f"http://{LOOPBACK_HOST}:{port}/" for name, port in ports.items()}

    def print_page_urls(self) -> None:
        """Print the pages' password and URLs."""
        self._print_message(f"\nThe pages, whose password is {self._password}")
        for name, url in self.page_urls.items():
            self._print_message(f"  {name}  {url}")

    def start_recognition(self) -> None:
        """Start the coordinator, pages, recognizers and cameras, and wait for predictions of version 0."""
        self._start_coordinator()
        for name, port in self._page_ports.items():
            self._start_cell_node(name, "page", "--port", str(port))
        self.print_page_urls()
        self._print_message(
            f"\nDay: {len(self._cell_names)} ROS cells recognise from the action names alone."
        )
        self._start_node("monitor", "monitor", "--json", *self._cell_names, on_line=self._handle_monitor_line)
        for name in self._cell_names:
            self._start_cell_node(name, "recognizer")
            self._start_camera(name)
        self._wait_for_predictions(model_version=0)

    def run_training(self) -> None:
        """Start the trainers, request a training run, and wait until the cells have installed its model.

        All cameras but the first cell's are stopped, to leave the CPU to training.

        Raises:
            SimulationError: The run promoted no version.
        """
        first_cell, *other_cells = self._cell_names
        self._print_message(
            f"\nNight: the cells train. To spare this machine, only {first_cell}'s camera stays on."
        )
        self._print_interval_s = _TRAINING_PRINT_INTERVAL_S
        for name in other_cells:
            self._processes.stop(f"{name}-camera")
        for name in self._cell_names:
            self._start_cell_node(name, "trainer")
        with closing(ModelRegistry(self._config.registry_path)) as registry:
            registry.request_run(deadline_s=time.time() + _WAIT_TIMEOUT_S)
            self._poll_until(lambda: bool(registry.list_run_numbers()))
            report = next(registry.iter_reports())
        if not report.version:
            raise SimulationError(f"The night made no new model version. {report.detail}")
        tag = report.version.tag
        model_stores = [open_model_store(self._config, name) for name in self._cell_names]
        self._poll_until(
            lambda: all(store.get_current_tag() == tag for store in model_stores), _WAIT_TIMEOUT_S
        )

    def resume_recognition(self, model_version: int) -> None:
        """Restart the stopped cameras, and wait until every cell predicts with `model_version`."""
        # The predictions that queued up since training are counted but not printed.
        self._print_interval_s = None
        self._processes.poll()
        self._print_message(f"\nMorning: the same recognizers now serve model version {model_version}.")
        self._print_interval_s = _PRINT_INTERVAL_S
        self._prediction_counts.clear()
        for name in self._cell_names[1:]:
            self._start_camera(name)
        self._wait_for_predictions(model_version)

    def run_until_interrupted(self) -> None:
        """Keep the plant running, without printing predictions, so that the pages' URLs stay on screen."""
        self._print_interval_s = None
        self._poll_until(lambda: False)

    def close(self) -> None:
        """Stop all processes."""
        self._processes.close()

    def _poll_until(self, condition: Callable[[], bool], timeout_s: float = math.inf) -> None:
        """Handle the processes' output until `condition` returns true or `timeout_s` has elapsed."""
        deadline_s = time.monotonic() + timeout_s
        while not condition() and time.monotonic() <= deadline_s:
            self._processes.poll()

    def _wait_for_predictions(self, model_version: int) -> None:
        """Wait until every cell has published `_REQUIRED_PREDICTION_COUNT` predictions of `model_version`."""

        def list_pending_cells() -> list[str]:
            """List the cells that have published too few predictions with `model_version`."""
            return [
                name
                for name in self._cell_names
                if self._prediction_counts[name, model_version] < _REQUIRED_PREDICTION_COUNT
            ]

        self._poll_until(lambda: not list_pending_cells(), _WAIT_TIMEOUT_S)
        if pending_cells := list_pending_cells():
            raise SimulationError(
                f"{', '.join(pending_cells)} published too few decisions with model version {model_version}.",
                hint="Run again with --out DIR, and read DIR/logs.",
            )

    def _handle_coordinator_line(self, line: str) -> None:
        """Print a line of the coordinator's log, unless it is a startup announcement."""
        text = format_coordinator_line(line)
        if text is not None:
            self._print_message(f"  coordinator: {text}")

    def _handle_monitor_line(self, line: str) -> None:
        """Count a prediction that the monitor node reports, and print it if its cell's interval is over."""
        prediction = _parse_json_object(line)
        if prediction is None:
            return
        cell_name = prediction["cell"]
        model_version = prediction["model_version"]
        self.prediction_count += 1
        self._prediction_counts[cell_name, model_version] += 1
        now_s = time.monotonic()
        elapsed_s = now_s - self._last_print_times_s.get(cell_name, -math.inf)
        if self._print_interval_s is not None and elapsed_s >= self._print_interval_s:
            self._last_print_times_s[cell_name] = now_s
            self._print_message(
                f"  {cell_name}  version {model_version}  {prediction['score']:4.0%}  {prediction['label']}"
            )

    def _start_coordinator(self) -> None:
        """Start the coordinator with a copy of the config that makes it log JSON."""
        config_path = self._config.data_dir / "coordinator.yaml"
        _write_config(self._config.with_overrides(log_format="json"), config_path)
        command = [sys.executable, "-m", "cefhri", "coordinator", "--config", str(config_path)]
        self._processes.start("coordinator", command, self._handle_coordinator_line)

    def _start_camera(self, cell_name: str) -> None:
        """Start the camera node that plays the cell's video."""
        video_path = get_camera_video_path(self._config, cell_name)
        self._start_cell_node(cell_name, "camera", "--source", str(video_path))

    def _start_cell_node(self, cell_name: str, node_name: str, *arguments: str) -> None:
        """Start a node in the cell's ROS namespace, as the process `<cell_name>-<node_name>`."""
        cell_arguments = ("--cell", cell_name, "--ros-args", "-r", f"__ns:=/{cell_name}")
        self._start_node(f"{cell_name}-{node_name}", node_name, *arguments, *cell_arguments)

    def _start_node(
        self, process_name: str, node_name: str, *arguments: str, on_line: LineCallback | None = None
    ) -> None:
        """Start a ROS node with the plant's config."""
        command = [*get_node_command(node_name), "--config", str(self._config_path), *arguments]
        self._processes.start(process_name, command, on_line)


def get_camera_video_path(config: Config, cell_name: str) -> Path:
    """Return the path of the video that the cell's camera node plays."""
    return config.data_dir / f"{cell_name}.mp4"


def _write_config(config: Config, path: Path) -> None:
    """Write `config` to `path` as YAML."""
    path.write_text(yaml.safe_dump(config.model_dump(mode="json")), encoding="utf-8")


def _parse_json_object(line: str) -> dict[str, Any] | None:
    """Parse a line of a process's output as a JSON object, or return None if it is anything else."""
    try:
        value = json.loads(line)
    except json.JSONDecodeError:
        return None
    return value if isinstance(value, dict) else None
