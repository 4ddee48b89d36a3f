import pytest

from cefhri.operations.bench import measure_latency
from cefhri.recognition.recognizer import Recognizer


@pytest.mark.parametrize(
    "cell_settings", [{"framing": "auto"}, {"cameras": [{"name": "a", "framing": "people"}]}]
)
def test_each_timed_batch_has_a_whole_frame_of_every_camera(config, monkeypatch, cell_settings):
    batches = []
    predict_batch = Recognizer.predict_batch

    def record_batch(recognizer, inputs):
        assert all(camera_input.frame.scene is None for camera_input in inputs.values())
        batches.append(list(inputs))
        return predict_batch(recognizer, inputs)

    monkeypatch.setattr(Recognizer, "predict_batch", record_batch)
    result = measure_latency(
        config.with_overrides(cell=cell_settings), camera_count=2, frame_height=90, batch_count=3
    )
    assert batches == [[0, 1]] * 3
    assert result.cameras == 2
    assert 0 < result.decision_ms <= result.decision_p99_ms
