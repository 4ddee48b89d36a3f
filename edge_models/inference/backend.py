"""The interface between the inference engine and the library that executes the exported graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from edge_models.schema import Array, Precision, RuntimeConfig, Tensors

DetectorRunner = Callable[[Tensors], Sequence[Array]]
"""Maps the inputs of the person detector's graph, by name, to its scores and boxes."""


class StepInput(NamedTuple):
    """One stream's input to one step of the graph.

    Attributes:
        frame: uint8 RGB [size, size, 3]. For a windowed model, the window [time, size, size, 3] that ends
            with the current frame.
        motion: The output of `MotionEstimator` for that frame.
    """

    frame: Array
    motion: Array


class Runner(Protocol):
    """A loaded graph. The caller owns the temporal state, so several model versions can share a runner."""

    def create_state(self) -> Any:
        """Create an opaque temporal state with one row for each stream."""

    def step(
        self,
        inputs: Mapping[int, StepInput],
        reset_mask: Sequence[bool],
        state: Any,
        adapter_tensors: Tensors,
    ) -> Array:
        """Run one step for the streams in `inputs`, and advance their rows of `state` in place.

        Args:
            inputs: The input of each stream that has a frame, by stream index.
            reset_mask: For every stream, whether it has no earlier frames.
            state: A value from `create_state`.
            adapter_tensors: The weights of the model version to run.

        Returns:
            The descriptors [len(inputs), features], in the order of `inputs`.
        """


class InferenceBackend(ABC):
    """An inference library, such as ONNX Runtime.

    A backend only lists and opens its options. `InferenceEngine` tries them in order and verifies the output.
    """

    @abstractmethod
    def select_device(self, runtime: RuntimeConfig) -> str:
        """Resolve `runtime.device`, which may be `auto`, to a device name.

        Raises:
            DeviceError: The requested device is unavailable.
        """

    @abstractmethod
    def list_precisions(self, device: str) -> Sequence[Precision]:
        """List the precisions that run on `device`, fastest first."""

    @abstractmethod
    def list_providers(self, device: str) -> Sequence[str]:
        """List the execution providers for `device`, fastest first."""

    @abstractmethod
    def open_runner(
        self, graph_directory: Path, provider: str, stream_count: int, thread_count: int
    ) -> Runner:
        """Load the graph in `graph_directory` on exactly `provider`, or raise any exception.

        A `thread_count` of 0 means one thread for each core.
        """

    @abstractmethod
    def open_detector(self, graph_directory: Path, device: str) -> DetectorRunner:
        """Load the person detector's graph in `graph_directory` on `device`, or raise any exception."""

    def describe_failure(self, provider: str, error: Exception) -> str:
        """Return a sentence which says that `provider` failed with `error`."""
        return f"{provider} did not start ({error})."

    def get_failure_hint(self, device: str, graph_directory: Path) -> str:
        """Return what the user can do when the last provider of `device` fails."""
        return f"Check the free memory, or delete {graph_directory} to have it built again."
