"""Model selection when there are no validation clips. test_closed_form_head.py covers comparable losses."""

import numpy as np
import pytest

from fl_coordinator.lda.calibration import Calibration
from fl_coordinator.strategies.model_selection import ModelSelection, ValidatedModel, select_model


def make_model(validation_loss):
    calibration = Calibration({}, validation_loss, has_domain_shortcut=False, candidate_losses=np.zeros(1))
    return ValidatedModel(0, {}, {"a", "b"}, calibration, contributors={"one": 10}, validator_ids=("one",))


@pytest.mark.parametrize(
    ("losses", "selected_index", "expected"),
    [
        ([0.5], None, ModelSelection(None, should_continue=True)),
        ([None], None, ModelSelection(0, should_continue=False)),
        ([0.5, None], None, ModelSelection(1, should_continue=False)),
        ([0.5, 0.4, None], 1, ModelSelection(1, should_continue=False)),
    ],
)
def test_training_continues_only_while_there_is_a_validation_loss(losses, selected_index, expected):
    models = [make_model(loss) for loss in losses]
    assert select_model(models, selected_index, has_served_adapters=True) == expected
