"""A plant of real processes under random faults. `benchmarks/nights.py faults` runs a longer schedule."""

import pytest

from dev_support.fault_injection.faults import FaultKind
from dev_support.fault_injection.runner import run_fault_injection


@pytest.mark.usefixtures("base_model")
def test_plant_loses_nothing_under_one_fault_of_each_kind(tmp_path, backbone):
    result = run_fault_injection(tmp_path, fault_count=len(FaultKind), seed=0, backbone=backbone)

    assert result.fault_counts == dict.fromkeys(FaultKind, 1)
    assert result.lost_label_count == 0
    assert result.hung_run_count == 0
    assert result.corrupted_model_count == 0
    assert result.foreign_version_count == 0
    assert result.wrong_aggregate_count == 0
    assert result.aggregate_count > 0
    assert result.run_counts["promoted"] > 0
