"""The JSON that is sent and stored, pinned to what the first release encodes. Never edit these literals."""

import pytest

from fl_coordinator.errors import ProtocolError
from fl_coordinator.monitoring.overview import ActionOverview, ClientOverview, PlantOverview, RunOverview
from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.protocol import messages
from fl_coordinator.protocol.messages import (
    BlobReference,
    ClientStatus,
    Label,
    LocalTrainingConfig,
    ModelVersion,
    ServerMessage,
    Task,
    TaskReply,
    WeightsReference,
    hash_label_id,
)
from fl_coordinator.protocol.transfer import ChunkRequest, encode_chunks
from fl_coordinator.protocol.wire_model import WireModel
from fl_coordinator.storage.registry import VersionSelection
from fl_coordinator.storage.reports import RoundRecord, RunReport, UpdateRecord

RELEASED_JSON = {
    "blob": ('{"sha256":"abababababababababababababababababababababababababababababababab","size":7}'),
    "label": ('{"id":"pick","name":"Pick ü"}'),
    "weights": (
        '{"basis":"hash","labels":[{"id":"pick","name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}}'
    ),
    "training_defaults": (
        '{"trained":["adapters.*"],"head":"solved","epochs":1,"batch_clips":4,"learning_rate":0.001,'
        '"pull":0.0,"sparse":true,"held_out":0.2}'
    ),
    "training": (
        '{"trained":["w"],"head":"decoder","epochs":2,"batch_clips":8,"learning_rate":0.01,"pull":0.1,'
        '"sparse":false,"turn_batches":5,"held_out":0.3}'
    ),
    "version_defaults": (
        '{"number":3,"weights":{"basis":"hash","labels":[{"id":"pick","name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}}}'
    ),
    "version": (
        '{"number":3,"weights":{"basis":"hash","labels":[{"id":"pick","name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}},'
        '"night":"run"}'
    ),
    "task_defaults": (
        '{"id":"run-0","night":"run","phase":"head","weights":{"basis":"hash","labels":[{"id":"pick",'
        '"name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}},'
        '"training":{"trained":["adapters.*"],"head":"solved","epochs":1,"batch_clips":4,'
        '"learning_rate":0.001,"pull":0.0,"sparse":true,"held_out":0.2},"seed":9,"round":0,"rounds":0,'
        '"turn":0,"share":1.0}'
    ),
    "task": (
        '{"id":"run-1","night":"run","phase":"check","weights":{"basis":"hash","labels":[{"id":"pick",'
        '"name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}},'
        '"training":{"trained":["adapters.*"],"head":"solved","epochs":1,"batch_clips":4,'
        '"learning_rate":0.001,"pull":0.0,"sparse":true,"held_out":0.2},"seed":9,"round":1,"rounds":6,'
        '"turn":2,"share":0.5}'
    ),
    "server_message_defaults": ('{"protocol":1,"instance":"i1","forced":false,"twin":false}'),
    "server_message": (
        '{"protocol":1,"instance":"i1","version":{"number":3,"weights":{"basis":"hash","labels":[{'
        '"id":"pick","name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}},'
        '"night":"run"},"forced":true,"task":{"id":"run-1","night":"run","phase":"check","weights":{'
        '"basis":"hash","labels":[{"id":"pick","name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}},'
        '"training":{"trained":["adapters.*"],"head":"solved","epochs":1,"batch_clips":4,'
        '"learning_rate":0.001,"pull":0.0,"sparse":true,"held_out":0.2},"seed":9,"round":1,"rounds":6,'
        '"turn":2,"share":0.5},"twin":true,"certificate":"PEM"}'
    ),
    "reply_defaults": ('{"task":"run-1","clips":0}'),
    "reply": (
        '{"task":"run-1","clips":12,"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7},'
        '"error":"failed"}'
    ),
    "status_defaults": (
        '{"protocol":1,"instance":"i1","basis":"hash","clips":12,"labelling":"d1","labelled":{},'
        '"holds":"v0","busy":false,"expires":99}'
    ),
    "status": (
        '{"protocol":1,"instance":"i1","basis":"hash","clips":12,"labelling":"d1","labelled":{'
        '"8ce33c6c":11},"holds":"v0","busy":true,"expires":99,"refuses":"v1","trouble":"full","reply":{'
        '"task":"run-1","clips":12,"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7},'
        '"error":"failed"}}'
    ),
    "chunk_request": (
        '{"sha256":"abababababababababababababababababababababababababababababababab","chunks":[0,2]}'
    ),
    "report_defaults": (
        '{"outcome":"skipped","detail":"Skipped.","night":"","started":0.0,"ended":0.0,"inputs":{},'
        '"rounds":[],"evidence":{},"rival":0,"learnt":[],"contributors":{}}'
    ),
    "report": (
        '{"outcome":"promoted","detail":"Promoted.","night":"run","window":"2030-01-15","started":1.5,'
        '"ended":2.5,"inputs":{"press":"d2"},"rounds":[{"task":"run-0","phase":"head","parts":{"press":{'
        '"sha256":"cd","bytes":7,"clips":12,"weight":11.5,"scale":1.0}},"notes":{"lathe":"Late."}}],'
        '"evidence":{"press":{"clips":10,"both":5,"better":3,"worse":1,"added_error":-0.5,"share":1.0}},'
        '"rival":2,"version":{"number":3,"weights":{"basis":"hash","labels":[{"id":"pick",'
        '"name":"Pick ü"}],"tensors":{'
        '"sha256":"abababababababababababababababababababababababababababababababab","size":7}},'
        '"night":"run"},"learnt":["pick"],"contributors":{"press":12}}'
    ),
    "selection": ('{"number":2,"by_hand":true,"pinned":false,"waiting":3}'),
    "overview_defaults": ('{"broker":false,"cells":{},"actions":{}}'),
    "overview": (
        '{"broker":true,"trouble":"full","cells":{"press":{"state":"busy","clips":12,"version":3,'
        '"certificate_expires":99,"trouble":"slow"}},"actions":{"pick":{"clips":11,"cells":1}},"night":{'
        '"started":1.5,"phase":"train","round":2,"rounds":9,"waiting":["press"]},"obstacle":"no cell"}'
    ),
}
RELEASED_TAGS = {"version_defaults": "v0003-e40701c3b729", "version": "v0003-0c36a9e47567"}
RELEASED_CHUNK_HEX = (
    "332a5979abababababababababababababababababababababababababababababababab0000000074656e736f7273"
)

BLOB = BlobReference(sha256="ab" * 32, size_bytes=7)
LABEL = Label(id="pick", name="Pick ü")
WEIGHTS = WeightsReference(compatibility_hash="hash", labels=(LABEL,), blob=BLOB)
VERSION = ModelVersion(number=3, weights=WEIGHTS, run_id="run")
TRAINING = LocalTrainingConfig(trainable_patterns=("adapters.*",))
TASK = Task(
    id="run-1",
    run_id="run",
    phase="check",
    weights=WEIGHTS,
    training=TRAINING,
    seed=9,
    round_index=1,
    max_rounds=6,
    turn_index=2,
    statistics_weight=0.5,
)
REPLY = TaskReply(task_id="run-1", clip_count=12, blob=BLOB, error_message="failed")
STATUS_FIELDS = {
    "instance_id": "i1",
    "compatibility_hash": "hash",
    "clip_count": 12,
    "labels_digest": "d1",
    "installed_tag": "v0",
    "certificate_expiry_s": 99,
}
ROUND_RECORD = RoundRecord(
    task_id="run-0",
    phase="head",
    updates={"press": UpdateRecord(sha256="cd", size_bytes=7, clip_count=12, weight=11.5)},
    notes={"lathe": "Late."},
)
EVALUATION = PairedEvaluation(
    clip_count=10, both_correct_count=5, improved_count=3, regressed_count=1, brier_score_delta=-0.5
)
CLIENT_OVERVIEW = ClientOverview(
    state="busy", clip_count=12, version=3, certificate_expiry_s=99, error_message="slow"
)

MODELS = {
    "blob": BLOB,
    "label": LABEL,
    "weights": WEIGHTS,
    "training_defaults": TRAINING,
    "training": LocalTrainingConfig(
        trainable_patterns=("w",),
        head_mode="decoder",
        epochs=2,
        batch_size=8,
        learning_rate=0.01,
        proximal_mu=0.1,
        sparsify_updates=False,
        batches_per_turn=5,
        holdout_fraction=0.3,
    ),
    "version_defaults": ModelVersion(number=3, weights=WEIGHTS),
    "version": VERSION,
    "task_defaults": Task(id="run-0", run_id="run", phase="head", weights=WEIGHTS, training=TRAINING, seed=9),
    "task": TASK,
    "server_message_defaults": ServerMessage(instance_id="i1"),
    "server_message": ServerMessage(
        instance_id="i1",
        version=VERSION,
        is_forced=True,
        task=TASK,
        has_duplicate_identity=True,
        renewed_certificate="PEM",
    ),
    "reply_defaults": TaskReply(task_id="run-1"),
    "reply": REPLY,
    "status_defaults": ClientStatus(**STATUS_FIELDS, is_busy=False),
    "status": ClientStatus(
        **STATUS_FIELDS,
        class_clip_counts={hash_label_id("pick"): 11},
        is_busy=True,
        rejected_tag="v1",
        error_message="full",
        reply=REPLY,
    ),
    "chunk_request": ChunkRequest(sha256="ab" * 32, chunk_indices=(0, 2)),
    "report_defaults": RunReport(outcome="skipped", detail="Skipped."),
    "report": RunReport(
        outcome="promoted",
        detail="Promoted.",
        run_id="run",
        window_name="2030-01-15",
        start_time_s=1.5,
        end_time_s=2.5,
        input_digests={"press": "d2"},
        rounds=(ROUND_RECORD,),
        evaluations={"press": EVALUATION},
        baseline_version=2,
        version=VERSION,
        trained_label_ids=("pick",),
        contributors={"press": 12},
    ),
    "selection": VersionSelection(number=2, is_manual=True, is_pinned=False, pending_number=3),
    "overview_defaults": PlantOverview(),
    "overview": PlantOverview(
        is_broker_connected=True,
        error_message="full",
        clients={"press": CLIENT_OVERVIEW},
        actions={"pick": ActionOverview(clip_count=11, client_count=1)},
        active_run=RunOverview(
            start_time_s=1.5, phase="train", round_number=2, max_rounds=9, pending_clients=("press",)
        ),
        blocking_reason="no cell",
    ),
}


@pytest.mark.parametrize("name", RELEASED_JSON)
def test_encode_produces_the_released_bytes(name):
    assert MODELS[name].encode() == RELEASED_JSON[name].encode()


@pytest.mark.parametrize("name", RELEASED_JSON)
def test_decode_reads_the_released_bytes(name):
    expected = MODELS[name]
    assert type(expected).decode(RELEASED_JSON[name].encode()) == expected


@pytest.mark.parametrize("name", RELEASED_TAGS)
def test_version_tag_is_the_released_one(name):
    assert MODELS[name].tag == RELEASED_TAGS[name]


def test_chunk_has_the_released_layout():
    chunks = encode_chunks(MODELS["chunk_request"], {BLOB.sha256: b"tensors"})
    assert [chunk.hex() for chunk in chunks] == [RELEASED_CHUNK_HEX]


def test_every_message_type_is_pinned():
    message_types = {
        model_type for model_type in WireModel.__subclasses__() if model_type.__module__ == messages.__name__
    }
    assert message_types <= {type(model) for model in MODELS.values()}


def test_decode_does_not_accept_field_names_in_place_of_aliases():
    with pytest.raises(ProtocolError, match="instance Field required"):
        ServerMessage.decode(b'{"instance_id":"i1"}')
