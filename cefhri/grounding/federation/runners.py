"""Two ways to run trainers: with a coordinator in this process, or as the client of one over MQTT."""

import hashlib
import json
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.federation.client import FederatedClient
from cefhri.federation.credentials import ClientCredentials
from cefhri.grounding.federation.coordinator import describe_failure
from cefhri.grounding.federation.trainer import GroundingTrainer
from cefhri.simulation.local_plant import LocalPlant
from cefhri.storage.importing import generate_cell_names
from edge_models.errors import ModelError
from fl_coordinator.protocol.limits import HEARTBEAT_INTERVAL_S
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.transport.mqtt_connection import MqttConnection


def train_in_process(
    trainers: Sequence[GroundingTrainer], plan: TrainingPlan, work_directory: Path
) -> list[int]:
    """Train until every trainer has saved its model, and return the bytes that each uploaded.

    It resumes an interrupted run in `work_directory` if that had the same plan and data.

    Raises:
        ModelError: The run ended without a model.
    """
    plant_directory = work_directory.absolute() / f"plant-{_compute_run_key(trainers, plan)}"
    # A trainer keeps only its latest run's checkpoints, so no other run could resume.
    for stale_directory in set(plant_directory.parent.glob("plant-*")) - {plant_directory}:
        shutil.rmtree(stale_directory)
    client_ids = generate_cell_names(len(trainers))
    plant = LocalPlant(Config(data_dir=plant_directory), plan, dict(zip(client_ids, trainers, strict=True)))
    report = plant.run_training() or plant.coordinator.last_report
    if not all(trainer.installed_version for trainer in trainers):
        raise ModelError(f"No model was made. {describe_failure(report)}".rstrip())
    return [plant.broker.sent_bytes[client_id] for client_id in client_ids]


def join_coordinator(trainer: GroundingTrainer, credentials: ClientCredentials) -> None:
    """Run `trainer` as a client over MQTT, until it has saved its model.

    Raises:
        ModelError: The trainer rejected the result, because it has no checkpoint of the run.
    """
    connection_hint = "Start `cefhri grounding coordinate`, or check `broker` in the config."
    with (
        ThreadPoolExecutor(1) as executor,
        MqttConnection(credentials.connection_settings, connection_hint) as connection,
        closing(FederatedClient(credentials, trainer, connection, executor)) as client,
    ):
        while not (trainer.installed_version or client.rejected_tag):
            connection.process_events(client)
        # The coordinator waits for a status with that outcome, and then stops its broker.
        deadline_s = time.monotonic() + HEARTBEAT_INTERVAL_S
        while time.monotonic() < deadline_s and not connection.error_message:
            connection.process_events(client)
    if not trainer.installed_version:
        raise ModelError(
            "The training ended without this client, or its data has changed.", hint="Restart all clients."
        )


def _compute_run_key(trainers: Sequence[GroundingTrainer], plan: TrainingPlan) -> str:
    """Return a digest of the settings and data that must be unchanged for a run to resume."""
    settings = [plan.recipe.training.model_dump(mode="json"), plan.recipe.round_count, plan.min_client_count]
    data_hashes = [trainer.data_hash for trainer in trainers]
    return hashlib.sha256(json.dumps([settings, data_hashes], sort_keys=True).encode()).hexdigest()[:16]
