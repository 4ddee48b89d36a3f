"""The `doctor` command."""

import json

from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.federation.credentials import initialize_plant


def test_doctor_fails_if_the_coordinator_is_not_running(config, config_path):
    initialize_plant(config, ["press"])
    result = CliRunner().invoke(app, ["doctor", "--json"], env={"CEFHRI_CONFIG": str(config_path)})
    assert result.exit_code == 1
    assert [finding for finding in json.loads(result.stdout)["findings"] if finding["level"] == "fail"] == [
        {
            "check": "broker",
            "level": "fail",
            "text": "The coordinator is not running.",
            "fix": "Start `cefhri coordinator`.",
        }
    ]
