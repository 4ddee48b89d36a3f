"""A ROS node that acts as the camera and the robot of a cell, whose nodes run as real processes."""

import uuid

from cefhri_msgs.msg import Action, Segment
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from cefhri.ros_nodes import get_node_command
from cefhri_ros.transport.messages import create_image_message, seconds_to_stamp
from dev_support.waiting import wait_until

FRAME_ID = "test_camera"
FRAME_INTERVAL_S = 0.2
SPIN_TIMEOUT_S = 0.02


def predict_reference(recognizer, frames):
    """Return the predictions of a `cefhri.Recognizer` for `frames`, as a new stream at the probe's rate."""
    recognizer.reset()
    return [recognizer.predict_frame(frame, index * FRAME_INTERVAL_S) for index, frame in enumerate(frames)]


class RosProbe:
    """Starts the nodes of a uniquely named cell, and exchanges messages with them.

    Attributes:
        cell: The cell's name, which is also its namespace.
        node: The probe's own node, in that namespace.
        processes: The `ProcessGroup` of the started nodes, named by executable.
        actions: The messages received on `action`.
        segments: The messages received on `segments`.
        diagnostics: The messages received on `/diagnostics`.
        time_s: The timestamp of the last header from `make_next_header`.
        clock_publisher: Its presence on `/clock` declares a simulator, whose timestamps need not keep pace
            with real time. Destroy it to act as a real camera.
    """

    def __init__(self, processes, config_path):
        self.cell = f"cell_{uuid.uuid4().hex[:8]}"
        self.node = Node("probe", namespace=self.cell)
        self.processes = processes
        self.actions = self.collect_messages(Action, "action")
        self.segments = self.collect_messages(Segment, "segments")
        self.diagnostics = self.collect_messages(DiagnosticArray, "/diagnostics")
        self.time_s = 1000.0
        self.clock_publisher = self.node.create_publisher(Clock, "/clock", 1)
        self._config_path = config_path
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)

    def build_command(self, executable, *arguments):
        """Return the command line that runs `executable` for this cell. It ends with ROS arguments."""
        node_arguments = ["--config", str(self._config_path), "--cell", self.cell, *map(str, arguments)]
        return [*get_node_command(executable), *node_arguments, "--ros-args", "-r", f"__ns:=/{self.cell}"]

    def start_node(self, executable, *arguments, environment=None, ros_arguments=()):
        """Start `executable`, with the additional variables in `environment`, and return its `Popen`."""
        assignments = [f"{name}={value}" for name, value in (environment or {}).items()]
        command = ["env", *assignments, *self.build_command(executable, *arguments), *ros_arguments]
        return self.processes.start(executable, command)

    def collect_messages(self, message_type, topic):
        """Subscribe to `topic`, and return the list to which its messages are appended."""
        messages = []
        self.node.create_subscription(message_type, topic, messages.append, 100)
        return messages

    def wait_until(self, condition):
        """Spin the node until `condition` returns a truthy value, and return that value."""
        return wait_until(condition, on_poll=lambda: self._executor.spin_once(timeout_sec=SPIN_TIMEOUT_S))

    def wait_for_log(self, process_name, text):
        """Spin the node until the output of the process `process_name` contains `text`."""
        self.wait_until(lambda: text in self.processes.read_log(process_name))

    def wait_for_status(self, component, text=""):
        """Return the next diagnostic status of this cell's `component` whose message contains `text`."""
        self.diagnostics.clear()

        def list_matching_statuses():
            return [
                status
                for diagnostic_array in self.diagnostics
                for status in diagnostic_array.status
                if status.name == f"{self.cell}: {component}" and text in status.message
            ]

        return self.wait_until(list_matching_statuses)[0]

    def call_service(self, service_type, service_name, **request_fields):
        """Call a service once it is available, and return its response."""
        client = self.node.create_client(service_type, service_name)
        self.wait_until(client.service_is_ready)
        future = client.call_async(service_type.Request(**request_fields))
        self.wait_until(future.done)
        return future.result()

    def create_camera(self, message_type=Image, qos=10):
        """Return a publisher on `image`, once the recognizer has subscribed to it."""
        publisher = self.node.create_publisher(message_type, "image", qos)
        self.wait_until(publisher.get_subscription_count)
        self.wait_for_status("recognizer")
        return publisher

    def make_next_header(self):
        """Advance `time_s` by `FRAME_INTERVAL_S`, and return an image header with that timestamp."""
        self.time_s += FRAME_INTERVAL_S
        return Header(stamp=seconds_to_stamp(self.time_s), frame_id=FRAME_ID)

    def predict_frames(self, camera, frames, make_message=create_image_message):
        """Publish `make_message(frame, header)` for each frame in turn, and return the `Action` for each."""
        first_index = len(self.actions)
        for frame in frames:
            action_count = len(self.actions)
            camera.publish(make_message(frame, self.make_next_header()))
            self.wait_until(lambda action_count=action_count: len(self.actions) > action_count)
        return self.actions[first_index:]
