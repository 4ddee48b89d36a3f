"""The records that the registry stores for each training run."""

from typing import Literal

from pydantic import Field

from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.protocol.messages import ModelVersion, Phase
from fl_coordinator.protocol.settings import ModelSettings
from fl_coordinator.protocol.wire_model import WireModel

RunOutcome = Literal["promoted", "dropped", "failed", "skipped"]


class UpdateRecord(WireModel):
    """How a client's update entered a round's mean, which is sum(weight * scale * update) / sum(weight)."""

    sha256: str
    size_bytes: int = Field(alias="bytes")
    clip_count: int = Field(alias="clips")
    weight: float
    scale: float = 1


class RoundRecord(WireModel):
    """The updates that one round aggregated, by client id."""

    task_id: str = Field(alias="task")
    phase: Phase
    updates: dict[str, UpdateRecord] = Field(alias="parts")
    notes: dict[str, str]
    """For each client that was excluded or whose update was bounded, the reason."""


class RunReport(WireModel):
    """The result of a training run that has ended or was skipped. Times are Unix times."""

    outcome: RunOutcome
    detail: str
    """The outcome and its reason, for the operator."""
    run_id: str = Field("", alias="night")
    window_name: str | None = Field(None, alias="window")
    """The occurrence of the training window in which the run started."""
    start_time_s: float = Field(0, alias="started")
    end_time_s: float = Field(0, alias="ended")
    input_digests: dict[str, str] = Field({}, alias="inputs")
    """For each client, a digest of the labels and settings that it trained with."""
    rounds: tuple[RoundRecord, ...] = ()
    evaluations: dict[str, PairedEvaluation] = Field({}, alias="evidence")
    """For each client, how the candidate compared with the baseline on its held-out clips."""
    baseline_version: int = Field(0, alias="rival")
    """The number of the version that was served when the run started."""
    version: ModelVersion | None = None
    """The new version, if the outcome is "promoted"."""
    trained_label_ids: tuple[str, ...] = Field((), alias="learnt")
    """The ids of the labels that had training clips."""
    contributors: dict[str, int] = Field({})
    """The clip count of each client that the candidate was trained on."""
    client_notes: dict[str, str] | None = Field(None, alias="cells")
    """For each enrolled client that could not take part, or not with all its clips, the reason."""
    model_settings: ModelSettings | None = Field(None, alias="settings")
    """The settings that the run's clients reported."""
    forgotten_counts: dict[str, int] | None = Field(None, alias="forgotten")
    """Each client's `ClientStatus.forgotten_count` at the start. The candidate is free of those clips."""

    @property
    def notes(self) -> dict[str, str]:
        """For each client that has notes, the one from the earliest round, or else from the start."""
        notes = dict(self.client_notes or {})
        for round_record in reversed(self.rounds):
            notes |= round_record.notes
        return notes
