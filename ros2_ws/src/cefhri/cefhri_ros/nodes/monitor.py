"""The monitor node: it prints one line for each prediction of the given cells."""

import functools
import json
from argparse import Namespace

import rclpy
from cefhri_msgs.msg import Action
from rclpy.node import Node

from cefhri.config.settings import Config
from cefhri_ros.runtime.timers import create_wakeup_timer
from cefhri_ros.transport.messages import stamp_to_seconds


def run_node(config: Config, arguments: Namespace) -> None:
    """Print the predictions of every camera of the cells in `arguments.namespaces` until interrupted.

    An empty cell name stands for this node's own namespace.
    """
    format_line = _format_json_line if arguments.json else _format_text_line

    def print_prediction(source_name: str, action: Action) -> None:
        print(format_line(source_name, action), flush=True)

    node = Node("monitor")
    for cell in arguments.namespaces:
        topic_prefix = f"/{cell.replace('-', '_')}/" if cell else ""
        for camera in config.cell.effective_cameras:
            source_name = "/".join(name for name in (cell, camera.name) if name)
            callback = functools.partial(print_prediction, source_name)
            node.create_subscription(Action, topic_prefix + camera.qualify_name("action"), callback, 10)
    create_wakeup_timer(node)
    rclpy.spin(node)


def _format_text_line(source_name: str, action: Action) -> str:
    """Format a prediction for a terminal. `source_name` is `<cell>/<camera>`, without the empty parts."""
    time_s = stamp_to_seconds(action.header.stamp)
    return f"{time_s:.1f}  {source_name}  version {action.model_version}  {action.score:4.0%}  {action.label}"


def _format_json_line(source_name: str, action: Action) -> str:
    """Format a prediction as a JSON object, with `source_name` as its `cell`."""
    fields = {
        "cell": source_name,
        "time_s": stamp_to_seconds(action.header.stamp),
        "label": action.label,
        "score": action.score,
        "model_version": action.model_version,
    }
    return json.dumps(fields)
