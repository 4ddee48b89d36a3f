"""The state of a training run in progress. It is the run's checkpoint, and the aliases are its keys."""

import functools
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from fl_coordinator.protocol.messages import ModelVersion
from fl_coordinator.protocol.settings import ModelSettings
from fl_coordinator.server.schedule import WindowOccurrence
from fl_coordinator.storage.reports import RoundRecord, RunOutcome, RunReport
from fl_coordinator.strategies.base import Strategy
from fl_coordinator.strategies.registry import get_strategy_type

_KIND_KEY = "kind"


@functools.cache
def _get_type_adapter(strategy_type: type) -> TypeAdapter[Strategy]:
    """Return the pydantic adapter of a strategy class."""
    return TypeAdapter(strategy_type)


def _serialize_strategy(strategy: Strategy, info: SerializationInfo) -> dict[str, Any]:
    """Return the JSON fields of `strategy`, tagged with its `kind`. Its arrays go into `info.context`."""
    adapter = _get_type_adapter(type(strategy))
    fields = adapter.dump_python(strategy, mode="json", by_alias=True, context=info.context, warnings="error")
    return {_KIND_KEY: strategy.kind, **fields}


def _deserialize_strategy(fields: object, info: ValidationInfo) -> Strategy:
    """Rebuild a strategy as the registered class that its `kind` names."""
    if not isinstance(fields, dict) or not isinstance(fields.get(_KIND_KEY), str):
        raise ValueError(f"A checkpoint's strategy must be an object with a string under {_KIND_KEY!r}.")
    adapter = _get_type_adapter(get_strategy_type(fields[_KIND_KEY]))
    return adapter.validate_python(fields, context=info.context)


_TaggedStrategy = Annotated[
    Strategy, PlainValidator(_deserialize_strategy), PlainSerializer(_serialize_strategy)
]


@dataclass(frozen=True)
class RunSpec:
    """The scheduler's decision to start a run: with which clients, and within which window."""

    compatibility_hash: Annotated[str, Field(alias="basis")]
    input_digests: Annotated[dict[str, str], Field(alias="inputs")]
    """The run's clients by id, each with a digest of its labels and settings."""
    window_name: Annotated[str | None, Field(alias="window")]
    """The window that was open at the start, if any."""
    enforced_window: Annotated[WindowOccurrence | None, Field(alias="span")]
    """The window within which the run must end. None if it was requested, or the plan has no window."""
    client_notes: Annotated[dict[str, str], Field(alias="notes")] = field(default_factory=dict)
    """For the report: why an enrolled client is not among the run's, or not with all its clips."""
    model_settings: Annotated[ModelSettings | None, Field(alias="settings")] = None


@dataclass
class RunState:
    """All that is needed to resume a run at the start of a round."""

    strategy: Annotated[_TaggedStrategy, Field(alias="night")]
    spec: Annotated[RunSpec, Field(alias="start")]
    started_at: Annotated[float, Field(alias="started")]
    """Unix time in seconds."""
    baseline_version: Annotated[int, Field(alias="rival")]
    """The number of the version that was served at the start."""
    seed: int
    sampled_ids: Annotated[tuple[str, ...], Field(alias="cells")] = ()
    """The participants of the open round. Empty between two rounds."""
    absent_ids: Annotated[set[str], Field(alias="missed")] = field(default_factory=set)
    """The clients that timed out or reported an error in any round."""
    rounds: list[RoundRecord] = field(default_factory=list)
    report_notes: Annotated[list[str], Field(alias="remarks")] = field(default_factory=list)
    """Sentences that say why training ended early, or began again."""
    forgotten_counts: Annotated[dict[str, int], Field(alias="forgotten")] = field(default_factory=dict)
    """Each client's `ClientStatus.forgotten_count` at the start, where it is not 0."""
    is_warm_start: Annotated[bool, Field(alias="warm")] = True
    """Whether the run may have started from the served version's tensors."""
    restart_count: Annotated[int, Field(alias="restarts")] = 0
    """How often the run began again, because a client had retracted clips."""

    def create_report(
        self, outcome: RunOutcome, detail: str, version: ModelVersion | None = None
    ) -> RunReport:
        """Return the run's report, without its end time. `version` is the promoted candidate, if any."""
        # An absent client has clips that were not trained on. Without its digest, they trigger another run.
        input_digests = {
            client_id: digest
            for client_id, digest in self.spec.input_digests.items()
            if client_id not in self.absent_ids
        }
        return RunReport(
            outcome=outcome,
            detail=detail,
            run_id=self.strategy.run_id,
            window_name=self.spec.window_name,
            start_time_s=self.started_at,
            input_digests=input_digests,
            rounds=tuple(self.rounds),
            evaluations=self.strategy.evaluations,
            baseline_version=self.baseline_version,
            version=version,
            trained_label_ids=tuple(sorted(self.strategy.trained_label_ids)),
            contributors=self.strategy.contributors,
            client_notes=self.spec.client_notes or None,
            model_settings=self.spec.model_settings,
            forgotten_counts=self.forgotten_counts or None,
        )
