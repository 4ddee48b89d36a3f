"""Versions and packagings of Mosquitto, with a script in place of those that are not installed."""

import os
import shlex

import pytest

from fl_coordinator.errors import NetworkError
from fl_coordinator.transport import mosquitto_installation
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.mosquitto_installation import ACL_PLUGIN_FILENAME


@pytest.fixture
def install_mosquitto(tmp_path, monkeypatch):
    """A function that puts a script that prints a version first in PATH, and returns its prefix."""

    def install_script(version):
        executable = tmp_path / "usr" / "sbin" / "mosquitto"
        executable.parent.mkdir(parents=True)
        executable.write_text(f"#!/bin/sh\necho mosquitto version {version}\nexit 3")
        executable.chmod(0o755)
        monkeypatch.setenv("PATH", str(executable.parent), prepend=os.pathsep)
        return tmp_path / "usr"

    return install_script


@pytest.mark.parametrize("library_directory", ["lib", "lib64", "lib/aarch64-linux-gnu"])
@pytest.mark.parametrize(("version", "uses_plugin"), [("2.0.11", False), ("2.1.2", True), ("3.0.0", True)])
def test_the_acl_plugin_replaces_the_option(
    plant, install_mosquitto, library_directory, version, uses_plugin
):
    plugin_path = install_mosquitto(version) / library_directory / ACL_PLUGIN_FILENAME
    plugin_path.parent.mkdir(parents=True)
    plugin_path.touch()
    lines = MosquittoBroker(plant.authority, 1).format_config().splitlines()
    expected_lines = [f"plugin {plugin_path}", "plugin_opt_acl_file acl"] if uses_plugin else ["acl_file acl"]
    assert [line for line in lines if "acl_file" in line] == expected_lines


def test_version_2_needs_no_plugin(plant, install_mosquitto):
    install_mosquitto("2.1.2")
    assert "\nacl_file acl\n" in MosquittoBroker(plant.authority, 1).format_config()


def test_version_3_does_not_start_without_the_plugin(plant, config, install_mosquitto):
    install_mosquitto("3.0.0")
    with pytest.raises(NetworkError, match=ACL_PLUGIN_FILENAME):
        MosquittoBroker(plant.authority, config.broker.port).start()


@pytest.mark.parametrize("has_profile", [True, False])
def test_an_unreadable_config_names_the_apparmor_rule(plant, config, tmp_path, monkeypatch, has_profile):
    profile_path = tmp_path / "mosquitto"
    if has_profile:
        profile_path.touch()
    monkeypatch.setattr(mosquitto_installation, "APPARMOR_PROFILE_PATH", profile_path)
    broker = MosquittoBroker(plant.authority, config.broker.port)
    broker.reload_config()
    config_directory = config.coordinator_directory / "broker"
    # Mosquitto reports this as it does a denial by AppArmor.
    (config_directory / "mosquitto.conf").chmod(0)
    monkeypatch.setattr(broker, "reload_config", lambda: None)
    with pytest.raises(NetworkError, match="Unable to open config") as error_info, broker:
        pass
    broker.stop()
    assert (f'"{config_directory}/*" r,' in shlex.split(error_info.value.hint)) == has_profile
