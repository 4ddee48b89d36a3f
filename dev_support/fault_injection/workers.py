"""The worker processes: the real coordinator and real cells, with fault injection and audit hooks."""

import hashlib
import itertools
import logging
import multiprocessing
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cefhri.config.settings import Config
from cefhri.federation.client import FederatedClient
from cefhri.federation.coordinator_service import ServiceHooks, start_coordinator_service
from cefhri.federation.credentials import ClientCredentials
from cefhri.logs import set_log_handler
from cefhri.storage.cell import open_clip_store
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.retention import purge_expired_clips
from cefhri.training.factory import create_trainer
from dev_support.fault_injection.audit_log import AggregateRecorder, AuditLog, LabelRecord, UpdateRecorder
from dev_support.fault_injection.wrappers import (
    AdjustableClock,
    ChunkFaultHandler,
    PendingChunkFault,
    SmallChunkTransport,
)
from dev_support.synthetic import COLORS, make_frames
from edge_models.video.encoding import encode_mp4
from fl_coordinator.transport.mqtt_connection import MqttConnection

COORDINATOR_NAME = "coordinator"
MEAN_LABEL_INTERVAL_S = 3.0
_FRAME_RATE_HZ = 5
_SEED_BITS = 30


def run_coordinator(
    config: Config, audit_log: AuditLog, pending_fault: PendingChunkFault, clock: AdjustableClock
) -> None:
    """Run the coordinator service and its broker until this process is killed."""
    _initialize_process(COORDINATOR_NAME, audit_log, clock)
    hooks = ServiceHooks(
        wrap_transport=SmallChunkTransport,
        wrap_handler=lambda handler: ChunkFaultHandler(handler, pending_fault),
        observers=[AggregateRecorder(audit_log)],
        clock=clock.read_time,
    )
    with start_coordinator_service(config, hooks=hooks) as service:
        service.run_until(lambda: False)


def run_cell(
    config: Config, cell: str, audit_log: AuditLog, pending_fault: PendingChunkFault, clock: AdjustableClock
) -> None:
    """Run the federated client of `cell`, and add labelled clips to it, until this process is killed."""
    _initialize_process(cell, audit_log, clock)
    credentials = ClientCredentials(config, cell)
    clip_store = open_clip_store(config, cell)
    threading.Thread(target=_add_clips_forever, args=(config, clip_store, audit_log), daemon=True).start()
    trainer = create_trainer(config, cell)
    with MqttConnection(credentials.connection_settings, hint="") as connection:
        client = FederatedClient(
            credentials,
            UpdateRecorder(trainer, audit_log),
            SmallChunkTransport(connection),
            ThreadPoolExecutor(max_workers=1),
        )
        handler = ChunkFaultHandler(client, pending_fault)
        while True:
            connection.process_events(handler)


def add_labelled_clip(clip_store: ClipStore, audit_log: AuditLog, label: str, rng: random.Random) -> None:
    """Store a random synthetic clip with `label`. Record the label once the store has acknowledged it."""
    frames = make_frames(label, seed=rng.getrandbits(_SEED_BITS))
    mp4 = encode_mp4(frames, _FRAME_RATE_HZ)
    video_sha256 = hashlib.sha256(mp4).hexdigest()
    clip_id = clip_store.add_clip(mp4, duration_s=len(frames) / _FRAME_RATE_HZ, import_digest=video_sha256)
    clip_store.set_label([clip_id], label)
    audit_log.append_label(LabelRecord(clip_store.directory.name, clip_id, label, video_sha256))


def _add_clips_forever(config: Config, clip_store: ClipStore, audit_log: AuditLog) -> None:
    """At random intervals, purge expired clips and add a labelled one: two of each action in turn."""
    labels = list(COLORS)
    rng = random.Random()
    for clip_index in itertools.count(len(clip_store.list_clips())):
        purge_expired_clips(clip_store, config.cell)
        time.sleep(rng.uniform(0, 2 * MEAN_LABEL_INTERVAL_S))
        add_labelled_clip(clip_store, audit_log, labels[clip_index // 2 % len(labels)], rng)


def _initialize_process(name: str, audit_log: AuditLog, clock: AdjustableClock) -> None:
    """Make this process use `clock`, log to the audit log under `name`, and exit with its parent."""
    time.time = clock.read_time
    handler = logging.FileHandler(audit_log.process_log_path)
    handler.setFormatter(logging.Formatter(f"%(asctime)s {name} %(message)s"))
    set_log_handler(handler)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait until the parent process has exited, and then exit without cleanup."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
