"""The `cefhri recognize` command."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.data import FrameRateOption, RegionOption, TopicOption
from cefhri.cli.options import AsJson, ConfigFile
from cefhri.cli.output import create_progress_bar, print_result

if TYPE_CHECKING:
    from cefhri.recognition.recognizer import FramePrediction


def run_recognize(
    video_path: Annotated[Path, typer.Argument(metavar="VIDEO")],
    model_directory: Annotated[
        Path | None, typer.Option("--model", help="A model directory.", metavar="DIR")
    ] = None,
    labels: Annotated[str | None, typer.Option(help="Names to recognise without training: a,b,c.")] = None,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Print a decision for each sampled frame of a video, a bag or a directory of frames.

    With neither --model nor --labels, the config's actions are recognised by name.
    """
    from cefhri.recognition.video_recognition import recognize_video
    from edge_models.video.decoding import get_duration_s

    predictions = recognize_video(
        video_path,
        config_path,
        model_directory=model_directory,
        labels=None if labels is None else labels.split(","),
        region=region,
        topic=topic,
        frame_rate_hz=frame_rate_hz,
    )
    with create_progress_bar() as progress_bar:
        task_id = progress_bar.add_task("Recognising", total=get_duration_s(video_path))
        for prediction in predictions:
            _print_prediction(prediction, as_json=as_json)
            progress_bar.update(task_id, completed=prediction.time_s)
        progress_bar.update(task_id, total=1, completed=1)


def _print_prediction(prediction: "FramePrediction", *, as_json: bool) -> None:
    """Print `prediction` as one line."""
    fields = {
        "time_s": round(prediction.time_s, 3),
        "label": prediction.label,
        "score": prediction.score,
        "scores": prediction.scores,
        "people": [asdict(person) for person in prediction.people],
    }
    line = f"{prediction.time_s:8.2f} s  {prediction.score:4.0%}  {prediction.label}"
    if len(prediction.people) > 1:
        line += (
            f"  ({', '.join(f'person {person.track_id}: {person.label}' for person in prediction.people)})"
        )
    print_result(as_json, fields, line)
