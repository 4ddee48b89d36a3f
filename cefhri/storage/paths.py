"""The layout of a cell's directory. Each constant is relative to that directory."""

from pathlib import Path

CLIP_DATABASE = "clips.db"
VIDEO_DIRECTORY = "clips"
FEATURE_CACHE_DIRECTORY = "cache"
CREDENTIALS_DIRECTORY = "identity"
MODEL_DIRECTORY = "models"
PERSONALIZED_MODEL_DIRECTORY = "heads"
TOMBSTONE_FILE = "deleted.txt"
# Only formats 1 and 2 have this file.
TRAINED_CLIPS_RECORD = "learnt.json"
DISCLOSED_CLIPS_RECORD = "summed.json"
RUN_LABELS_RECORD = "night.json"
QUARANTINE_TIMES_RECORD = "quarantine.json"
DOWNLOAD_DIRECTORY = "transfers/in"
OUTBOX_FILE = "transfers/out"
RESIDUAL_FILE = "unsent.safetensors"


def get_video_path(cell_directory: Path, clip_id: int) -> Path:
    """Return the path of a clip's MP4 file."""
    return cell_directory / VIDEO_DIRECTORY / f"{clip_id:08d}.mp4"


def get_feature_cache_path(cell_directory: Path, clip_id: int) -> Path:
    """Return the path of a clip's cached features."""
    return cell_directory / FEATURE_CACHE_DIRECTORY / f"{clip_id:08d}.npy"


def list_video_files(cell_directory: Path) -> list[Path]:
    """Return the MP4 files on disk, whether or not the database lists them."""
    return list(cell_directory.glob(f"{VIDEO_DIRECTORY}/*.mp4"))


def has_clip_data(cell_directory: Path) -> bool:
    """Return whether the directory has files that are only written once its clip database exists."""
    names = (TOMBSTONE_FILE, TRAINED_CLIPS_RECORD, DISCLOSED_CLIPS_RECORD)
    return any((cell_directory / name).exists() for name in names) or bool(list_video_files(cell_directory))


def list_feature_cache_files(cell_directory: Path) -> list[Path]:
    """Return the cached feature files on disk, whether or not the database lists them."""
    return list(cell_directory.glob(f"{FEATURE_CACHE_DIRECTORY}/*.npy"))
