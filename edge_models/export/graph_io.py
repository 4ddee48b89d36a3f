"""The files of a graph directory and the graph's input and output names, for the exporter and the runtime.

Besides the inputs below, the graph has one input for each of `Model.adapter_tensors`, under its own name.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from edge_models.schema import Array, Tensors

GRAPH_FILENAME = "step.onnx"
PROBE_FILENAME = "probe.safetensors"

STREAM_DIMENSION = "streams"
"""The name of the graph's batch dimension."""
FRAMES_INPUT = "frames"
"""uint8 RGB [streams, time, size, size, 3]. Time is 1 for a streaming family, and else a whole window."""
MOTION_INPUT = "motion"
"""The output of `MotionEstimator`, float32 [streams, 1, values]."""
RESET_MASK_INPUT = "reset_mask"
"""bool [streams]: true for a stream that has no earlier frames, whose state is then ignored."""
STATE_INPUT = "state"
"""The previous step's next state, float32 [streams, values]."""
DESCRIPTORS_OUTPUT = "descriptors"
"""float32 [streams, features]."""
NEXT_STATE_OUTPUT = "next_state"
"""float32, with the shape of the state input."""

DETECTOR_GRAPH_FILENAME = "detector.onnx"
DETECTOR_IMAGE_INPUT = "image"
"""uint8 RGB [1, height, width, 3]."""
DETECTOR_SCORES_OUTPUT = "scores"
"""The probability that each object query is a person, [queries]."""
DETECTOR_BOXES_OUTPUT = "boxes"
"""Each query's centre x, centre y, width and height as fractions of the image, [queries, 4]."""


@dataclass(frozen=True)
class Probe:
    """Reference inputs and outputs of a few consecutive steps, which check a graph's numerical accuracy.

    Attributes:
        frames: The frames of each step, uint8 [steps, time, size, size, 3].
        motion: The motion of each step, [steps, values].
        descriptors: The descriptors that PyTorch computes in float32, [steps, features].
        group_dims: The length of each feature group in a descriptor.
        adapter_tensors: The values of the graph's tensor inputs.
    """

    frames: Array
    motion: Array
    descriptors: Array
    group_dims: tuple[int, ...]
    adapter_tensors: Tensors

    def save(self, graph_directory: Path) -> None:
        """Write the probe into `graph_directory`."""
        arrays = {
            "frames": self.frames,
            "motion": self.motion,
            "descriptors": self.descriptors,
            "group_dims": np.array(self.group_dims),
        }
        safetensors.numpy.save_file(arrays | self.adapter_tensors, graph_directory / PROBE_FILENAME)

    @classmethod
    def load(cls, graph_directory: Path) -> "Probe":
        """Read the probe in `graph_directory`."""
        arrays = safetensors.numpy.load_file(graph_directory / PROBE_FILENAME)
        return cls(
            frames=arrays.pop("frames"),
            motion=arrays.pop("motion"),
            descriptors=arrays.pop("descriptors"),
            group_dims=tuple(arrays.pop("group_dims").tolist()),
            adapter_tensors=arrays,
        )
