"""Starts one cell: a recognizer, a trainer, the operator's page and, optionally, a camera and an asker."""

import os
import time
from collections.abc import Mapping, Sequence

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, OpaqueFunction, RegisterEventHandler
from launch.event_handlers import OnExecutionComplete
from launch.events.process import ProcessExited
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node

from cefhri_ros.runtime.crash_loop import CrashLoopDetector, LaunchError

ARGUMENT_DESCRIPTIONS = {
    "config": "The plant's YAML file. Without one, default workcell actions are recognised by name.",
    "cell": "The cell's name in the plant, which is also its namespace.",
    "image_topic": "The camera's topic, if it is not `image` in the cell's namespace.",
    "source": "A device number or path, a stream URL or a video file. For several cameras, a comma list.",
    "page_port": "The port of the operator's page, for a second cell on one machine.",
    "ask_model": "A model for questions, from `cefhri grounding train`. With one, there is an `ask` service.",
}
# Recognition depends on these nodes only. The others are restarted indefinitely, so their delays are longer.
REQUIRED_EXECUTABLES = ("recognizer", "camera")
RESPAWN_DELAYS_S = {"recognizer": 1.0, "camera": 1.0, "page": 5.0, "asker": 10.0, "trainer": 30.0}


def generate_launch_description() -> LaunchDescription:
    """Declare the launch arguments, which are empty by default, and create the nodes from their values."""
    declarations = [
        DeclareLaunchArgument(name, default_value="", description=description)
        for name, description in ARGUMENT_DESCRIPTIONS.items()
    ]
    return LaunchDescription([*declarations, OpaqueFunction(function=_create_nodes)])


def _create_nodes(context: LaunchContext) -> list[Action]:
    """Create the actions that run the nodes that the launch arguments select."""
    launch_arguments = {name: context.launch_configurations[name] for name in ARGUMENT_DESCRIPTIONS}
    page_port = launch_arguments["page_port"]
    actions = [
        # Not a LifecycleNode, for which `ros2 launch` would start a node that is visible on the subnet.
        *_supervise_node("recognizer", launch_arguments, name="recognizer"),
        *_supervise_node("trainer", launch_arguments),
        *_supervise_node("page", launch_arguments, [f"--port={page_port}"] if page_port else []),
    ]
    if source := launch_arguments["source"] or os.environ.get("CEFHRI_SOURCE"):
        # Unlike an argument, an environment variable keeps a camera's password out of the process list.
        actions += _supervise_node("camera", launch_arguments, additional_env={"CEFHRI_SOURCE": source})
    if ask_model := launch_arguments["ask_model"]:
        actions += _supervise_node("asker", launch_arguments, [f"--model={ask_model}"])
    return actions


def _supervise_node(
    executable: str,
    launch_arguments: Mapping[str, str],
    extra_arguments: Sequence[str] = (),
    **node_options: object,
) -> list[Action]:
    """Create the actions that run `executable`, restart it after any exit, and fail the launch if futile."""
    detector = CrashLoopDetector(executable, is_required=executable in REQUIRED_EXECUTABLES)

    def on_exit(event: ProcessExited, context: LaunchContext) -> None:
        if not context.is_shutdown:
            detector.record_exit(event.returncode, time.monotonic())

    def on_completion(_event: object, context: LaunchContext) -> None:
        # Before a shutdown, a respawning action completes only if its process cannot be created.
        if not context.is_shutdown:
            raise LaunchError(f"The {executable} node cannot be executed. Build the package again.")

    node = _create_node(
        executable,
        launch_arguments,
        extra_arguments,
        respawn=True,
        respawn_delay=RESPAWN_DELAYS_S[executable],
        on_exit=on_exit,
        **node_options,
    )
    return [RegisterEventHandler(OnExecutionComplete(target_action=node, on_completion=on_completion)), node]


def _create_node(
    executable: str,
    launch_arguments: Mapping[str, str],
    extra_arguments: Sequence[str],
    **node_options: object,
) -> Node:
    """Create the action that runs `executable` in the cell's namespace. `node_options` go to `Node`."""
    common_arguments = [
        f"--{name}={launch_arguments[name]}" for name in ("config", "cell") if launch_arguments[name]
    ]
    image_topic = launch_arguments["image_topic"]
    return Node(
        package="cefhri",
        executable=executable,
        namespace=launch_arguments["cell"].replace("-", "_"),
        arguments=[*common_arguments, *extra_arguments],
        remappings=[("image", image_topic)] if image_topic else [],
        # On SIGTERM or SIGKILL, launch exits without stopping its nodes, which would continue to record.
        prefix=[LaunchConfiguration("launch-prefix", default=""), " setpriv --pdeathsig TERM"],
        # Launch's log would otherwise name the process after the prefix.
        exec_name=executable,
        output="screen",
        # Each log line already names its node, and launch's prefix would make a JSON line invalid.
        output_format="{line}",
        **node_options,
    )
