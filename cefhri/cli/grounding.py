"""The commands of `cefhri grounding`: train, coordinate, join and evaluate."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.progress import TaskID

from cefhri.cli.options import AsJson, Backbone, CellName, ConfigFile, GroundingModel
from cefhri.cli.output import create_progress_bar, print_result, report_skipped, track_progress
from cefhri.config.grounding_defaults import (
    ATTENTION_HEAD_COUNT,
    DEFAULT_BATCHES_PER_TURN,
    DEFAULT_METHOD,
    DEFAULT_MODEL_DIRECTORY,
    DEFAULT_MODULES,
    DEFAULT_ROUND_COUNT,
    DEFAULT_SEED,
    DEFAULT_WIDTH,
    MAX_SEED,
    MAX_WIDTH,
    AimNetModules,
    FederationMethod,
)

if TYPE_CHECKING:
    from cefhri.grounding.experiment import ClientResult
    from cefhri.grounding.federation.trainer import GroundingTrainer
    from cefhri.grounding.schema import AimNetConfig
    from fl_coordinator.server.plan import TrainingPlan

app = typer.Typer(help="Train and score models for captions and questions.", no_args_is_help=True)

_FORMATS_HELP = "COCO's captions, VQA's questions, a Flickr8k or DAQUAR directory, or a CSV."
_DataArgument = Annotated[Path, typer.Argument(help=_FORMATS_HELP, metavar="DATA", exists=True)]
_OutputOption = Annotated[Path, typer.Option("--out", help="Gets a model for each dataset.", metavar="DIR")]
_ImagesOption = Annotated[
    Path | None, typer.Option("--images", help="Where the images are, if not near DATA.", metavar="DIR")
]
_CacheOption = Annotated[
    Path | None, typer.Option("--cache", help="Keep the images' features here.", metavar="DIR")
]
_ModulesOption = Annotated[AimNetModules, typer.Option("--modules", help="Of aimNet; none is the baseline.")]
_WidthOption = Annotated[
    int,
    typer.Option(
        "--width",
        min=ATTENTION_HEAD_COUNT,
        max=MAX_WIDTH,
        help=f"Of features and embeddings; a multiple of {ATTENTION_HEAD_COUNT}.",
    ),
]
_SeedOption = Annotated[int, typer.Option("--seed", min=0, max=MAX_SEED)]
_MethodOption = Annotated[
    FederationMethod, typer.Option("--method", help="Average the clients, or take turns.")
]
_RoundsOption = Annotated[
    int | None, typer.Option("--rounds", min=1, max=500, help="Passes over each client's images.")
]
_TurnOption = Annotated[
    int | None, typer.Option("--turn", min=1, help="Batches in a turn, with --method turns.", metavar="K")
]


@app.command("train")
def run_train(
    sources: Annotated[
        list[Path], typer.Argument(help=f"A client each. {_FORMATS_HELP}", metavar="DATA...", exists=True)
    ],
    output_directory: _OutputOption = DEFAULT_MODEL_DIRECTORY,
    method: _MethodOption = DEFAULT_METHOD,
    round_count: _RoundsOption = None,
    batches_per_turn: _TurnOption = None,
    modules: _ModulesOption = DEFAULT_MODULES,
    width: _WidthOption = DEFAULT_WIDTH,
    seed: _SeedOption = DEFAULT_SEED,
    backbone: Backbone = None,
    image_directory: _ImagesOption = None,
    cache_directory: _CacheOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Train on this machine, alone or federated. After an interrupt, the same command resumes."""
    from cefhri.config.settings import load_config

    plan = _parse_plan(len(sources), method, round_count, batches_per_turn)
    aimnet_config = _parse_aimnet_config(modules, width, seed)
    config = load_config(config_path).with_overrides(model={"backbone": backbone})
    # The progress bars replace the log lines about rounds.
    for logger_name in ("fl_coordinator", "cefhri.federation.model_updater"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)

    # Imported last, so that an invalid argument is reported without waiting for PyTorch.
    from cefhri.grounding.experiment import ExperimentOptions, train_models

    options = ExperimentOptions(
        output_directory, aimnet_config, image_directory, cache_directory, track_progress, _show_progress
    )
    result = train_models(sources, plan, config, options)
    _print_clients(result.clients, as_json, setting=result.setting, upload_bytes=result.upload_bytes)


@app.command("coordinate")
def run_coordinate(
    client_count: Annotated[int, typer.Option("--clients", min=1, help="How many to wait for.")],
    method: _MethodOption = DEFAULT_METHOD,
    round_count: _RoundsOption = None,
    batches_per_turn: _TurnOption = None,
    config_path: ConfigFile = None,
) -> None:
    """Coordinate one training of clients that `join` from their own machines."""
    from cefhri.config.settings import load_config
    from cefhri.grounding.federation.coordinator import run_coordinator

    config = load_config(config_path)
    report = run_coordinator(config, _parse_plan(client_count, method, round_count, batches_per_turn))
    print(f"{', '.join(report.contributors)} have their models.")


@app.command("join")
def run_join(
    source: _DataArgument,
    output_directory: _OutputOption = DEFAULT_MODEL_DIRECTORY,
    modules: _ModulesOption = DEFAULT_MODULES,
    width: _WidthOption = DEFAULT_WIDTH,
    seed: _SeedOption = DEFAULT_SEED,
    image_directory: _ImagesOption = None,
    cache_directory: _CacheOption = None,
    cell: CellName = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Train as an enrolled client of `coordinate`. Only the shared modules leave this machine."""
    from cefhri.config.settings import load_config

    config = load_config(config_path)
    aimnet_config = _parse_aimnet_config(modules, width, seed)

    # Imported last, so that an invalid argument is reported without waiting for PyTorch.
    from cefhri.grounding.experiment import ExperimentOptions, join_training

    options = ExperimentOptions(
        output_directory, aimnet_config, image_directory, cache_directory, track_progress, _show_progress
    )
    _print_clients([join_training(source, cell, config, options)], as_json)


@app.command("evaluate")
def run_evaluate(
    source: _DataArgument,
    model_directory: GroundingModel = DEFAULT_MODEL_DIRECTORY,
    subset: Annotated[
        Literal["train", "dev", "test"] | None,
        typer.Option("--subset", help="Of data that lists them, in place of test."),
    ] = None,
    image_directory: _ImagesOption = None,
    cache_directory: _CacheOption = None,
    config_path: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Score captions by BLEU-4 and CIDEr, or answers by VQA accuracy."""
    from cefhri.config.settings import load_config
    from cefhri.grounding.evaluation import EmptySubsetError, evaluate_model

    try:
        result = evaluate_model(
            source,
            model_directory,
            load_config(config_path),
            subset=subset,
            image_directory=image_directory,
            cache_directory=cache_directory,
            track_progress=track_progress,
        )
    except EmptySubsetError as error:
        report_skipped(error.skipped)
        raise
    fields = {**result.metrics, "pictures": result.image_count, "skipped": report_skipped(result.skipped)}
    print_result(as_json, fields, _format_metrics(result.metrics, result.image_count))


def _parse_plan(
    client_count: int, method: FederationMethod, round_count: int | None, batches_per_turn: int | None
) -> "TrainingPlan":
    """Return the plan for `--method`, `--rounds` and `--turn`, with the defaults for those not given."""
    from cefhri.grounding.federation.plan import create_plan
    from edge_models.errors import InvalidArgumentError

    if batches_per_turn and method != "turns":
        raise InvalidArgumentError("--turn is only for --method turns.", hint="Give both, or neither.")
    return create_plan(
        client_count, method, round_count or DEFAULT_ROUND_COUNT, batches_per_turn or DEFAULT_BATCHES_PER_TURN
    )


def _parse_aimnet_config(modules: AimNetModules, width: int, seed: int) -> "AimNetConfig":
    """Validate `--modules`, `--width` and `--seed`, and return them as a config."""
    from cefhri.config.yaml_file import validate_settings
    from cefhri.grounding.schema import AimNetConfig

    settings = {"modules": modules, "width": width, "seed": seed}
    return validate_settings(AimNetConfig, settings, "The command line")


@contextmanager
def _show_progress(trainers: Sequence["GroundingTrainer"]) -> Iterator[None]:
    """Show a progress bar for each trainer while the context is open."""
    with create_progress_bar() as progress:

        def update_bar(task_id: TaskID, fraction: float) -> None:
            progress.update(task_id, completed=fraction)

        for trainer in trainers:
            task_id = progress.add_task(f"Training {trainer.model_directory.name}", total=1)
            trainer.on_progress = functools.partial(update_bar, task_id)
        yield


def _print_clients(clients: Sequence["ClientResult"], as_json: bool, **extra_fields: Any) -> None:
    """Print each client's model and metrics, and the skipped images. `extra_fields` appear only in JSON."""
    skipped_fields = report_skipped(file for client in clients for file in client.skipped)
    client_fields = [
        {
            "model": str(client.model_directory),
            "task": client.task,
            "trained_on": client.training_image_count,
            "pictures": client.test_image_count,
            **client.metrics,
        }
        for client in clients
    ]
    lines = [
        f"{client.model_directory} is a model for {client.task}. "
        + _format_metrics(client.metrics, client.test_image_count)
        for client in clients
    ]
    fields = {**extra_fields, "clients": client_fields, "skipped": skipped_fields}
    print_result(as_json, fields, "\n".join(lines))


def _format_metrics(metrics: dict[str, float], image_count: int) -> str:
    """Return `metrics` as a sentence or, if there are none, how to get them."""
    if "cider" in metrics:
        return f"BLEU-4 {metrics['bleu4']:.3f} and CIDEr {metrics['cider']:.3f} on {image_count} images."
    if "accuracy" in metrics:
        return f"Accuracy {metrics['accuracy']:.1%} on {image_count} images."
    return "To score it, run `cefhri grounding evaluate` on other images."
