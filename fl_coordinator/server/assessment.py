"""Assessing each client: whether it can take part in a run, with how many clips, and if not, why."""

from collections.abc import Iterable
from dataclasses import dataclass

from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from fl_coordinator.protocol.messages import ClientStatus, hash_label_id
from fl_coordinator.server.client_manager import ClientManager
from fl_coordinator.server.compatibility import select_plant_hash
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.storage.registry import StoredVersion

_CONFIG_HINT = "Give it the same plant.yaml as the coordinator."
_MAX_NAMED_ACTIONS = 5


@dataclass(frozen=True)
class ClientAssessment:
    """The coordinator's conclusions about one enrolled client. The texts are sentences for users."""

    is_online: bool = False
    clip_count: int = 0
    """The clips that a run would use. Those of an action that the plant lacks are not among them."""
    has_duplicate_identity: bool = False
    fault: str | None = None
    """Why its status cannot be read, or the error that it says keeps it from training."""
    model_mismatch: str | None = None
    """How its model differs from the plant's, which keeps it from training."""
    action_mismatch: str | None = None
    """How its actions differ from the plant's. It still trains on those that the plant has."""

    @property
    def config_error(self) -> str | None:
        """How the client's config differs from the plant's, with a hint."""
        mismatch = self.model_mismatch or self.action_mismatch
        return f"{mismatch} {_CONFIG_HINT}" if mismatch else None

    @property
    def exclusion_reason(self) -> str | None:
        """Why the client cannot take part in a run now, or None if it can."""
        if self.fault:
            return self.fault
        if not self.is_online:
            return "It is not connected."
        if self.has_duplicate_identity:
            return "Another cell has the same identity."
        if self.model_mismatch:
            return self.config_error
        if self.clip_count < MIN_CLIP_COUNT:
            reason = f"It has {self.clip_count} usable labelled clips, and needs {MIN_CLIP_COUNT}."
            return f"{reason} {self.config_error}" if self.config_error else reason
        return None


@dataclass(frozen=True)
class PlantAssessment:
    """The plant's compatibility hash, if it is known, and the assessment of each enrolled client by id."""

    compatibility_hash: str | None
    clients: dict[str, ClientAssessment]

    def get_client_notes(self) -> dict[str, str]:
        """Return a report's note for each client that cannot take part, or whose actions differ."""
        notes = {}
        for client_id, client in self.clients.items():
            if client.exclusion_reason:
                notes[client_id] = f"It was left out. {client.exclusion_reason}"
            elif client.config_error:
                notes[client_id] = client.config_error
        return notes


class ClientAssessor:
    """Compares the clients of `client_manager` with `plan`."""

    def __init__(self, plan: TrainingPlan, client_manager: ClientManager) -> None:
        self._plan = plan
        self._client_manager = client_manager
        self._label_digests = {hash_label_id(label.id) for label in plan.labels}

    def assess_plant(self, served_model: StoredVersion | None, now_s: float) -> PlantAssessment:
        """Assess every enrolled client at the monotonic time `now_s`."""
        client_manager = self._client_manager
        statuses = {
            client_id: status
            for client_id, status in client_manager.get_healthy_statuses().items()
            if not self._describe_heads_mismatch(status)
        }
        plant_hash = select_plant_hash(
            statuses, client_manager.enrolled_ids, self._plan.model_settings, served_model
        )
        clients = {
            client_id: self._assess_client(client_id, plant_hash, now_s)
            for client_id in sorted(client_manager.enrolled_ids)
        }
        return PlantAssessment(plant_hash, clients)

    def _assess_client(self, client_id: str, plant_hash: str | None, now_s: float) -> ClientAssessment:
        """Assess one client, given the plant's compatibility hash."""
        if invalid_status := self._client_manager.invalid_statuses.get(client_id):
            return ClientAssessment(invalid_status.is_recent(now_s), fault=invalid_status.reason)
        record = self._client_manager.records.get(client_id)
        if record is None:
            return ClientAssessment()
        status = record.status
        if status.is_faulty:
            return ClientAssessment(record.is_online(now_s), fault=status.error_message or "It has a fault.")
        model_mismatch = self._describe_heads_mismatch(status) or self._describe_model_mismatch(
            status, plant_hash
        )
        unknown_clip_count = self._count_clips_of_unknown_actions(status)
        return ClientAssessment(
            record.is_online(now_s),
            clip_count=0 if model_mismatch else max(status.clip_count - unknown_clip_count, 0),
            has_duplicate_identity=record.has_duplicate_identity(now_s),
            model_mismatch=model_mismatch,
            action_mismatch=self._describe_action_mismatch(status, unknown_clip_count),
        )

    def _describe_heads_mismatch(self, status: ClientStatus) -> str | None:
        """Return how a client's `night.heads` differs from the plant's, or None."""
        reported, expected = status.settings, self._plan.settings
        if reported and expected and reported.heads != expected.heads:
            return f"The cell's `night.heads` is {reported.heads}, and the plant's is {expected.heads}."
        return None

    def _describe_model_mismatch(self, status: ClientStatus, plant_hash: str | None) -> str | None:
        """Return the settings that give a client another model than the plant's, or None."""
        reported, expected = status.settings, self._plan.settings
        if status.compatibility_hash == plant_hash:
            return None
        if not reported or not expected:
            return "The cell's `model` settings or `night.recipe` differ from the plant's."
        sentences = [
            f"The cell's `{key}` is {reported.model.format_value(key)}, "
            f"and the plant's is {expected.model.format_value(key)}."
            for key in reported.model.list_differing_keys(expected.model)
        ]
        return " ".join(sentences) or (
            "The files of the cell's `model.backbone` differ from those of the plant's model. To change the "
            "plant's backbone while a cell is off, run `cefhri models rollback 0`."
        )

    def _count_clips_of_unknown_actions(self, status: ClientStatus) -> int:
        """Return how many of `status.clip_count` have an action that the plant lacks."""
        withheld_counts = status.withheld_clip_counts or {}
        return sum(
            clip_count - withheld_counts.get(digest, 0)
            for digest, clip_count in status.class_clip_counts.items()
            if digest not in self._label_digests
        )

    def _describe_action_mismatch(self, status: ClientStatus, unknown_clip_count: int) -> str | None:
        """Return how a client's actions differ from the plant's, or None."""
        sentences = []
        if status.settings and status.settings.action_ids is not None:
            client_ids = set(status.settings.action_ids)
            plant_ids = {label.id for label in self._plan.labels}
            if extra_ids := client_ids - plant_ids:
                sentences.append(f"The cell has actions that the plant lacks: {_format_ids(extra_ids)}.")
            if missing_ids := plant_ids - client_ids:
                sentences.append(f"The cell lacks actions that the plant has: {_format_ids(missing_ids)}.")
        if unknown_clip_count:
            sentences.append(f"{unknown_clip_count} clips are not used, since the plant lacks their action.")
        return " ".join(sentences) or None


def _format_ids(action_ids: Iterable[str]) -> str:
    """List the first few of `action_ids` in sorted order, and count the rest."""
    sorted_ids = sorted(action_ids)
    text = ", ".join(map(repr, sorted_ids[:_MAX_NAMED_ACTIONS]))
    omitted_count = len(sorted_ids) - _MAX_NAMED_ACTIONS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
