"""Setting up and running a plant by its commands, with each machine in a directory of its own."""

import json
import subprocess
import sys
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from threading import Event, Thread

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from cefhri.cli import app
from cefhri.config.settings import load_config
from cefhri.errors import EXPECTED_ERRORS
from cefhri.federation.client import FederatedClient
from cefhri.federation.coordinator_service import open_authority
from cefhri.federation.credentials import ClientCredentials
from cefhri.storage.cell import open_clip_store
from cefhri.storage.holdout import HoldoutSplit
from dev_support.fake_plant import FakeTrainer
from dev_support.waiting import wait_until
from fl_coordinator.transport.broker import GLOBAL_SETTINGS, LISTENER_SETTINGS, find_mosquitto
from fl_coordinator.transport.mqtt_connection import MqttConnection
from fl_coordinator.transport.network import find_free_port
from fl_coordinator.web.password import PasswordFile

DEFAULT_SETTINGS = {
    "cell": {"framing": "frame"},
    "actions": ["a", "b"],
    "data_dir": "data",
    "night": {"rounds": 0, "settle_s": 0, "window": "any", "min_cells": 2},
    "page": {"port": 0},
}
FINGERPRINT_LENGTH = 32

# The released keys of the JSON output, in their order.
PLANT_STATUS_KEYS = (
    "plant broker trouble cells actions night obstacle running served pinned last_night window readers"
)
PLANT_CELL_KEYS = "state clips version certificate_expires trouble"
LAST_RUN_KEYS = "outcome detail started ended evidence contributors notes"
LOCAL_CELL_KEYS = "version clips running certificate_expires"
VERSION_KEYS = "version replaced notes detail ended rounds evidence contributors"


class Machine:
    """A directory with its own config and data, on which `cefhri` commands run."""

    def __init__(self, directory, settings):
        directory.mkdir()
        self.config_path = directory / "plant.yaml"
        self.config_path.write_text(yaml.safe_dump(DEFAULT_SETTINGS | settings))
        self.config = load_config(self.config_path)

    def invoke_command(self, *arguments, stdin=None):
        """Run a command in this process, and return its result whatever its exit code."""
        command_line = [*arguments, "--config", str(self.config_path)]
        return CliRunner().invoke(app, command_line, input=stdin, catch_exceptions=False)

    def run_command(self, *arguments, stdin=None):
        """Run a command that must succeed, and return its standard output."""
        result = self.invoke_command(*arguments, stdin=stdin)
        assert result.exit_code == 0, result.output
        return result.stdout

    def get_error(self, *arguments):
        """Run a command that must raise an expected error, and return the error's message and hint."""
        with pytest.raises(EXPECTED_ERRORS) as error_info:
            self.invoke_command(*arguments)
        return str(error_info.value)

    def get_json(self, *arguments):
        """Run a command that must succeed with --json, and return its parsed output."""
        return json.loads(self.run_command(*arguments, "--json"))

    @contextmanager
    def start_coordinator(self):
        """Run `cefhri coordinator` in a child process, and yield the path of its log."""
        command = [sys.executable, "-m", "cefhri", "coordinator", "--config", self.config_path]
        log_path = self.config_path.with_name("log")
        with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as process:
            try:
                wait_until(lambda: "Coordinating" in log_path.read_text())
                yield log_path
            finally:
                process.terminate()
        assert process.returncode == 0

    @contextmanager
    def start_cell(self, name):
        """Run the client of the cell `name` on a thread, and yield its FakeTrainer."""
        credentials = ClientCredentials(self.config, name)
        trainer = FakeTrainer(self.config.get_cell_directory(name))
        stop_event = Event()

        def run_event_loop():
            while not stop_event.is_set():
                connection.process_events(client)

        with (
            MqttConnection(credentials.connection_settings, "") as connection,
            closing(FederatedClient(credentials, trainer, connection, ThreadPoolExecutor(1))) as client,
        ):
            thread = Thread(target=run_event_loop)
            thread.start()
            try:
                yield trainer
            finally:
                stop_event.set()
                thread.join()


@pytest.fixture
def create_machine(tmp_path, monkeypatch):
    """A function that creates a Machine. All machines share a broker port and the working directory."""
    monkeypatch.chdir(tmp_path)
    shared_settings = {"broker": {"port": find_free_port()}}
    return lambda name, **settings: Machine(tmp_path / name, shared_settings | settings)


def enrol_remote_cell(server, cell_machine, name, *options):
    """Run the three steps of enrolment, with `options` for the second. Return the output of the third."""
    key_fingerprint = cell_machine.run_command("enroll", name).split("the key ")[1][:FINGERPRINT_LENGTH]
    assert key_fingerprint in server.run_command("enroll", "--request", f"{name}.csr", *options)
    return cell_machine.run_command("enroll", "--certificate", f"{name}.crt")


def scrape_metrics(port):
    """Return the value of each sample on the local metrics server, by its name and label values."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def assert_released_json_keys(server):
    """Check the keys of `status --json` and `models list --json` on a plant that has promoted a version."""
    status = server.get_json("status")
    assert list(status) == PLANT_STATUS_KEYS.split()
    assert list(status["cells"]["press"]) == PLANT_CELL_KEYS.split()
    assert list(status["last_night"]) == LAST_RUN_KEYS.split()
    listing = server.get_json("models", "list")
    assert list(listing) == ["served", "pinned", "versions"]
    assert list(listing["versions"][0]) == VERSION_KEYS.split()


def test_plant_is_set_up_trained_monitored_rolled_back_and_moved_to_a_new_machine(create_machine, tmp_path):
    metrics_port = find_free_port()
    server = create_machine("server", log_format="json", metrics={"port": metrics_port})
    cell_machine = create_machine("cell")
    assert "cefhri init" in cell_machine.get_error("coordinator")
    plant_fingerprint = server.run_command("init").split("fingerprint is ")[1][:FINGERPRINT_LENGTH]
    assert plant_fingerprint in enrol_remote_cell(server, cell_machine, "press")
    assert "PRIVATE" not in (tmp_path / "press.csr").read_text() + (tmp_path / "press.crt").read_text()
    assert "not running" in server.get_error("round", "start")

    with ExitStack() as exit_stack:
        trainer = exit_stack.enter_context(cell_machine.start_cell("press"))
        with server.start_coordinator() as log_path:
            server.run_command("enroll", "lathe")
            exit_stack.enter_context(server.start_cell("lathe"))
            wait_until(lambda: trainer.installed_tag.startswith("v0001"))
            assert "Version 2 was promoted" in server.run_command("round", "start", "--wait")
            listing = server.get_json("models", "list")
            assert listing["served"] == 2
            assert listing["versions"][1]["contributors"] == {"lathe": 10, "press": 10}
            server.run_command("models", "rollback")
            wait_until(lambda: trainer.installed_tag.startswith("v0001"))
            wait_until(lambda: server.get_json("status")["cells"]["press"]["version"] == 1)
            assert "Version 2 was promoted" in server.run_command("status")
            assert_released_json_keys(server)
            wait_until(lambda: scrape_metrics(metrics_port)["cefhri_nights_total", "promoted"] == 2)
            assert scrape_metrics(metrics_port)["cefhri_cell_labelled_clips", "press"] == 10
            server.run_command("backup", "plant.zip")
        logged_events = {json.loads(line)["event"] for line in log_path.read_text().splitlines()}
        assert {"start", "page", "cell_here", "round", "promoted", "serving"} <= logged_events
        assert "already holds a plant" in server.get_error("restore", "plant.zip")

        new_server = create_machine("new_server")
        new_server.run_command("restore", "plant.zip")
        new_server.run_command("models", "pin", "2")
        with new_server.start_coordinator():
            wait_until(lambda: trainer.installed_tag.startswith("v0002"))
    assert new_server.invoke_command("status").exit_code == 1
    result = cell_machine.invoke_command("status", "--json")
    assert result.exit_code == 1
    cell_status = json.loads(result.stdout)["cells"]["press"]
    assert list(cell_status) == LOCAL_CELL_KEYS.split()
    assert cell_status["certificate_expires"]


def test_failed_cell_is_replaced_with_its_labels_and_a_new_key(create_machine, tmp_path):
    server, old_machine, new_machine = map(create_machine, ("server", "old", "new"))
    server.run_command("init")
    enrol_remote_cell(server, old_machine, "press")
    old_store = open_clip_store(old_machine.config, "press")
    for index, label in enumerate(["a", None, "b", "b"]):
        old_store.add_clip(f"video {index}".encode(), 2, label=label, recorded_at=1000 + index)
    old_machine.run_command("backup", "press.zip")
    assert not (tmp_path / "press.zip").stat().st_mode & 0o077
    assert b"PRIVATE" not in (tmp_path / "press.zip").read_bytes()
    assert "exists already" in old_machine.get_error("backup", "press.zip")

    new_store = open_clip_store(new_machine.config, "press")
    new_store.add_clip(b"existing", 2, label="a")
    for _ in range(2):
        new_machine.run_command("restore", "press.zip")
    clips = [(clip.label, new_store.get_video_path(clip.id).read_bytes()) for clip in new_store.list_clips()]
    assert clips == [("a", b"existing"), ("a", b"video 0"), ("b", b"video 2"), ("b", b"video 3")]
    assert HoldoutSplit(new_store).get_trained_clip_ids() == {2, 3, 4}

    new_machine.run_command("enroll", "press")
    assert "--replace" in server.get_error("enroll", "--request", "press.csr")
    old_fingerprint = open_authority(server.config).get_members()["press"].key_fingerprint
    enrol_remote_cell(server, new_machine, "press", "--replace")
    assert old_fingerprint not in server.run_command("acl")
    assert "not for a key on this machine" in old_machine.get_error("enroll", "--certificate", "press.crt")


def test_corrupted_backup_restores_nothing(create_machine, tmp_path):
    server, new_server = map(create_machine, ("server", "new_server"))
    server.run_command("init")
    server.run_command("backup", "valid.zip")
    data = (tmp_path / "valid.zip").read_bytes()
    (tmp_path / "truncated.zip").write_bytes(data[:-100])
    (tmp_path / "corrupted.zip").write_bytes(data[:9000] + b"?" + data[9001:])
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("backup.json", '{"format_version": 99, "plant": "plant"}')
    expected_errors = {"truncated": "not a whole", "corrupted": "is damaged", "newer": "Upgrade"}
    for name, expected_error in expected_errors.items():
        assert expected_error in new_server.get_error("restore", f"{name}.zip")
    assert not new_server.config.coordinator_directory.exists()


def test_password_is_generated_or_typed_for_the_plant_or_a_cell(create_machine):
    server = create_machine("server")
    assert "cefhri init" in server.get_error("password")
    server.run_command("init")
    server.run_command("enroll", "press")
    generated_password = server.run_command("password").split()[-1]
    output = server.run_command("password", "--cell", "press", "--choose", stdin="typed password\n" * 2)
    assert "typed password" not in output
    assert PasswordFile(server.config.coordinator_directory).verify_password(generated_password)
    assert PasswordFile(server.config.get_cell_directory("press")).verify_password("typed password")
    assert server.config.get_cell_directory("press").stat().st_mode & 0o777 == 0o700


def test_external_broker_works_with_the_printed_acl(create_machine, tmp_path):
    port = find_free_port()
    issuer = create_machine("issuer")
    issuer.run_command("init")
    (tmp_path / "broker.pem").write_bytes(open_authority(issuer.config).issue_credentials(["127.0.0.1"]))
    server = create_machine("server", broker={"port": port, "external": True, "ca_file": "../broker.pem"})
    server.run_command("init")
    for name in ("press", "lathe"):
        assert "cefhri acl" in server.run_command("enroll", name)
    acl = server.run_command("acl")
    (tmp_path / "acl").write_text(acl)
    comments = "".join(line[2:] for line in acl.splitlines(keepends=True) if line.startswith("# "))
    assert LISTENER_SETTINGS + GLOBAL_SETTINGS in comments
    (tmp_path / "ca.pem").write_text(comments)
    (tmp_path / "external.conf").write_text(
        f"listener {port} 127.0.0.1\n{LISTENER_SETTINGS}{GLOBAL_SETTINGS}"
        "cafile ca.pem\ncertfile broker.pem\nkeyfile broker.pem\nacl_file acl\nuser root\n"
    )
    with subprocess.Popen([find_mosquitto(), "-c", "external.conf"], stderr=subprocess.DEVNULL) as broker:
        try:
            with server.start_cell("press") as trainer, server.start_cell("lathe"):
                server.run_command("coordinator", "--once")
        finally:
            broker.terminate()
    assert trainer.installed_tag.startswith("v0001")
