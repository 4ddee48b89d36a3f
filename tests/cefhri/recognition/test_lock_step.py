"""Telling a publisher that waits for predictions from a camera."""

import pytest

from cefhri.recognition.lock_step import LockStepDetector


@pytest.mark.parametrize(
    ("inference_s", "interval_s", "is_expected"),
    [(0.05, 0.055, True), (0.4, 0.401, True), (0.005, 0.033, False), (0.05, 0.033, False)],
)
def test_only_a_prompt_response_to_each_prediction_is_lock_step(inference_s, interval_s, is_expected):
    detector = LockStepDetector()
    for index in range(10):
        detector.add_frame(index * interval_s)
        detector.add_sample()
        if inference_s < interval_s:
            detector.add_prediction(index * interval_s + inference_s)
    assert detector.is_lock_step == is_expected
