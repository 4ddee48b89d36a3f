"""The kinds of fault, and the order in which they are injected."""

import random
from enum import Enum


class FaultKind(Enum):
    """A fault that can be injected. The values are keys in the benchmark's JSON."""

    CHUNK_DROPPED = "chunk lost"
    CHUNK_DUPLICATED = "chunk repeated"
    CHUNK_CORRUPTED = "chunk damaged"
    KILLED_IN_TRANSFER = "killed in a transfer"
    CELL_KILLED = "cell killed"
    COORDINATOR_KILLED = "coordinator killed"
    BROKER_KILLED = "broker killed"
    CELL_DISCONNECTED = "link cut"
    ALL_KILLED = "all killed"
    MODEL_DAMAGED = "model damaged"
    WORKING_FILES_DAMAGED = "working files damaged"
    CLIP_FILES_DAMAGED = "clip files damaged"
    CLIP_DATABASE_DAMAGED = "clip database damaged"
    REGISTRY_DAMAGED = "registry damaged"
    CLOCK_JUMPED = "clock jumped"
    CELLS_MISCONFIGURED = "cells misconfigured"


CHUNK_FAULTS = (
    FaultKind.CHUNK_DROPPED,
    FaultKind.CHUNK_DUPLICATED,
    FaultKind.CHUNK_CORRUPTED,
    FaultKind.KILLED_IN_TRANSFER,
)
"""The faults that a process applies to itself when it receives its next chunk."""


def generate_fault_schedule(fault_count: int, rng: random.Random) -> list[FaultKind]:
    """Return `fault_count` faults in random order, in which every kind occurs before any occurs again."""
    kinds = list(FaultKind)
    schedule: list[FaultKind] = []
    while len(schedule) <= fault_count:
        schedule += rng.sample(kinds, len(kinds))
    return schedule[:fault_count]
