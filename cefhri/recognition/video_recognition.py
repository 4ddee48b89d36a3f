"""The use case of `cefhri recognize`: creating a recognizer for one video, and running it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cefhri.config.cell import CellConfig
from cefhri.config.settings import load_config
from cefhri.datasets import resolve_read_options
from cefhri.recognition.recognizer import FramePrediction, Recognizer
from cefhri.recognition.validation import parse_labels
from edge_models.errors import InvalidArgumentError
from edge_models.schema import Array
from edge_models.utils.cpu import count_cores
from edge_models.video.reader import read_first_frame
from edge_models.video.source import VideoSource

# From 1080p on, decoding keeps a core busy, and an inference thread that shares it delays the others.
_DEDICATED_DECODER_MIN_PIXELS = 2_000_000


def recognize_video(
    video_path: Path,
    config_path: Path | None,
    *,
    model_directory: Path | None = None,
    labels: Sequence[str] | None = None,
    region: str | None = None,
    topic: str | None = None,
    frame_rate_hz: float | None = None,
) -> Iterator[FramePrediction]:
    """Create a recognizer whose thread count suits the video, and iterate over its predictions.

    With neither `model_directory` nor `labels`, the config's actions are recognised zero-shot. The errors are
    those of `Recognizer`.
    """
    config = load_config(config_path)
    # The labels and the video are checked before a backbone is downloaded for them.
    if labels is not None:
        if model_directory is not None:
            raise InvalidArgumentError(
                "A model has its own labels.", hint="Give --model or --labels, not both."
            )
        parse_labels(labels)
    read_options = resolve_read_options(config.cell, region=region, topic=topic, frame_rate_hz=frame_rate_hz)
    first_frame = read_first_frame(VideoSource(video_path, read_options=read_options))

    thread_count = _choose_thread_count(config.cell, first_frame)
    if model_directory is None:
        recognizer = Recognizer.from_labels(labels, config, region=region, threads=thread_count)
    else:
        recognizer = Recognizer.from_pretrained(model_directory, config, region=region, threads=thread_count)
    return recognizer.iter_video(video_path, topic=topic, frame_rate=frame_rate_hz)


def _choose_thread_count(cell_config: CellConfig, first_frame: Array) -> int:
    """Return the configured thread count. If that is automatic, leave a core for decoding large frames."""
    height, width = first_frame.shape[:2]
    if cell_config.threads == 0 and height * width > _DEDICATED_DECODER_MIN_PIXELS:
        return max(1, count_cores() - 1)
    return cell_config.threads
