"""The `cell` section of plant.yaml. docs/configuration.md describes each key."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from cefhri.active_learning.query_strategies import QueryStrategy
from cefhri.config.plant import CellPageConfig
from cefhri.config.yaml_file import resolve_checkpoint_source, resolve_config_path
from edge_models.roi import FULL_FRAME, Region, parse_region
from edge_models.schema import FrozenModel, RuntimeConfig
from edge_models.tracking.options import DEFAULT_DETECTOR, DEFAULT_MAX_PEOPLE, FramingSetting, TrackingOptions
from edge_models.tracking.zones import Polygon, Zone, ZoneMap, parse_polygon

MAX_CAMERAS = 32
MAX_PEOPLE = 16
MAX_AREAS = 32
MAX_BUFFER_MB = 1_000_000_000
MAX_RETENTION_DAYS = 1_000_000
_MAX_CAMERA_NAME_LENGTH = 64
_MAX_TOPIC_LENGTH = 200
# FFmpeg's name for each of the format codes that `v4l2-ctl --list-formats` prints.
_PIXEL_FORMATS_BY_CODE = {
    "MJPG": "mjpeg",
    "H264": "h264",
    "YUYV": "yuyv422",
    "UYVY": "uyvy422",
    "NV12": "nv12",
    "YU12": "yuv420p",
    "RGB3": "rgb24",
    "BGR3": "bgr24",
    "GREY": "gray",
}
_ROS_TOKEN_PATTERN = r"[A-Za-z][A-Za-z0-9_]*"
_ROS_TOPIC_PATTERN = rf"(/?_?{_ROS_TOKEN_PATTERN})(/_?{_ROS_TOKEN_PATTERN})*"


def _validate_topic(topic: str) -> str:
    """Require a valid ROS topic name, absolute or relative."""
    if len(topic) > _MAX_TOPIC_LENGTH or not re.fullmatch(_ROS_TOPIC_PATTERN, topic):
        raise ValueError("must be a ROS topic name, such as /camera/image_raw")
    return topic


_OptionalRegion = Annotated[Region, BeforeValidator(parse_region)] | None
_OptionalTopic = Annotated[str, AfterValidator(_validate_topic)] | None
_Area = Annotated[Polygon, BeforeValidator(parse_polygon)]
_ZoneName = Annotated[str, Field(min_length=1, max_length=_MAX_CAMERA_NAME_LENGTH)]
_Zones = Annotated[dict[_ZoneName, _Area], Field(max_length=MAX_AREAS)]
_Masks = Annotated[tuple[_Area, ...], Field(max_length=MAX_AREAS)]


class CaptureConfig(FrozenModel):
    """The `capture` section of the cell or of a camera: how the camera node opens its source."""

    size: str | None = None
    frame_rate: float | None = Field(None, ge=1, le=1000)
    format: str | None = None
    certificate: Path | None = None
    timeout_s: float = Field(10, ge=1, le=600)

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: str | None) -> str | None:
        """Require `<width>x<height>`, each from 1 to 9999."""
        if size is not None and not re.fullmatch(r"[1-9][0-9]{0,3}x[1-9][0-9]{0,3}", size):
            raise ValueError("must be a width and a height of up to 9999, such as 1280x720")
        return size

    @field_validator("format")
    @classmethod
    def _resolve_format(cls, name: str | None) -> str | None:
        """Convert a V4L2 format code to FFmpeg's name, and require one that FFmpeg can capture."""
        if name is None or name.lower() in _PIXEL_FORMATS_BY_CODE.values():
            return name and name.lower()
        if name.upper() not in _PIXEL_FORMATS_BY_CODE:
            raise ValueError(f"must be one of {', '.join(_PIXEL_FORMATS_BY_CODE)}")
        return _PIXEL_FORMATS_BY_CODE[name.upper()]

    @field_validator("certificate")
    @classmethod
    def _resolve_certificate_path(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        """Make the path absolute."""
        return path and resolve_config_path(path, info)


class CameraConfig(FrozenModel):
    """An entry of `cell.cameras`."""

    name: str
    image_topic: _OptionalTopic = None
    region: _OptionalRegion = None
    framing: FramingSetting | None = None
    zones: _Zones | None = None
    masks: _Masks | None = None
    capture: CaptureConfig = CaptureConfig()
    detections_topic: _OptionalTopic = None

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        """Require a single ROS name token, because the name becomes a topic namespace."""
        if not re.fullmatch(_ROS_TOKEN_PATTERN, name) or len(name) > _MAX_CAMERA_NAME_LENGTH:
            raise ValueError(
                "must start with a letter and hold only letters, digits and _, "
                f"up to {_MAX_CAMERA_NAME_LENGTH} in all"
            )
        return name

    @property
    def topic(self) -> str:
        """The image topic to subscribe to: `image_topic`, or else `<name>/image`."""
        return self.image_topic or self.qualify_name("image")

    def qualify_name(self, name: str) -> str:
        """Return the name of this camera's topic or service `name`, relative to the cell's namespace."""
        return f"{self.name}/{name}" if self.name else name


class CellConfig(RuntimeConfig):
    """The `cell` section: cameras, clip storage, labelling and the inference runtime."""

    cameras: tuple[CameraConfig, ...] = Field((), max_length=MAX_CAMERAS)
    region: _OptionalRegion = None
    framing: FramingSetting = "auto"
    zones: _Zones = Field(default_factory=dict)
    masks: _Masks = ()
    capture: CaptureConfig = CaptureConfig()
    max_people: int = Field(DEFAULT_MAX_PEOPLE, ge=1, le=MAX_PEOPLE)
    detector: str = Field(DEFAULT_DETECTOR, min_length=1)
    detections_topic: _OptionalTopic = None
    buffer_mb: float = Field(10_000, gt=0, le=MAX_BUFFER_MB)
    keep_unlabelled_days: float | None = Field(7, gt=0, le=MAX_RETENTION_DAYS)
    keep_labelled_days: float | None = Field(None, gt=0, le=MAX_RETENTION_DAYS)
    record: bool = True
    strategy: QueryStrategy = "default"
    auto_label: bool = False
    page: CellPageConfig = CellPageConfig()
    mqtt_decisions: bool = False
    unknown_below: float | None = Field(None, ge=0, le=1)
    ros_network: Literal["localhost", "decisions", "subnet"] = "localhost"

    @field_validator("detector")
    @classmethod
    def _resolve_detector_path(cls, detector: str, info: ValidationInfo) -> str:
        """Make a local detector's path absolute."""
        return resolve_checkpoint_source(detector, info)

    @field_validator("detections_topic")
    @classmethod
    def _reject_shared_detections(cls, topic: str | None, info: ValidationInfo) -> str | None:
        """Require that one camera's boxes are not applied to another's frames."""
        if topic and len(info.data.get("cameras", ())) > 1:
            raise ValueError("must be set for each camera, since the cell has several")
        return topic

    @field_validator("cameras", mode="before")
    @classmethod
    def _expand_camera_names(cls, entries: Any) -> Any:
        """Expand each entry that is only a name into a mapping."""
        if not isinstance(entries, list):
            return entries
        return [{"name": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_validator("cameras")
    @classmethod
    def _reject_duplicate_cameras(cls, cameras: tuple[CameraConfig, ...]) -> tuple[CameraConfig, ...]:
        """Require that no two cameras have the same name or the same image topic."""
        names = [camera.name for camera in cameras]
        topics = [camera.topic for camera in cameras]
        for values in (names, topics):
            duplicates = [value for value in values if values.count(value) > 1]
            if duplicates:
                raise ValueError(f"must not hold {duplicates[0]!r} twice")
        return cameras

    @property
    def effective_cameras(self) -> tuple[CameraConfig, ...]:
        """The configured cameras, or one camera with an empty name if `cameras` is empty."""
        return self.cameras or (CameraConfig.model_construct(name=""),)

    def get_region(self, camera: CameraConfig) -> Region:
        """Return the region of interest of `camera`: its own, else the cell's, else the full frame."""
        return camera.region or self.region or FULL_FRAME

    def get_capture(self, camera: CameraConfig) -> CaptureConfig:
        """Return the cell's `capture` section, with the keys that `camera` sets replaced."""
        return self.capture.model_copy(update=camera.capture.model_dump(exclude_unset=True))

    def get_detections_topic(self, camera: CameraConfig) -> str | None:
        """Return the topic that has the boxes for `camera`, or None if the built-in detector finds them."""
        return camera.detections_topic or self.detections_topic

    def get_tracking_options(self, camera: CameraConfig) -> TrackingOptions:
        """Return how the people of `camera` are found. Its own settings replace the cell's."""
        zones = self.zones if camera.zones is None else camera.zones
        masks = self.masks if camera.masks is None else camera.masks
        zone_map = ZoneMap(tuple(map(Zone._make, zones.items())), masks)
        return TrackingOptions(camera.framing or self.framing, zone_map, self.max_people, self.detector)
