"""Running the `cefhri` command from tests."""

import json
import subprocess
import sys

from typer.testing import CliRunner

from cefhri.cli import app

COMMAND_TIMEOUT_S = 550


def run_cli(*arguments):
    """Run `cefhri` in a child process, and return its `CompletedProcess` with the output as text."""
    command = [sys.executable, "-m", "cefhri", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=COMMAND_TIMEOUT_S
    )


def run_cli_json(*arguments):
    """Run `cefhri --json` in a child process, assert success, and return the last line's JSON."""
    result = run_cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def invoke_cli_json(*arguments):
    """Run `cefhri --json` in this process, assert success, and return every line's JSON.

    This saves the seconds that a child process spends importing PyTorch. Exceptions propagate.
    """
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]
