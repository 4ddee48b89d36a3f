"""The commands `cefhri describe` and `cefhri ask`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.data import FrameRateOption, RegionOption, TopicOption
from cefhri.cli.options import AsJson, ConfigFile, GroundingModel
from cefhri.cli.output import print_result
from cefhri.config.grounding_defaults import DEFAULT_FRAME_INTERVAL_S, DEFAULT_MODEL_DIRECTORY

if TYPE_CHECKING:
    from cefhri.config.cell import CellConfig
    from edge_models.video.source import VideoSource

_SourceArgument = Annotated[Path, typer.Argument(metavar="IMAGE_OR_VIDEO", exists=True)]
_IntervalOption = Annotated[
    float, typer.Option("--every", min=0.01, help="Seconds between a video's frames.")
]


def describe_images(
    path: _SourceArgument,
    model_directory: GroundingModel = DEFAULT_MODEL_DIRECTORY,
    interval_s: _IntervalOption = DEFAULT_FRAME_INTERVAL_S,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Caption an image, or frames of a video, with a model from `cefhri grounding train`."""
    from cefhri.grounding.predictor import GroundingPredictor

    cell_config, source = _resolve_source(path, config_path, region, topic, frame_rate_hz)
    predictor = GroundingPredictor(model_directory, "captions", cell_config)
    for result in predictor.caption_source(source, interval_s):
        print_result(as_json, result._asdict(), _format_time_prefix(path, result.time_s) + result.caption)


def ask_question(
    path: _SourceArgument,
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    model_directory: GroundingModel = DEFAULT_MODEL_DIRECTORY,
    interval_s: _IntervalOption = DEFAULT_FRAME_INTERVAL_S,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question about an image, or frames of a video, with a model from `cefhri grounding train`."""
    from cefhri.grounding.predictor import GroundingPredictor

    cell_config, source = _resolve_source(path, config_path, region, topic, frame_rate_hz)
    predictor = GroundingPredictor(model_directory, "questions", cell_config)
    for result in predictor.answer_about_source(source, question, interval_s):
        text = f"{_format_time_prefix(path, result.time_s)}{result.score:4.0%}  {result.answer}"
        print_result(as_json, result._asdict(), text)


def _resolve_source(
    path: Path, config_path: Path | None, region: str | None, topic: str | None, frame_rate_hz: float | None
) -> tuple["CellConfig", "VideoSource"]:
    """Load the config; return its cell section, and the source that the command's options describe."""
    from cefhri.config.settings import load_config
    from cefhri.datasets import resolve_read_options
    from edge_models.video.source import VideoSource

    cell_config = load_config(config_path).cell
    read_options = resolve_read_options(cell_config, region=region, topic=topic, frame_rate_hz=frame_rate_hz)
    return cell_config, VideoSource(path, None, read_options)


def _format_time_prefix(path: Path, time_s: float) -> str:
    """Return the time column of an output line, which is empty if `path` is an image file."""
    from edge_models.video.source import is_image_file

    return "" if is_image_file(path) else f"{time_s:8.2f} s  "
