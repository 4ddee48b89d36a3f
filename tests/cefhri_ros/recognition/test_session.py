"""What the cameras of a recognizer share: the model, the clip store, the `record` service and MQTT."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
from cefhri_msgs.msg import Action
from cefhri_msgs.srv import Label
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from std_srvs.srv import SetBool

from cefhri import Recognizer
from cefhri.federation.credentials import ClientCredentials, initialize_plant
from cefhri.storage.cell import open_clip_store
from cefhri_ros.transport.messages import create_image_message, seconds_to_stamp
from dev_support.ros_probe import predict_reference
from dev_support.synthetic import make_frames, write_config
from edge_models.video.reader import sample_frames
from fl_coordinator.pki import certificates
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.mqtt_connection import MqttConnection


class FakePlc:
    """A `MessageHandler` that collects the cells' JSON output by the last level of its topic."""

    topics = ("out/#",)

    def __init__(self):
        self.payloads = defaultdict(list)

    def handle_connect(self, now_s):
        pass

    def handle_message(self, message, now_s):
        self.payloads[message.topic.rpartition("/")[2]].append(json.loads(message.payload))

    def tick(self, now_s):
        pass


def write_reader_credentials(authority, path):
    """Enroll a member with the role `reader`, and write its key and certificate to `path`."""
    key = certificates.generate_key()
    signing_request = certificates.create_signing_request(key, "plant", "plc")
    member = authority.sign_request(certificates.encode_pem(signing_request), "reader")
    path.write_bytes(certificates.encode_pem(key) + member.certificate.encode())
    return path


def test_the_label_service_saves_clips_and_the_record_service_pauses_recording(probe, config):
    probe.start_node("recognizer")
    camera = probe.create_camera()
    probe.predict_frames(camera, make_frames("red", 20))
    assert probe.call_service(Label, "label", label="Red").success
    span = {"start": seconds_to_stamp(1001), "end": seconds_to_stamp(1002)}
    assert probe.call_service(Label, "label", label="idle", **span).success
    unknown_label_response = probe.call_service(Label, "label", label="purple")
    assert not unknown_label_response.success
    assert "Use one of: red" in unknown_label_response.message

    assert probe.call_service(SetBool, "record", data=False).success
    probe.predict_frames(camera, make_frames("red", 20))
    probe.wait_for_status("clip buffer", "paused")
    clips = open_clip_store(config, probe.cell).list_clips()
    assert {(clip.label, clip.duration_s) for clip in clips} == {(None, 3.2), ("red", 2.0), ("idle", 1.2)}
    assert len(clips) == 3


def test_predictions_continue_while_a_label_request_waits_for_the_database(probe, config):
    probe.start_node("recognizer")
    camera = probe.create_camera()
    probe.predict_frames(camera, make_frames("red", 10))
    label_client = probe.node.create_client(Label, "label")
    probe.wait_until(label_client.service_is_ready)
    with closing(sqlite3.connect(open_clip_store(config, probe.cell).database_path)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        response_future = label_client.call_async(Label.Request(label="red"))
        assert len(probe.predict_frames(camera, make_frames("red", 20))) == 20
        assert not response_future.done()
    probe.wait_until(response_future.done)
    assert response_future.result().success


def test_a_full_buffer_is_reported_and_recognition_continues(probe, config, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"buffer_mb": 0.01})
    open_clip_store(config, probe.cell).add_clip(bytes(9900), 1, label="red")
    probe.start_node("recognizer")
    assert len(probe.predict_frames(probe.create_camera(), make_frames("red", 20))) == 20
    assert probe.wait_for_status("clip buffer", "Labelled clips fill").level == DiagnosticStatus.ERROR


@pytest.mark.parametrize(
    ("corrupt_bytes", "expected_message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: bytes(100) + data[100:], "is corrupted"),
        # With its 4096-byte first page intact, the database opens.
        (lambda data: data[:4096].ljust(len(data), b"\xff"), "is corrupted"),
    ],
    ids=["empty", "header", "tables"],
)
def test_recognition_starts_with_a_corrupted_database(
    probe, config, start_session, corrupt_bytes, expected_message
):
    database_path = open_clip_store(config, probe.cell).database_path
    intact_bytes = database_path.read_bytes()
    database_path.write_bytes(corrupt_bytes(intact_bytes))
    harness = start_session(framing="frame")
    buffer_status = harness.session.collect_statuses()[1]
    assert buffer_status.level == DiagnosticStatus.ERROR
    assert f"clips.db {expected_message}" in buffer_status.message
    assert len(probe.predict_frames(harness.camera, make_frames("red", 10))) == 10
    assert "cefhri clips repair" in probe.call_service(Label, "label", label="red").message

    database_path.write_bytes(intact_bytes)
    probe.predict_frames(harness.camera, make_frames("red", 10))
    probe.wait_until(lambda: harness.session.collect_statuses()[1].message == "Recording.")


def test_each_camera_has_its_own_topics_window_and_clips(probe, config, backbone, tmp_path, base_model):
    cameras = ["left", {"name": "right", "image_topic": "camera2/raw"}]
    write_config(tmp_path, backbone, cell={"cameras": cameras, "precision": "fp32"})
    # This caches the fp32 graph, so that its export does not count against the node's start-up timeout.
    fp32_recognizer = Recognizer(base_model, config.cell.model_copy(update={"precision": "fp32"}))
    frames_by_camera = [make_frames("red", 12), make_frames("blue", 12)]
    actions_by_camera = [probe.collect_messages(Action, topic) for topic in ("left/action", "right/action")]
    probe.start_node("recognizer")
    publishers = [probe.node.create_publisher(Image, topic, 10) for topic in ("left/image", "camera2/raw")]
    probe.wait_until(lambda: all(publisher.get_subscription_count() for publisher in publishers))
    probe.wait_for_status("recognizer right")
    for index in range(12):
        header = Header(stamp=seconds_to_stamp(50 + index / 5))
        for publisher, frames in zip(publishers, frames_by_camera, strict=True):
            publisher.publish(create_image_message(frames[index], header))
        probe.wait_until(lambda index=index: all(len(actions) > index for actions in actions_by_camera))

    for actions, frames in zip(actions_by_camera, frames_by_camera, strict=True):
        expected_scores = [prediction.score for prediction in predict_reference(fp32_recognizer, frames)]
        assert [action.score for action in actions] == pytest.approx(expected_scores, abs=1e-3)

    assert probe.call_service(Label, "right/label", label="blue").success
    clip_store = open_clip_store(config, probe.cell)
    (clip,) = clip_store.list_clips(labelled=True)
    first_frame = next(sample_frames(clip_store.get_video_path(clip.id), base_model.manifest.preprocessing))
    red, _, blue = first_frame.pixels[16, 16]
    assert blue > red


def test_remapping_the_image_topic_is_rejected_if_the_config_names_cameras(probe, backbone, tmp_path):
    write_config(tmp_path, backbone, cell={"cameras": ["left", "right"]})
    recognizer_process = probe.start_node("recognizer", ros_arguments=["-r", "image:=/camera/raw"])
    assert recognizer_process.wait(60) == 1
    probe.wait_for_log("recognizer", "image_topic:=/camera/raw would be ignored")


def test_a_plc_receives_predictions_as_json_and_detects_when_they_stop(probe, config, backbone, tmp_path):
    port = config.broker.port
    write_config(tmp_path, backbone, broker={"port": port}, cell={"mqtt_decisions": True, "unknown_below": 0})
    authority = initialize_plant(config, [probe.cell])
    plc_settings = replace(
        ClientCredentials(config, probe.cell).connection_settings,
        credentials_path=write_reader_credentials(authority, tmp_path / "plc.pem"),
    )
    plc = FakePlc()
    heartbeats = plc.payloads["heartbeat"]

    def wait_for_heartbeat(on_poll=lambda: None, **expected_fields):
        def poll_heartbeat():
            on_poll()
            connection.process_events(plc, timeout_s=0)
            return heartbeats and expected_fields.items() <= heartbeats[-1].items()

        probe.wait_until(poll_heartbeat)

    with MosquittoBroker(authority, port), MqttConnection(plc_settings, hint="") as connection:
        recognizer_process = probe.start_node("recognizer")
        wait_for_heartbeat(online=True, recognising=False)
        camera = probe.create_camera()
        actions = probe.predict_frames(camera, make_frames("red", 6))
        wait_for_heartbeat(lambda: probe.predict_frames(camera, make_frames("red", 1)), recognising=True)
        wait_for_heartbeat(online=True, recognising=False)
        recognizer_process.kill()
        wait_for_heartbeat(online=False)

    action_payloads = plc.payloads["action"][:6]
    assert [payload["label"] for payload in action_payloads] == [action.label for action in actions]
    assert {payload["cell"] for payload in action_payloads} == {probe.cell}
    assert action_payloads[0]["time_s"] == 1000.2
    assert plc.payloads["segment"][0]["label"] == actions[-1].label
    assert action_payloads[-1]["people"] == [
        {
            "track_id": 0,
            "box": [0, 0, 1, 1],
            "label": actions[-1].label,
            "score": actions[-1].score,
            "zone": "",
        }
    ]
    # The last heartbeat is the last will, which has no counter.
    counts = [heartbeat["count"] for heartbeat in heartbeats[:-1]]
    assert counts == list(range(counts[0], counts[-1] + 1))
