"""The entry points of the executables.

Their options are command-line arguments, not ROS parameters, because the config determines how ROS starts.
ROS, NumPy and `cefhri` are imported only after the environment variables and signal handlers are set.
"""

import argparse
import contextlib
import importlib
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from cefhri_ros.runtime.priority import exit_without_joining_threads
from cefhri_ros.runtime.signals import install_signal_handlers

if TYPE_CHECKING:
    from cefhri.config.settings import Config

# For the nodes that serve an operator's requests, which must not delay a prediction.
BACKGROUND_NICENESS = 10
MAX_PORT = 65535

log = logging.getLogger(__name__)


class NodeSpec(NamedTuple):
    """How a node's process is set up.

    Attributes:
        name: The name of the executable, and of its module in `cefhri_ros.nodes`.
        needs_large_frames: Whether the node publishes or subscribes to a camera's topic.
        restricting_networks: The values of `cell.ros_network` that restrict the process to localhost.
    """

    name: str
    needs_large_frames: bool = False
    restricting_networks: tuple[str, ...] = ("localhost", "decisions")


def run_recognizer() -> None:
    """Run the `recognizer` executable."""
    parser = _create_parser("Recognises actions in a camera's images, and buffers clips.")
    parser.add_argument("--no-autostart", action="store_true", help="wait for lifecycle transitions")
    _run_executable(NodeSpec("recognizer", needs_large_frames=True), parser)


def run_trainer() -> None:
    """Run the `trainer` executable."""
    # OpenBLAS starts its threads when NumPy is imported, so they would not inherit the worker's priority.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    parser = _create_parser("Takes part in the plant's nights, and installs its model versions.")
    # After an error too, a normal exit would wait for the worker, and so delay the trainer's restart.
    with exit_without_joining_threads():
        _run_executable(NodeSpec("trainer"), parser)


def run_camera() -> None:
    """Run the `camera` executable."""
    parser = _create_parser("Publishes a device, a stream or a file as images.")
    # The variable keeps a password in the URL out of process lists and launch logs.
    parser.add_argument("--source", default=os.environ.get("CEFHRI_SOURCE", "0"), help="or set CEFHRI_SOURCE")
    _run_executable(NodeSpec("camera", needs_large_frames=True), parser)


def run_page() -> None:
    """Run the `page` executable."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.nice(BACKGROUND_NICENESS)
    parser = _create_parser("Serves the operator's page.")
    parser.add_argument("--port", type=_parse_port, help="in place of cell.page.port")
    _run_executable(NodeSpec("page"), parser)


def run_asker() -> None:
    """Run the `asker` executable."""
    os.nice(BACKGROUND_NICENESS)
    parser = _create_parser("Answers questions about a camera's images.")
    parser.add_argument("--model", type=Path, required=True, help="from `cefhri grounding train`")
    _run_executable(NodeSpec("asker", needs_large_frames=True), parser)


def run_doctor() -> None:
    """Run the `doctor` executable."""
    parser = _create_parser("Prints what it sees of each camera's topic, for `cefhri doctor`.")
    _run_executable(NodeSpec("doctor", needs_large_frames=True), parser)


def run_monitor() -> None:
    """Run the `monitor` executable."""
    parser = _create_parser("Prints the decisions of cells.")
    parser.add_argument("namespaces", nargs="*", default=[""], metavar="CELL")
    parser.add_argument("--json", action="store_true")
    # The monitor subscribes only to predictions, so it has their network scope.
    _run_executable(NodeSpec("monitor", restricting_networks=("localhost",)), parser)


def _create_parser(description: str) -> argparse.ArgumentParser:
    """Create a parser with the options that all executables have, `--config` and `--cell`."""
    parser = argparse.ArgumentParser(description=description)
    default_config_path = os.environ.get("CEFHRI_CONFIG") or None
    parser.add_argument(
        "--config", type=Path, default=default_config_path, help="the plant's YAML file; or set CEFHRI_CONFIG"
    )
    parser.add_argument("--cell", help="the cell's name")
    return parser


def _parse_port(text: str) -> int:
    """Parse a TCP port number, as an argparse `type`."""
    if not text.isdecimal() or int(text) > MAX_PORT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to {MAX_PORT}")
    return int(text)


def _run_executable(spec: NodeSpec, parser: argparse.ArgumentParser) -> None:
    """Parse the arguments before `--ros-args`, and run the node until it returns or a signal stops it."""
    ros_arguments_index = sys.argv.index("--ros-args") if "--ros-args" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:ros_arguments_index])
    install_signal_handlers()
    # This also covers the imports, so that a signal during them ends the process without a traceback.
    with contextlib.suppress(KeyboardInterrupt):
        _initialize_and_run_node(spec, arguments)


def _initialize_and_run_node(spec: NodeSpec, arguments: argparse.Namespace) -> None:
    """Load the config, initialize ROS and run the node. An expected error exits with a one-line message."""
    import rclpy

    from cefhri.config.settings import DEFAULT_CELL, load_config
    from cefhri.errors import EXPECTED_ERRORS, format_error
    from cefhri_ros.transport.shared_memory import delete_orphaned_segments
    from edge_models.utils.allocator import configure_allocator

    configure_allocator()
    try:
        config = load_config(arguments.config)
        arguments.cell = arguments.cell or DEFAULT_CELL
        config.get_cell_directory(arguments.cell)  # Raises if the cell's name is invalid.
        ignored_variables = _configure_network(spec, config.cell.ros_network)
        delete_orphaned_segments()
        rclpy.init(args=sys.argv, signal_handler_options=rclpy.SignalHandlerOptions.NO)
        _configure_logging(config, arguments.cell, spec.name)
        if ignored_variables:
            log.warning(
                "Topics that `cell.ros_network: %s` keeps on this machine ignore %s.",
                config.cell.ros_network,
                ", ".join(ignored_variables),
            )
        importlib.import_module(f"cefhri_ros.nodes.{spec.name}").run_node(config, arguments)
    except EXPECTED_ERRORS as error:
        sys.exit(f"error: {format_error(error)}")
    finally:
        rclpy.try_shutdown()


def _configure_network(spec: NodeSpec, ros_network: str) -> list[str]:
    """Set the middleware's environment variables, and return the user's variables that no longer apply."""
    from cefhri_ros.transport.network import enable_large_frames, restrict_to_localhost

    if ros_network in spec.restricting_networks:
        return restrict_to_localhost()
    if spec.needs_large_frames:
        enable_large_frames()
    return []


def _configure_logging(config: "Config", cell: str, node_name: str) -> None:
    """Send log records to standard error as JSON, or else to the ROS logger `<cell>.<node_name>`."""
    from cefhri.logs import create_json_handler, set_log_handler
    from cefhri_ros.runtime.logs import RosLogHandler

    if config.log_format == "json":
        set_log_handler(create_json_handler(plant=config.plant, cell=cell, node=node_name))
    else:
        set_log_handler(RosLogHandler(f"{cell}.{node_name}"))
