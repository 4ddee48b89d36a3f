import time
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np

from cefhri.recognition import mqtt_publisher
from dev_support.waiting import wait_until
from edge_models.inference.segments import Segment
from edge_models.inference.stream import PersonPrediction, Prediction
from edge_models.roi import Region


class FakeConnection:
    """An `MqttConnection` that records the messages to send."""

    def __init__(self):
        self.messages = []
        self.is_running = False

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        pass

    def process_events(self, handler, timeout_s):
        self.is_running = True
        handler.tick(now_s=0)
        time.sleep(0.01)

    def request_tick(self):
        pass

    def send_message(self, message):
        self.messages.append((message.topic, message.payload.decode()))


def test_messages_have_the_documented_topics_and_keys(config, monkeypatch):
    connection = FakeConnection()
    monkeypatch.setattr(mqtt_publisher, "ClientCredentials", MagicMock())
    monkeypatch.setattr(mqtt_publisher, "MqttConnection", lambda *_: connection)
    publisher = mqtt_publisher.MqttPredictionPublisher(config, "press")
    try:
        wait_until(lambda: connection.is_running)
        prediction = Prediction("red", 0.5, {}, 3, np.zeros(1))
        person = PersonPrediction(4, Region(0.123456, 0.2, 0.3, 0.9), "bench", prediction)
        publisher.publish_prediction("left", replace(prediction, people=(person,)), time_s=7.0)
        publisher.publish_segment("", Segment("red", 1.0, 2.0, 0.5, prediction_count=4))
        publisher.publish_heartbeat(is_recognizing=True)
        wait_until(lambda: len(connection.messages) == 3)
    finally:
        publisher.close()

    action, segment, (heartbeat_topic, heartbeat) = connection.messages
    assert action == (
        "out/press/left/action",
        '{"cell": "press", "time_s": 7.0, "label": "red", "score": 0.5, "model_version": 3, "people": '
        '[{"track_id": 4, "box": [0.1235, 0.2, 0.3, 0.9], "label": "red", "score": 0.5, "zone": "bench"}]}',
    )
    assert segment == (
        "out/press/segment",
        '{"cell": "press", "label": "red", "start_s": 1.0, "end_s": 2.0, "score": 0.5, "ended": false}',
    )
    assert heartbeat_topic == "out/press/heartbeat"
    assert heartbeat.startswith('{"cell": "press", "online": true, "count": 1, "time_s": ')
    assert heartbeat.endswith(', "recognising": true}')


def test_a_message_that_waited_too_long_for_the_thread_is_dropped(config, monkeypatch):
    connection = FakeConnection()
    monkeypatch.setattr(mqtt_publisher, "ClientCredentials", MagicMock())
    monkeypatch.setattr(mqtt_publisher, "MqttConnection", lambda *_: connection)
    monkeypatch.setattr(connection, "process_events", lambda *_, timeout_s: time.sleep(0.01))
    publisher = mqtt_publisher.MqttPredictionPublisher(config, "press")
    wait_until(lambda: publisher._connection)
    publisher.close()
    for now_s in (0, mqtt_publisher.MAX_DELAY_S + 1):
        monkeypatch.setattr(
            mqtt_publisher, "time", MagicMock(monotonic=lambda now_s=now_s: now_s, time=time.time)
        )
        publisher.publish_heartbeat(is_recognizing=True)
    publisher.tick(now_s)
    ((_, heartbeat),) = connection.messages
    assert '"count": 2' in heartbeat
