"""Action recognition for robot cells: the Python API, the cell, the simulator and the `cefhri` command.

docs/python-api.md describes the names in `__all__`. Each is imported on first use (PEP 562), so that
`import cefhri` loads no NumPy, OpenCV, ONNX Runtime or PyTorch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cefhri.config.settings import Config, load_config
    from cefhri.errors import ServiceError, SimulationError
    from cefhri.evaluation import evaluate
    from cefhri.recognition.recognizer import FramePrediction, Recognizer, TrackedPerson
    from cefhri.simulation.simulate import SimulationResult, simulate
    from edge_models.errors import (
        CefhriError,
        ConfigError,
        DatasetError,
        DeviceError,
        InvalidArgumentError,
        ModelError,
        StorageError,
        VideoError,
    )
    from edge_models.evaluation.results import EvaluationResult

__all__ = [
    "CefhriError",
    "Config",
    "ConfigError",
    "DatasetError",
    "DeviceError",
    "EvaluationResult",
    "FramePrediction",
    "InvalidArgumentError",
    "ModelError",
    "Recognizer",
    "ServiceError",
    "SimulationError",
    "SimulationResult",
    "StorageError",
    "TrackedPerson",
    "VideoError",
    "evaluate",
    "load_config",
    "simulate",
]

_MODULE_BY_EXPORT = {
    "CefhriError": "edge_models.errors",
    "Config": "cefhri.config.settings",
    "ConfigError": "edge_models.errors",
    "DatasetError": "edge_models.errors",
    "DeviceError": "edge_models.errors",
    "EvaluationResult": "edge_models.evaluation.results",
    "FramePrediction": "cefhri.recognition.recognizer",
    "InvalidArgumentError": "edge_models.errors",
    "ModelError": "edge_models.errors",
    "Recognizer": "cefhri.recognition.recognizer",
    "ServiceError": "cefhri.errors",
    "SimulationError": "cefhri.errors",
    "SimulationResult": "cefhri.simulation.simulate",
    "StorageError": "edge_models.errors",
    "TrackedPerson": "cefhri.recognition.recognizer",
    "VideoError": "edge_models.errors",
    "evaluate": "cefhri.evaluation",
    "load_config": "cefhri.config.settings",
    "simulate": "cefhri.simulation.simulate",
}

# Hidden from type checkers, which would otherwise accept any attribute of this package.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import the exported `name`, and cache it in this module."""
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(_MODULE_BY_EXPORT[name]), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    """List the module's attributes, including the exports that are not imported yet."""
    return sorted({*globals(), *__all__})
