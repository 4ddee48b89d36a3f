"""The `cefhri evaluate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cefhri.cli.data import (
    DataArgument,
    FrameRateOption,
    LabelColumnOption,
    RegionOption,
    TopicOption,
    VideosOption,
)
from cefhri.cli.decisions import format_decision_metrics
from cefhri.cli.options import AsJson, Backbone, ConfigFile
from cefhri.cli.output import print_result, report_skipped, track_progress

if TYPE_CHECKING:
    from edge_models.evaluation.results import EvaluationResult


def run_evaluate(
    data_path: DataArgument,
    model_directory: Annotated[Path, typer.Option("--model", help="A model directory.", metavar="DIR")],
    backbone: Backbone = None,
    region: RegionOption = None,
    topic: TopicOption = None,
    frame_rate_hz: FrameRateOption = None,
    video_directory: VideosOption = None,
    label_column: LabelColumnOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on labelled videos.

    For a model that was trained on a distilled backbone, --backbone names the full one to plug it into.
    """
    from cefhri.evaluation import evaluate

    result = evaluate(
        model_directory,
        data_path,
        backbone=backbone,
        region=region,
        topic=topic,
        frame_rate=frame_rate_hz,
        videos=video_directory,
        label_column=label_column,
        config=config_path,
        track_progress=track_progress,
    )
    _print_evaluation(result, as_json=as_json)


def _print_evaluation(result: "EvaluationResult", *, as_json: bool) -> None:
    """Print the skipped files to standard error, and the metrics to standard output."""
    skipped = report_skipped(result.skipped)
    correct_counts = result.correct_by_label
    by_label = {}
    lines = format_decision_metrics(result)
    for label, clip_count in result.total_by_label.items():
        by_label[label] = {"correct": correct_counts[label], "clips": clip_count}
        lines.append(f"{correct_counts[label]:5} of {clip_count:<5} {label}")
    lines.append(f"Accuracy {result.accuracy:.1%} on {result.clip_count} clips; {len(skipped)} skipped.")
    lines.append(f"Weighted {result.weighted_metrics}.")
    fields = {
        "decision_accuracy": result.decision_accuracy,
        "unknown_fraction": result.unknown_fraction,
        "decisions": result.decision_count,
        "segments": result.segments.to_dict() if result.segments else None,
        "accuracy": result.accuracy,
        "clips": result.clip_count,
        "skipped": skipped,
        "by_label": by_label,
        **result.weighted_metrics._asdict(),
    }
    print_result(as_json, fields, "\n".join(lines))
