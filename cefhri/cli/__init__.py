"""The `cefhri` command.

Each subcommand imports its heavy dependencies when it runs, so a coordinator needs no PyTorch.
"""

import io
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from cefhri.cli import (
    ask,
    backup,
    bench,
    clips,
    coordinator,
    demo,
    distill,
    doctor,
    evaluate,
    grounding,
    inspect,
    labels,
    members,
    models,
    pack,
    pages,
    recognize,
    reproduce,
    rounds,
    simulate,
    status,
)
from cefhri.cli.output import ConsoleLogHandler, console
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.logs import set_log_handler
from edge_models.utils.allocator import configure_allocator

# The extra of the package that installs each optional module.
_EXTRA_BY_MODULE = {
    "apsw": "cell",
    "av": "cell",
    "cv2": "cell",
    "huggingface_hub": "cell",
    "onnx": "cell",
    "onnxruntime": "cell",
    "pycocoevalcap": "grounding",
    "tokenizers": "cell",
    "torch": "cell",
    "transformers": "cell",
}
# In the order of `cefhri --help`.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.start_demo,
    "recognize": recognize.run_recognize,
    "inspect": inspect.inspect_dataset,
    "evaluate": evaluate.run_evaluate,
    "simulate": simulate.run_simulation,
    "distill": distill.distill_backbone,
    "reproduce": reproduce.reproduce_paper_table,
    "bench": bench.run_bench,
    "describe": ask.describe_images,
    "ask": ask.ask_question,
    "init": members.init_plant,
    "enroll": members.enroll_member,
    "revoke": members.revoke_member,
    "acl": members.print_acl,
    "coordinator": coordinator.run_coordinator,
    "status": status.show_status,
    "doctor": doctor.run_doctor,
    "pack": pack.pack_models,
    "page": pages.serve_cell_page,
    "password": pages.set_page_password,
    "backup": backup.create_backup,
    "restore": backup.restore_backup,
}
_COMMAND_GROUPS = {
    "clips": clips.app,
    "labels": labels.app,
    "round": rounds.app,
    "models": models.app,
    "grounding": grounding.app,
}


def _print_version(is_requested: bool) -> None:
    """Print the package's version and exit, if `--version` was given."""
    if is_requested:
        from importlib.metadata import version

        print(f"cefhri {version('cefhri')}")
        raise typer.Exit


def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Declare the options that precede a subcommand. Their callbacks do the work."""


def _create_app() -> typer.Typer:
    """Create the Typer application and register every command."""
    application = typer.Typer(
        help="Action recognition for robot cells that improves overnight, with no video leaving a cell.",
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, command in _COMMANDS.items():
        application.command(name)(command)
    for name, group in _COMMAND_GROUPS.items():
        application.add_typer(group, name=name)
    return application


app = _create_app()


def main() -> None:
    """Run the command line. An expected error or a missing extra prints one line and exits with status 1."""
    configure_allocator()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name need not be valid UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    set_log_handler(ConsoleLogHandler())
    # A service manager's SIGTERM runs the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="cefhri")
    except EXPECTED_ERRORS as error:
        console.print(f"error: {format_error(error)}")
        sys.exit(1)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_BY_MODULE:
            raise
        extra = _EXTRA_BY_MODULE[error.name]
        console.print(f"error: This command needs {error.name}. Install cefhri with its `{extra}` extra.")
        sys.exit(1)
