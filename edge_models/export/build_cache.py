"""The cache of base models, their ONNX graphs and the detector's, which are built once on each machine.

A child process (`build_worker`) builds them, so a recognizer never holds PyTorch in its memory.
"""

import hashlib
import importlib.metadata
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import edge_models
from edge_models.backbones.checkpoint import CHECKPOINT_FILENAMES, locate_checkpoint
from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.errors import ModelError
from edge_models.export.cache_eviction import delete_unused_entries, lock_entry
from edge_models.model_artifact import Model
from edge_models.schema import Framing, ModelSpec, Precision
from edge_models.utils import cpu
from edge_models.utils.files import get_file_fingerprint

BASE_MODEL_KIND = "model"
"""The kind of cache entry that holds a base model. The kind of a graph's entry is its precision."""
DETECTOR_KIND = "detector"
EXPECTED_ERROR_STATUS = 3
"""The exit status of a worker whose last line on stderr is an error message for the user."""

PACKAGE_DIRECTORY = Path(edge_models.__file__).parent
BUILD_SOURCES = (
    "artifact_io.py",
    "backbones",
    "export",
    "families.py",
    "heads.py",
    "model_artifact.py",
    "nn",
    "roi.py",
    "schema.py",
    "tensor_names.py",
    "tracking",
    "utils",
    "video",
)
"""The modules and subpackages whose code can change what is built. Every cache key hashes them."""
BUILD_LIBRARIES = (
    "av",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxscript",
    "opencv-python-headless",
    "tensorrt",
    "tokenizers",
    "torch",
    "transformers",
)
"""The distributions whose version can do the same."""

log = logging.getLogger(__name__)


def load_or_build_base_model(model_spec: ModelSpec) -> Model:
    """Return the untrained model (version 0) for `model_spec`, building it on first use.

    With X-CLIP and the causal family, it recognises the actions zero-shot.

    Raises:
        ModelError: The backbone cannot be found or used, or the build fails.
    """
    backbone_directory = locate_checkpoint(model_spec.backbone)
    file_fingerprints = [get_file_fingerprint(backbone_directory / name) for name in CHECKPOINT_FILENAMES]
    entry_directory = _get_entry_directory(
        BASE_MODEL_KIND, model_spec.compute_fingerprint(), file_fingerprints
    )
    with _use_entry(entry_directory):
        if not entry_directory.exists():
            log.info("Building the untrained model. This is done once.")
            _run_build_worker(BASE_MODEL_KIND, entry_directory, model_spec.model_dump_json())
    model = Model.load(entry_directory)
    warn_if_noncommercial(model.manifest.backbone)
    return model


def ensure_graph_built(model: Model, precision: Precision, framing: Framing = "frame") -> Path:
    """Return the directory of the ONNX graph for `model` in `precision`, building it on first use.

    Each `framing` has its own input size. The same graph runs every model that has the same
    compatibility hash and adapter tensor names.

    Raises:
        ModelError: The build fails.
    """
    entry_directory = _get_entry_directory(
        precision,
        model.manifest.compatibility_hash,
        sorted(model.adapter_tensors),
        model.manifest.preprocessing.get_size(framing),
        cpu.has_int8_saturation(),
    )
    with _use_entry(entry_directory):
        if not entry_directory.exists():
            log.info("Building the %s ONNX graph. This is done once.", precision)
            with tempfile.TemporaryDirectory() as temporary_directory:
                model_directory = Path(temporary_directory, "model")
                model.save(model_directory)
                _run_build_worker(precision, entry_directory, str(model_directory), framing)
    return entry_directory


def ensure_detector_built(source: str, precision: Precision) -> Path:
    """Return the directory of the ONNX graph of the person detector `source`, building it on first use.

    Raises:
        ModelError: The checkpoint cannot be found or used, or the build fails.
    """
    directory = locate_checkpoint(source, "detector")
    file_fingerprints = [get_file_fingerprint(directory / name) for name in CHECKPOINT_FILENAMES]
    entry_directory = _get_entry_directory(
        DETECTOR_KIND, precision, file_fingerprints, cpu.has_int8_saturation()
    )
    with _use_entry(entry_directory):
        if not entry_directory.exists():
            log.info("Building the person detector's %s ONNX graph. This is done once.", precision)
            _run_build_worker(DETECTOR_KIND, entry_directory, str(directory), precision)
    return entry_directory


def get_cache_directory() -> Path:
    """Return the root of the cache: `$CEFHRI_CACHE`, or else `~/.cache/cefhri`."""
    return Path(os.environ.get("CEFHRI_CACHE") or Path.home() / ".cache" / "cefhri")


def list_source_files(root: Path, sources: Sequence[str]) -> list[Path]:
    """Return the Python files of `sources`, each of which is a file or a directory under `root`.

    Raises:
        RuntimeError: A source has no Python file. Ignoring it would let stale builds be reused.
    """
    source_files: list[Path] = []
    for source in sources:
        path = root / source
        matches = [path] if path.is_file() else sorted(path.rglob("*.py"))
        if not matches:
            raise RuntimeError(f"The build source {path} matches no Python file. Update BUILD_SOURCES.")
        source_files += matches
    return source_files


def compute_code_digest(*other_source_files: Path) -> str:
    """Return an 8-digit hash of the code that builds graphs and computes features, for a cache key."""
    versions = [
        (name, distribution.version)
        for name in BUILD_LIBRARIES
        for distribution in importlib.metadata.distributions(name=name)
    ]
    digest = hashlib.sha256(repr(sorted(set(versions))).encode())
    for path in (*list_source_files(PACKAGE_DIRECTORY, BUILD_SOURCES), *other_source_files):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


def _get_entry_directory(kind: str, *build_inputs: object) -> Path:
    """Return the cache entry whose name hashes the `repr` of `build_inputs`, and the code that builds it."""
    input_digest = hashlib.sha256(repr(build_inputs).encode()).hexdigest()[:16]
    return get_cache_directory() / f"{kind}-{input_digest}-{compute_code_digest()}"


@contextmanager
def _use_entry(entry_directory: Path) -> Iterator[None]:
    """Free the space of unused entries, lock `entry_directory` for its build, and record its use."""
    with lock_entry(entry_directory):
        delete_unused_entries(entry_directory)
        yield
        os.utime(entry_directory)


def _run_build_worker(kind: str, output_directory: Path, worker_input: str, variant: str = "") -> None:
    """Build one cache entry in a child process, which reads `worker_input` from its stdin."""
    command = [sys.executable, "-m", "edge_models.export.build_worker", kind, str(output_directory), variant]
    worker = subprocess.run(command, input=worker_input, capture_output=True, encoding="utf-8", check=False)
    # The worker of a process that was killed may have finished the same entry first.
    if output_directory.exists():
        return
    last_line = worker.stderr.strip().rpartition("\n")[2]
    if worker.returncode == EXPECTED_ERROR_STATUS:
        raise ModelError(last_line)
    if worker.returncode:
        cause = f"signal {-worker.returncode}" if worker.returncode < 0 else last_line
        raise ModelError(
            f"Building {output_directory.name} failed ({cause}).",
            hint="Check that the backbone's files are complete, and that there is enough free memory.",
        )
