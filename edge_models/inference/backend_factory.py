"""The choice of inference backend."""

from edge_models.inference.backend import InferenceBackend


def create_default_backend() -> InferenceBackend:
    """Create the backend that an engine uses unless it is given one."""
    # Imported here so that an engine with another backend does not need ONNX Runtime.
    from edge_models.inference.onnx_backend import OnnxRuntimeBackend

    return OnnxRuntimeBackend()
