"""Locating a checkpoint's files: a local directory, or a Hugging Face name that is downloaded once."""

import functools
import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache

from edge_models.errors import InvalidArgumentError, ModelError
from edge_models.utils.files import atomic_write

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
PREPROCESSOR_FILENAME = "preprocessor_config.json"
TOKENIZER_FILENAME = "tokenizer.json"
MODEL_CARD_FILENAME = "README.md"
CHECKPOINT_FILENAMES = (
    CONFIG_FILENAME,
    PREPROCESSOR_FILENAME,
    TOKENIZER_FILENAME,
    MODEL_CARD_FILENAME,
    WEIGHTS_FILENAME,
)
PACKED_BACKBONES_VARIABLE = "CEFHRI_BACKBONES"
"""The environment variable that names the output of `pack_checkpoint`. If set, nothing is downloaded."""

PINNED_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "microsoft/xclip-base-patch32": "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
}
"""The commit of each tested checkpoint, so that all cells get the same files whenever they download it."""

_HASH_CHUNK_BYTES = 1 << 20
_MAX_ETAG_TIMEOUT_S = 86_400


def locate_checkpoint(source: str, role: str = "backbone") -> Path:
    """Return the directory of `source`, an absolute path or a Hugging Face name, downloading it if needed.

    A name may end with `@` and a revision. `role` is the config key that names `source`, for error messages.

    Raises:
        ModelError: The download fails, or the config or the weights are missing.
    """
    directory = find_local_checkpoint(source, role) or _download_checkpoint(source, role)
    for filename in (CONFIG_FILENAME, WEIGHTS_FILENAME):
        if not (directory / filename).is_file():
            raise ModelError(
                f"The {role} {source} has no {filename}.",
                hint=f"It needs {CONFIG_FILENAME} and {WEIGHTS_FILENAME}.",
            )
    return directory


def find_local_checkpoint(source: str, role: str = "backbone") -> Path | None:
    """Return the directory of `source` without using the network, or None if it must be downloaded.

    Raises:
        ModelError: `$CEFHRI_BACKBONES` is set, and does not hold `source`.
    """
    if Path(source).is_absolute():
        return Path(source)
    if packed_root := os.environ.get(PACKED_BACKBONES_VARIABLE):
        directory = Path(packed_root, source).expanduser().absolute()
        if not directory.is_dir():
            raise ModelError(
                f"{PACKED_BACKBONES_VARIABLE} is {packed_root}, which does not hold the {role} {source}.",
                hint="On a machine with internet, run this version's `cefhri pack DIR` with the plant's "
                f"config, and copy the contents of DIR to {packed_root}.",
            )
        return directory
    # The hub client raises ValueError for an invalid name, which the download then reports.
    with suppress(ValueError):
        repository, revision = _split_revision(source)
        weights_path = try_to_load_from_cache(repository, WEIGHTS_FILENAME, revision=revision)
        # Other programs cache the weights without the model card and the files that are fetched with it.
        if isinstance(weights_path, str) and Path(weights_path).with_name(MODEL_CARD_FILENAME).exists():
            return Path(weights_path).parent
    return None


def pack_checkpoint(source: str, output_directory: Path, role: str = "backbone") -> Path:
    """Copy the checkpoint `source` to `output_directory / source` for offline use, and return that path.

    The copies are regular files, unlike the links of the hub's cache, so any disk or archive can hold them.

    Raises:
        InvalidArgumentError: `source` is a local directory.
        ModelError: The download fails, or the config or the weights are missing.
    """
    if Path(source).is_absolute():
        raise InvalidArgumentError(
            f"The {role} is the directory {source}, which needs no network.",
            hint="Copy it to the cells as it is.",
        )
    source_directory = locate_checkpoint(source, role)
    packed_directory = output_directory / source
    for filename in CHECKPOINT_FILENAMES:
        if (source_directory / filename).is_file():
            with atomic_write(packed_directory / filename) as temporary_path:
                shutil.copyfile(source_directory / filename, temporary_path)
    return packed_directory


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files, and raise `ModelError` if it is not a JSON object."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path} is damaged ({error}).", hint="Copy or download it again.") from error


@functools.cache
def compute_weights_sha256(directory: Path) -> str:
    """Return the SHA-256 of the weights file in `directory`. It is computed once in a process."""
    digest = hashlib.sha256()
    with (directory / WEIGHTS_FILENAME).open("rb") as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _split_revision(source: str) -> tuple[str, str | None]:
    """Return the repository and the revision of a Hugging Face name. None is the newest revision."""
    repository, _, revision = source.partition("@")
    return repository, revision or PINNED_REVISIONS.get(repository.lower())


@functools.cache
def _download_checkpoint(source: str, role: str) -> Path:
    """Download `source` to the hub's cache and return its directory. Offline, cached weights suffice."""
    # A timeout of weeks, which stands for none, overflows the poll() of the hub's HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_S)
    small_filenames = [filename for filename in CHECKPOINT_FILENAMES if filename != WEIGHTS_FILENAME]
    weights_path = None
    repository, revision = _split_revision(source)
    try:
        weights_path = try_to_load_from_cache(repository, WEIGHTS_FILENAME, revision=revision)
        snapshot_download(repository, revision=revision, allow_patterns=small_filenames)
        weights_path = hf_hub_download(repository, WEIGHTS_FILENAME, revision=revision)
    except Exception as error:  # The hub client does not wrap the errors of its HTTP library.
        if not isinstance(weights_path, str):
            raise ModelError(
                f"The {role} {source} could not be downloaded ({type(error).__name__}).",
                hint="Check the name and the network, copy it with `cefhri pack`, "
                f"or set `{role}` to a directory.",
            ) from error
    return Path(weights_path).parent
