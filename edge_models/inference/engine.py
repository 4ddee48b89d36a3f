"""Loading a model's graph with the fastest precision and provider whose output is correct."""

import logging
from pathlib import Path

import numpy as np

from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.errors import DeviceError, ModelError
from edge_models.export.build_cache import ensure_graph_built
from edge_models.export.graph_io import Probe
from edge_models.inference.backend import InferenceBackend, Runner, StepInput
from edge_models.inference.backend_factory import create_default_backend
from edge_models.model_artifact import Model
from edge_models.schema import Framing, Precision, RuntimeConfig
from edge_models.utils.cpu import count_cores

# The largest accepted error relative to PyTorch's float32. With the default backbone, int8's is 0.1.
# A GPU's float32 matrix products have only the mantissa of half precision, so fp32 has fp16's limit.
MAX_PROBE_ERROR: dict[Precision, float] = {"int8": 0.2, "fp16": 0.04, "fp32": 0.04}

log = logging.getLogger(__name__)


class InferenceEngine:
    """One loaded copy of a backbone. It has no temporal state, so it serves any number of model versions.

    Attributes:
        stream_count: The maximum number of streams, such as cameras, in one batch.
        grid: The number of patches along a side of the input.
        device: The device that the backend selected, such as `cpu`.
        precision: The precision in use.
        provider: The execution provider in use.
        runner: The loaded graph.
        group_dims: The length of each feature group of a descriptor.
    """

    def __init__(
        self,
        model: Model,
        runtime: RuntimeConfig | None = None,
        stream_count: int = 1,
        backend: InferenceBackend | None = None,
        framing: Framing = "frame",
    ) -> None:
        """Load the graph of `model` for the input size of `framing`, and build it first if it is not cached.

        Raises:
            DeviceError: The requested device or precision is unavailable, or gives incorrect results.
            ModelError: The graph cannot be built.
        """
        runtime = runtime or RuntimeConfig()
        warn_if_noncommercial(model.manifest.backbone)
        self._backend = backend or create_default_backend()
        # With crops, a core is left to the person detector.
        self._thread_count = runtime.threads or (max(1, count_cores() - 1) if framing == "people" else 0)
        self._compatibility_hash = model.manifest.compatibility_hash
        self.stream_count = stream_count
        self.grid = model.manifest.preprocessing.get_grid(framing)
        self.device = self._backend.select_device(runtime)
        for precision in self._list_candidate_precisions(runtime):
            self.precision = precision
            if self._try_providers(ensure_graph_built(model, precision, framing)):
                return
        raise DeviceError(
            f"The model gives incorrect results in {self.precision} on {self.device}.",
            hint="Set another precision or device.",
        )

    def validate_model(self, model: Model) -> None:
        """Raise ModelError unless `model` has the backbone, tensor shapes and dtypes of the loaded graph."""
        expected_shapes = self._adapter_shapes | model.get_linear_head_shapes(self._descriptor_dim)
        tensors = model.adapter_tensors | model.linear_head_tensors
        float32_shapes = {name: array.shape for name, array in tensors.items() if array.dtype == np.float32}
        if (
            model.manifest.compatibility_hash != self._compatibility_hash
            or float32_shapes != expected_shapes
            or model.descriptor_dim != self._descriptor_dim
        ):
            raise ModelError(
                f"Model version {model.manifest.version} does not fit the running backbone.",
                hint="Use a model that was trained with the same `model` settings.",
            )

    def _list_candidate_precisions(self, runtime: RuntimeConfig) -> list[Precision]:
        """List the precisions to try: all of the device's for `auto`, otherwise only the requested one."""
        supported = self._backend.list_precisions(self.device)
        if runtime.precision == "auto":
            return list(supported)
        if runtime.precision not in supported:
            raise DeviceError(
                f"The precision {runtime.precision} does not run on {self.device}.",
                hint=f"Use auto, {' or '.join(supported)}.",
            )
        return [runtime.precision]

    def _try_providers(self, graph_directory: Path) -> bool:
        """Adopt the first provider whose output is correct, and return whether there is one.

        Raises:
            DeviceError: The last provider failed to load or run the graph.
        """
        providers = self._backend.list_providers(self.device)
        for provider in providers:
            try:
                if self._try_provider(graph_directory, provider):
                    return True
            except Exception as error:  # An inference library's errors need not have a common base class.
                message = self._backend.describe_failure(provider, error)
                if provider == providers[-1]:
                    hint = self._backend.get_failure_hint(self.device, graph_directory)
                    raise DeviceError(message, hint=hint) from error
                log.warning("%s", message)
        return False

    def _try_provider(self, graph_directory: Path, provider: str) -> bool:
        """Load the graph on `provider`, and adopt it if it passes the probe. Return whether it does."""
        runner = self._backend.open_runner(graph_directory, provider, self.stream_count, self._thread_count)
        probe = Probe.load(graph_directory)
        relative_error = _measure_probe_error(runner, probe, self.stream_count)
        # The comparison is false for NaN.
        is_accurate = relative_error <= MAX_PROBE_ERROR[self.precision]
        if not is_accurate:
            log.warning(
                "In %s on %s, the model's output is %.0f%% off the float32 reference.",
                self.precision,
                provider,
                100 * relative_error,
            )
            return False
        self.provider = provider
        self.runner = runner
        self.group_dims = probe.group_dims
        self._descriptor_dim: int = probe.descriptors.shape[1]
        self._adapter_shapes = {name: array.shape for name, array in probe.adapter_tensors.items()}
        return True


def _measure_probe_error(runner: Runner, probe: Probe, stream_count: int) -> float:
    """Run the probe's frames, and return the largest relative L2 error of a feature group.

    The reference is PyTorch's float32 output, which the probe stores. Overflow gives NaN.
    """
    state = runner.create_state()
    last_stream_index = stream_count - 1
    descriptors = []
    for step_index, step_input in enumerate(map(StepInput, probe.frames, probe.motion)):
        reset_mask = [step_index == 0] * stream_count
        batch = runner.step({last_stream_index: step_input}, reset_mask, state, probe.adapter_tensors)
        descriptors.append(batch[0])
    # The groups differ in magnitude a hundredfold, so each is measured separately.
    group_boundaries = np.cumsum(probe.group_dims)[:-1]
    differences = np.hsplit(np.stack(descriptors) - probe.descriptors, group_boundaries)
    references = np.hsplit(probe.descriptors, group_boundaries)
    relative_errors = [
        np.linalg.norm(difference) / np.linalg.norm(reference)
        for difference, reference in zip(differences, references, strict=True)
    ]
    return float(np.max(relative_errors))
