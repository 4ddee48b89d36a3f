"""Resolving the options for reading videos, and loading a training and a validation set together."""

import logging
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

from cefhri.config.cell import CameraConfig, CellConfig
from edge_models.datasets import Dataset, DatasetOptions, load_dataset
from edge_models.datasets.overlap import find_overlapping_clips
from edge_models.errors import DatasetError, InvalidArgumentError
from edge_models.roi import FULL_FRAME, Region, parse_region
from edge_models.schema import normalize_label
from edge_models.tracking.options import TrackingOptions
from edge_models.video.source import MAX_FRAME_RATE_HZ, MIN_FRAME_RATE_HZ, ReadOptions

log = logging.getLogger(__name__)


def resolve_read_options(
    cell_config: CellConfig,
    *,
    region: str | Sequence[float] | None = None,
    topic: str | None = None,
    frame_rate_hz: float | None = None,
    model_region: Region = FULL_FRAME,
) -> ReadOptions:
    """Combine the caller's arguments with the config into the options for reading a video.

    Args:
        cell_config: Supplies the cameras' regions, zones and masks.
        region: A camera's name, a named region, or four fractions. It takes precedence over the config.
        topic: The image topic, for bags that have several.
        frame_rate_hz: The frame rate of directories of frames and of bare streams.
        model_region: The region that the model was trained on. It applies if neither `region` nor the config
            gives one.

    Raises:
        InvalidArgumentError: `region` or `frame_rate_hz` is invalid, or `region` is missing although the
            cameras have different regions.
    """
    if frame_rate_hz is not None:
        _validate_frame_rate(frame_rate_hz)
    resolved_region = _resolve_region(cell_config, region, model_region)
    return ReadOptions(resolved_region, topic, frame_rate_hz, _resolve_tracking_options(cell_config, region))


def load_train_and_val(train_path: Path, val_path: Path, options: DatasetOptions) -> tuple[Dataset, Dataset]:
    """Load a training and a validation set, and log a warning if they share any video.

    Raises:
        DatasetError: Either cannot be loaded, or they have no action in common.
    """
    train = load_dataset(train_path, options, "train")
    val = load_dataset(val_path, options, "val")
    train_labels = {normalize_label(video.label) for video in train.videos}
    val_labels = {normalize_label(video.label) for video in val.videos}
    if train_labels.isdisjoint(val_labels):
        raise DatasetError(
            f"--train has actions such as {min(train_labels)!r} and --val such as {min(val_labels)!r}, "
            "and none is in both.",
            hint="Use the same action names in both.",
        )
    if overlaps := find_overlapping_clips(train.videos, val.videos):
        _, val_video = overlaps[0]
        log.warning(
            "%d clips of --val are in --train too, such as %s. The accuracy will be too high.",
            len(overlaps),
            val_video.source,
        )
    return train, val


def _validate_frame_rate(frame_rate_hz: object) -> None:
    """Raise `InvalidArgumentError` unless `frame_rate_hz` is a number in the supported range."""
    if not (
        isinstance(frame_rate_hz, Real) and MIN_FRAME_RATE_HZ <= float(frame_rate_hz) <= MAX_FRAME_RATE_HZ
    ):
        raise InvalidArgumentError(
            f"--frame-rate must be from {MIN_FRAME_RATE_HZ} to {MAX_FRAME_RATE_HZ}, not {frame_rate_hz!r}."
        )


def _resolve_tracking_options(
    cell_config: CellConfig, region: str | Sequence[float] | None
) -> TrackingOptions:
    """Return the options of the camera that `region` names, or else those that all cameras share.

    If the cameras differ and `region` is no camera's name, the cell's own settings apply.
    """
    options = {
        camera.name: cell_config.get_tracking_options(camera) for camera in cell_config.effective_cameras
    }
    if isinstance(region, str) and region in options:
        return options[region]
    distinct_options = set(options.values())
    if len(distinct_options) == 1:
        return distinct_options.pop()
    if not region:
        raise InvalidArgumentError(
            "The cameras have different zones, masks or framing.",
            hint=f"Give --region one of: {', '.join(options)}.",
        )
    return cell_config.get_tracking_options(CameraConfig.model_construct(name=""))


def _resolve_region(
    cell_config: CellConfig, requested: str | Sequence[float] | None, model_region: Region
) -> Region:
    """Return the `requested` region, or else the one that all cameras share, or else `model_region`."""
    camera_regions = {camera.name: cell_config.get_region(camera) for camera in cell_config.effective_cameras}
    if requested:
        if isinstance(requested, str) and requested in camera_regions:
            return camera_regions[requested]
        try:
            return parse_region(requested)
        except ValueError as error:
            raise InvalidArgumentError(f"--region {error}, not {str(requested)[:40]!r}.") from error
    distinct_regions = set(camera_regions.values())
    if len(distinct_regions) > 1:
        raise InvalidArgumentError(
            "The cameras have different regions.",
            hint=f"Give --region one of: {', '.join(camera_regions)}, whole.",
        )
    configured_region = distinct_regions.pop()
    if configured_region == FULL_FRAME and model_region != FULL_FRAME:
        return model_region
    return configured_region
