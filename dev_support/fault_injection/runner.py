"""Injecting bursts of faults into a plant that trains continuously on synthetic clips."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from cefhri.config.settings import Config, load_config
from cefhri.federation.credentials import initialize_plant
from cefhri.storage.cell import open_clip_store
from dev_support.checkpoints import write_xclip
from dev_support.fault_injection.audit import count_foreign_versions, count_lost_labels, verify_aggregates
from dev_support.fault_injection.audit_log import AuditLog
from dev_support.fault_injection.faults import FaultKind, generate_fault_schedule
from dev_support.fault_injection.injector import FaultInjector
from dev_support.fault_injection.supervisor import HANG_TIMEOUT_S, PlantSupervisor
from dev_support.fault_injection.workers import add_labelled_clip
from dev_support.synthetic import COLORS, write_config
from fl_coordinator.transport.network import find_free_port

CELLS = ("one", "two", "three")
INITIAL_CLIPS_PER_LABEL = 5
FAULTS_PER_BURST = 10
# Within a burst, faults are a Poisson process with this rate.
FAULT_RATE_HZ = 1.5


@dataclass(frozen=True)
class FaultInjectionResult:
    """What was injected, what was audited, and how many violations the audit found."""

    fault_counts: Counter[FaultKind]
    """For each kind that was attempted, how many faults took effect and were recovered from."""
    run_counts: dict[str, int]
    """The number of training runs, by outcome."""
    hung_run_count: int
    """The number of bursts after which no run ended within `HANG_TIMEOUT_S`."""
    label_count: int
    lost_label_count: int
    checked_model_count: int
    corrupted_model_count: int
    foreign_version_count: int
    """The number of promoted versions that misconfigured cells have made."""
    aggregate_count: int
    wrong_aggregate_count: int


def run_fault_injection(
    work_directory: Path, fault_count: int, seed: int, backbone: Path | None = None
) -> FaultInjectionResult:
    """Create a plant in the empty `work_directory`, inject `fault_count` faults into it, and audit it.

    `seed` determines the initial clips and the faults' order, targets and delays, but not the processes'
    timing. Without `backbone`, a tiny random one is created.

    Raises:
        RuntimeError: A process of the plant has exited without having been killed.
    """
    rng = random.Random(seed)
    audit_log = AuditLog(work_directory / "audit")
    audit_log.directory.mkdir()
    config = _create_plant(work_directory, backbone or write_xclip(work_directory))
    _add_initial_clips(config, audit_log, rng)
    schedule = generate_fault_schedule(fault_count, rng)

    fault_counts: Counter[FaultKind] = Counter()
    hung_run_count = 0
    with closing(PlantSupervisor(config, CELLS, audit_log)) as supervisor:
        injector = FaultInjector(supervisor, config, CELLS, work_directory / "backup.zip", rng)
        for burst_start in range(0, fault_count, FAULTS_PER_BURST):
            supervisor.wait_until(supervisor.registry.has_active_run)
            for kind in schedule[burst_start : burst_start + FAULTS_PER_BURST]:
                supervisor.run_for(rng.expovariate(FAULT_RATE_HZ))
                fault_counts[kind] += int(injector.inject_fault(kind))
            if not supervisor.wait_for_run_end():
                hung_run_count += 1

    registry = supervisor.registry
    label_records = audit_log.load_labels()
    aggregate_checks = [
        is_correct
        for report in registry.iter_reports()
        for is_correct in verify_aggregates(report, audit_log)
    ]
    return FaultInjectionResult(
        fault_counts=fault_counts,
        run_counts=registry.count_runs_by_outcome(),
        hung_run_count=hung_run_count,
        label_count=len(label_records),
        lost_label_count=count_lost_labels(config, label_records),
        checked_model_count=len(supervisor.model_checks),
        corrupted_model_count=supervisor.model_checks.count(False),
        foreign_version_count=count_foreign_versions(config, supervisor.base_model, registry),
        aggregate_count=len(aggregate_checks),
        wrong_aggregate_count=aggregate_checks.count(False),
    )


def _create_plant(work_directory: Path, backbone: Path) -> Config:
    """Write the config and the credentials of a plant that starts a run whenever it has new labels."""
    run_settings = {
        "window": "any",
        "settle_s": 0,
        "min_cells": 2,
        "rounds": 3,
        # A stuck round must count as a hang, and not be ended by its deadline.
        "round_deadline_s": 4 * HANG_TIMEOUT_S,
    }
    # With a retention period, a clock jump could delete labelled clips.
    cell_settings = {"threads": 1, "keep_labelled_days": 7}
    config_path = write_config(
        work_directory, backbone, broker={"port": find_free_port()}, night=run_settings, cell=cell_settings
    )
    config = load_config(config_path)
    initialize_plant(config, CELLS).close()
    return config


def _add_initial_clips(config: Config, audit_log: AuditLog, rng: random.Random) -> None:
    """Give each cell enough labelled clips to take part in the first run."""
    for cell in CELLS:
        clip_store = open_clip_store(config, cell)
        for label in list(COLORS) * INITIAL_CLIPS_PER_LABEL:
            add_labelled_clip(clip_store, audit_log, label, rng)
