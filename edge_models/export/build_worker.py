"""The child process of `build_cache`: `python -m edge_models.export.build_worker KIND OUTPUT VARIANT`.

| KIND | stdin | VARIANT | Builds |
|---|---|---|---|
| `model` | The JSON of a `ModelSpec` | Empty | The base model |
| `detector` | A checkpoint's directory | A precision | The person detector's graph |
| A precision | A model's directory | A framing | That model's graph |

Each kind imports only its own libraries, which take seconds to load.
"""

import gc
import sys
from pathlib import Path
from typing import cast

from edge_models.errors import CefhriError
from edge_models.export.build_cache import BASE_MODEL_KIND, DETECTOR_KIND, EXPECTED_ERROR_STATUS
from edge_models.model_artifact import Model
from edge_models.schema import Framing, ModelSpec, Precision
from edge_models.utils.files import atomic_write


def build_entry(kind: str, output_directory: Path, worker_input: str, variant: str) -> None:
    """Build a base model or a graph, and write it atomically to `output_directory`."""
    if kind == BASE_MODEL_KIND:
        from edge_models.nn.factory import create_base_model

        create_base_model(ModelSpec.model_validate_json(worker_input)).save(output_directory)
    elif kind == DETECTOR_KIND:
        from edge_models.export.detector_export import export_detector

        with atomic_write(output_directory) as temporary_directory:
            export_detector(Path(worker_input), cast(Precision, variant), temporary_directory)
    else:
        _build_graph(Path(worker_input), cast(Precision, kind), cast(Framing, variant), output_directory)


def _build_graph(
    model_directory: Path, precision: Precision, framing: Framing, output_directory: Path
) -> None:
    """Export the graph of the model in `model_directory`."""
    from edge_models.export.onnx_export import export_graph

    # Tracing allocates many objects, and each garbage collection would also traverse all of PyTorch's.
    gc.freeze()
    try:
        with atomic_write(output_directory) as temporary_directory:
            export_graph(Model.load(model_directory), precision, temporary_directory, framing)
    finally:
        # Otherwise Triton reports leaks at exit, after the stderr line that gives an error's cause.
        gc.unfreeze()


if __name__ == "__main__":
    try:
        build_entry(sys.argv[1], Path(sys.argv[2]), sys.stdin.read(), sys.argv[3])
    except (CefhriError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(EXPECTED_ERROR_STATUS)
