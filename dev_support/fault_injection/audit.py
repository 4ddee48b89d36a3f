"""Checking a plant's labels, models and aggregates against the audit log and the registry."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from cefhri.config.settings import Config, build_labels
from cefhri.storage.cell import open_clip_store
from cefhri.training.model_assembly import assemble_model
from dev_support.fault_injection.audit_log import (
    CLASS_SUMS,
    DELTAS_AFTER,
    DELTAS_BEFORE,
    AuditLog,
    LabelRecord,
)
from edge_models.errors import CefhriError
from edge_models.model_artifact import Model
from fl_coordinator.lda.statistics import SufficientStatistics
from fl_coordinator.protocol.messages import BlobReference, parse_version_number
from fl_coordinator.serialization.tensors import Tensors, unpack_tensors
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RoundRecord, RunReport
from fl_coordinator.strategies.phases.lda_statistics import LdaStatisticsPhase
from fl_coordinator.strategies.phases.training import TrainingPhase

_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-7


def count_lost_labels(config: Config, records: Sequence[LabelRecord]) -> int:
    """Count the `records` whose clip, label or video is missing from its cell's store or has changed."""
    stored_records: set[LabelRecord] = set()
    for cell in {record.cell for record in records}:
        stored_records.update(_iter_stored_labels(config, cell))
    return sum(record not in stored_records for record in records)


def is_current_model_intact(config: Config, cell: str, base_model: Model, registry: ModelRegistry) -> bool:
    """Return whether `cell` would serve exactly one of the plant's versions."""
    # `ModelStore.load_current` is not used, because it would replace a corrupted model.
    current_link = config.get_cell_directory(cell) / "models" / "current"
    if not current_link.is_symlink():
        return True
    try:
        model = Model.load(current_link)
    except CefhriError:
        return False

    expected_model = base_model
    stored_version = registry.get_version(parse_version_number(current_link.resolve().name) or 0)
    if stored_version:
        version = stored_version.version
        if BlobReference.from_bytes(stored_version.packed_tensors) != version.weights.blob:
            return False
        tensors = unpack_tensors(stored_version.packed_tensors)
        expected_model = assemble_model(base_model, version.weights.labels, tensors, version.number)
    return model.tensors.keys() == expected_model.tensors.keys() and all(
        np.array_equal(array, expected_model.tensors[name]) for name, array in model.tensors.items()
    )


def count_foreign_versions(config: Config, base_model: Model, registry: ModelRegistry) -> int:
    """Count the promoted versions whose compatibility hash or actions are not those of `config`."""
    expected = (base_model.manifest.compatibility_hash, build_labels(config.actions))
    return sum(
        (report.version.weights.compatibility_hash, report.version.weights.labels) != expected
        for report in registry.iter_reports()
        if report.version
    )


def verify_aggregates(report: RunReport, audit_log: AuditLog) -> list[bool]:
    """Return whether the aggregate of each training round and statistics round in `report` is correct.

    It is correct if the report has the round once, and it equals the weighted mean (training) or sum
    (statistics) of the updates that the round records. A training round must also start from the result of
    the previous one, which detects a round that was lost or applied twice.
    """
    task_counts = Counter(record.task_id for record in report.rounds)
    previous_deltas: Tensors | None = None
    results = []
    for record in report.rounds:
        if not record.updates:
            continue
        if record.phase == LdaStatisticsPhase.name:
            class_sums = audit_log.load_round_tensors(record.task_id, CLASS_SUMS)
            is_correct = _are_tensors_close(class_sums, _compute_expected_class_sums(record, audit_log))
        elif record.phase == TrainingPhase.name:
            before = audit_log.load_round_tensors(record.task_id, DELTAS_BEFORE)
            after = audit_log.load_round_tensors(record.task_id, DELTAS_AFTER)
            is_continuous = previous_deltas is None or _are_tensors_close(before, previous_deltas)
            step = {name: array - before.get(name, 0) for name, array in after.items()}
            is_correct = is_continuous and _are_tensors_close(step, _compute_expected_step(record, audit_log))
            previous_deltas = after
        else:
            continue
        results.append(is_correct and task_counts[record.task_id] == 1)
    return results


def _iter_stored_labels(config: Config, cell: str) -> Iterator[LabelRecord]:
    """Yield a record for each labelled clip of `cell` whose video file exists."""
    clip_store = open_clip_store(config, cell)
    for clip in clip_store.list_clips(labelled=True):
        video_path = clip_store.get_video_path(clip.id)
        if video_path.exists():
            yield LabelRecord(
                cell, clip.original_id, clip.label, hashlib.sha256(video_path.read_bytes()).hexdigest()
            )


def _compute_expected_class_sums(record: RoundRecord, audit_log: AuditLog) -> Tensors:
    """Pool the class sums that the clients sent in a statistics round, for each feature group."""
    terms = []
    factors = []
    for update in record.updates.values():
        statistics = SufficientStatistics.decode(audit_log.load_update(update.sha256))
        terms.append({group: moments.class_sums for group, moments in statistics.groups.items()})
        factors.append(update.weight / update.clip_count)
    return _compute_linear_combination(terms, factors)


def _compute_expected_step(record: RoundRecord, audit_log: AuditLog) -> Tensors:
    """Compute the weighted mean of the scaled deltas that the clients sent in a training round."""
    updates = record.updates.values()
    total_weight = sum(update.weight for update in updates)
    terms = [audit_log.load_update(update.sha256) for update in updates]
    factors = [update.weight * update.scale / total_weight for update in updates]
    return _compute_linear_combination(terms, factors)


def _compute_linear_combination(terms: Sequence[Tensors], factors: Sequence[float]) -> Tensors:
    """Return the sum of `factors[i] * terms[i]` for each tensor, without using the coordinator's code."""
    return {name: np.tensordot(factors, [term[name] for term in terms], axes=1) for name in terms[0]}


def _are_tensors_close(actual: Tensors, expected: Tensors) -> bool:
    """Return whether both have the same names, and values that are equal within the tolerances."""
    return actual.keys() == expected.keys() and all(
        np.allclose(actual[name], expected[name], rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)
        for name in actual
    )
