"""The units' wait for the clock, with a script in place of timedatectl."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

UNIT_DIRECTORY = Path(__file__).parents[1] / "systemd"


def get_setting(unit_name, key):
    return " ".join(re.findall(rf"^{key}=(.*)", (UNIT_DIRECTORY / unit_name).read_text(), re.MULTILINE))


@pytest.mark.parametrize("unit_name", ["cefhri-cell@.service", "cefhri-coordinator@.service"])
def test_a_service_starts_after_the_bounded_wait(unit_name):
    assert "cefhri-clock.service" in get_setting(unit_name, "Wants")
    assert "cefhri-clock.service" in get_setting(unit_name, "After")
    assert "time-sync.target" not in get_setting(unit_name, "After")


@pytest.mark.parametrize(
    ("script", "timeout_s", "expected_status"),
    [
        ("if [ -e polled ]; then echo yes; touch synchronized; else echo no; touch polled; fi", 30, 0),
        ("echo no", 0.2, 124),
        ("exit 1", 30, 0),
    ],
    ids=["a late time server", "no time server", "no timedated"],
)
def test_the_wait_for_the_clock_ends(tmp_path, script, timeout_s, expected_status):
    (tmp_path / "timedatectl").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "timedatectl").chmod(0o755)
    executable, _, *arguments = shlex.split(get_setting("cefhri-clock.service", "ExecStart"))
    # With the prefix, systemd ignores the status.
    assert executable == "-timeout"
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(["timeout", str(timeout_s), *arguments], cwd=tmp_path, env=environment)
    assert result.returncode == expected_status
    assert (tmp_path / "synchronized").exists() == ("synchronized" in script)
