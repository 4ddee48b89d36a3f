"""The messages that clients and the coordinator exchange.

Each side repeats its whole state, and the receiver of tensors requests them. So the broker stores nothing,
and a lost message only costs time.
"""

import hashlib
import re
from typing import Literal

from pydantic import Field

from fl_coordinator.protocol.settings import SharedSettings
from fl_coordinator.protocol.wire_model import ClipCount, Count, Sha256, Text, Token, WireModel
from fl_coordinator.serialization.tensors import MAX_BLOB_BYTES

Phase = Literal["head", "check", "train", "score"]
"""What clients do in a round: sum head statistics, cross-validate, train, or evaluate the candidate."""

HeadMode = Literal["solved", "trained", "private", "decoder"]
"""How the head is fitted.

- solved: in closed form, by the coordinator, from the clients' summed statistics.
- trained: by SGD and averaging, as in the paper, with dense updates in float32.
- private: in closed form, by each client for itself.
- decoder: by gradient descent, by each client for itself.
"""


class BlobReference(WireModel):
    """The checksum and size of packed tensors, which their sender provides in chunks on request."""

    sha256: Sha256
    size_bytes: int = Field(gt=0, le=MAX_BLOB_BYTES, alias="size")

    @classmethod
    def from_bytes(cls, data: bytes) -> "BlobReference":
        """Compute the reference to the blob `data`."""
        return cls(sha256=hashlib.sha256(data).hexdigest(), size_bytes=len(data))


class Label(WireModel):
    """A class of the model: an action's stable id and its display name."""

    id: str
    name: str


class LocalTrainingConfig(WireModel):
    """The hyperparameters of a client's local training."""

    trainable_patterns: tuple[str, ...] = Field(alias="trained")
    """Shell-style patterns that match the names of the tensors to train."""
    head_mode: HeadMode = Field("solved", alias="head")
    epochs: int = Field(1, ge=1)
    batch_size: int = Field(4, ge=1, alias="batch_clips")
    """In clips."""
    learning_rate: float = Field(1e-3, gt=0)
    proximal_mu: float = Field(0, ge=0, alias="pull")
    """FedProx's mu: the weight of the penalty for moving away from the broadcast tensors."""
    sparsify_updates: bool = Field(True, alias="sparse")
    """Whether a client sends only the top-k entries of its update. For solved and private heads."""
    batches_per_turn: int | None = Field(None, ge=1, alias="turn_batches")
    """If set, training is sequential: one client at a time trains this many batches, with no averaging."""
    holdout_fraction: float = Field(0.2, ge=0, le=0.5, alias="held_out")
    """The largest fraction of each label's clips that a client reserves for the promotion gate."""


class WeightsReference(WireModel):
    """A model, as a head and parameter deltas from the base model that has `compatibility_hash`."""

    compatibility_hash: str = Field(alias="basis")
    labels: tuple[Label, ...]
    blob: BlobReference = Field(alias="tensors")


class ModelVersion(WireModel):
    """A numbered model that has passed the promotion gate."""

    number: Count
    weights: WeightsReference
    run_id: str | None = Field(None, alias="night")
    """Set if the heads stay on the clients, since two such versions can have the same shared tensors."""

    @property
    def tag(self) -> str:
        """A unique name. It distinguishes versions with equal numbers, as after the loss of a registry."""
        return f"v{self.number:04d}-{hashlib.sha256(self.encode()).hexdigest()[:12]}"


class Task(WireModel):
    """A client's work in one round of a training run."""

    id: str
    run_id: str = Field(alias="night")
    phase: Phase
    weights: WeightsReference
    training: LocalTrainingConfig
    seed: Count
    round_index: Count = Field(0, alias="round")
    """The number of training rounds before this one."""
    max_rounds: Count = Field(0, alias="rounds")
    """The maximum number of training rounds in the run."""
    turn_index: Count = Field(0, alias="turn")
    """In sequential training, the number of turns that this client has already had in the round."""
    statistics_weight: float = Field(1, gt=0, le=1, alias="share")
    """In cross-validation, the factor by which this client's statistics entered the pooled statistics."""


class ServerMessage(WireModel):
    """The coordinator's complete state for one client. It is sent with the plant's signature."""

    protocol: Literal[1] = 1
    instance_id: Token = Field(alias="instance")
    """Copied from the client's status, so that no message from before its start can be replayed to it."""
    version: ModelVersion | None = None
    """The version to serve. None is version 0, the base model."""
    is_forced: bool = Field(False, alias="forced")
    """Whether an operator selected `version`, in which case the client installs it without evaluating it."""
    task: Task | None = None
    has_duplicate_identity: bool = Field(False, alias="twin")
    """Whether another client is using this client's credentials."""
    renewed_certificate: str | None = Field(None, alias="certificate")
    """A PEM chain that expires later than the one that the client reported."""
    config_error: Text | None = Field(None, alias="trouble")
    """How the client's config differs from the plant's."""


class TaskReply(WireModel):
    """A client's result for a task: a reference to its tensors, or an error message."""

    task_id: Token = Field(alias="task")
    clip_count: ClipCount = Field(0, alias="clips")
    blob: BlobReference | None = Field(None, alias="tensors")
    error_message: Text | None = Field(None, alias="error")


class ClientStatus(WireModel):
    """A client's complete state, which also serves as its heartbeat."""

    protocol: Literal[1] = 1
    instance_id: Token = Field(alias="instance")
    """A random id that is generated at each start of the client."""
    compatibility_hash: Token = Field(alias="basis")
    clip_count: ClipCount = Field(alias="clips")
    """The number of labelled clips that the client can use."""
    labels_digest: Token = Field(alias="labelling")
    """Changes whenever the label of a clip does."""
    class_clip_counts: dict[Token, ClipCount] = Field({}, alias="labelled")
    """The number of clips that operators have labelled with each action, keyed by `hash_label_id`."""
    installed_tag: Token = Field(alias="holds")
    """The tag of the version that the client has installed."""
    is_busy: bool = Field(alias="busy")
    certificate_expiry_s: int = Field(ge=0, lt=1 << 34, alias="expires")
    """As Unix time."""
    rejected_tag: Token | None = Field(None, alias="refuses")
    """The tag of a version that is clearly worse on this client's clips."""
    error_message: Text | None = Field(None, alias="trouble")
    reply: TaskReply | None = None
    settings: SharedSettings | None = None
    withheld_clip_counts: dict[Token, ClipCount] | None = Field(None, alias="withheld")
    """The part of each of `class_clip_counts` that is not in `clip_count`, where that is not 0."""
    is_faulty: bool | None = Field(None, alias="faulty")
    """True if `error_message` keeps the client from training."""
    forgotten_count: Count | None = Field(None, alias="forgotten")
    """How many of the clips that it has ever trained on were forgotten, if any."""
    stale_run_id: Token | None = Field(None, alias="stale")
    """The latest run that the client trained in, if a label that it used there has changed since."""


def hash_label_id(label_id: str) -> str:
    """Return a digest of `label_id` that is short enough for a status to hold a thousand."""
    return hashlib.sha256(label_id.encode()).hexdigest()[:8]


def parse_version_number(tag: str) -> int | None:
    """Return the version number in a `ModelVersion.tag`, or None if `tag` has another form."""
    match = re.match(r"v(\d+)-", tag)
    return int(match[1]) if match else None
