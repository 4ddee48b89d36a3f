"""The coordinator's Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fl_coordinator.errors import NetworkError
from fl_coordinator.monitoring.overview import ClientOverview, ClientState, PlantOverview
from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.server.status import CoordinatorStatus
from fl_coordinator.storage.reports import RunOutcome, RunReport


class _ClientGauge(NamedTuple):
    """A gauge with one sample for each client whose value is not None."""

    name: str
    help_text: str
    get_value: Callable[[ClientOverview], float | None]


_CLIENT_GAUGES = (
    _ClientGauge(
        "cefhri_cell_present",
        "1 if the cell was heard in the last minute.",
        lambda client: client.state != "absent",
    ),
    _ClientGauge(
        "cefhri_cell_trouble",
        "1 if it reports a fault, or refuses the served version.",
        lambda client: bool(client.error_message),
    ),
    _ClientGauge(
        "cefhri_cell_labelled_clips", "Its usable labelled clips.", lambda client: client.clip_count
    ),
    _ClientGauge("cefhri_cell_model_version", "The version that it serves.", lambda client: client.version),
    _ClientGauge(
        "cefhri_cell_certificate_expiry_timestamp_seconds",
        "When its certificate expires.",
        lambda client: client.certificate_expiry_s,
    ),
)


class MetricsCollector(Collector):
    """A snapshot of the metrics, so that the HTTP server's thread never reads the coordinator's state."""

    def __init__(self) -> None:
        self._families: list[Metric] = []

    def collect(self) -> list[Metric]:
        """Return the latest snapshot. Prometheus's client calls this for each scrape."""
        return self._families

    def update_snapshot(
        self, status: CoordinatorStatus, overview: PlantOverview, run_counts: Mapping[str, int]
    ) -> None:
        """Replace the snapshot. `run_counts` has the number of recorded runs for each outcome."""
        self._families = [
            _build_run_counter(run_counts),
            *_build_coordinator_gauges(status, overview),
            *_build_last_run_gauges(status.last_report),
            *_build_client_gauges(overview.clients),
        ]


@contextmanager
def serve_metrics(collector: MetricsCollector, host: str, port: int) -> Iterator[None]:
    """Serve `collector` over HTTP from a thread. Raise NetworkError if the address cannot be bound."""
    registry = CollectorRegistry()
    registry.register(collector)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise NetworkError(
            f"Metrics cannot be served at {host}:{port} ({error}).", hint="Change `metrics`."
        ) from error
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _build_gauge(name: str, help_text: str, value: float) -> Metric:
    """Build a gauge that has one sample and no labels."""
    return GaugeMetricFamily(name, help_text, float(value))


def _build_run_counter(run_counts: Mapping[str, int]) -> Metric:
    """Build the counter of recorded runs, with a sample for every outcome."""
    counter = CounterMetricFamily("cefhri_nights", "Nights that have ended.", labels=["outcome"])
    for outcome in get_args(RunOutcome):
        counter.add_metric([outcome], run_counts.get(outcome, 0))
    return counter


def _build_coordinator_gauges(status: CoordinatorStatus, overview: PlantOverview) -> list[Metric]:
    """Build the gauges for the broker connection, the served version and the active run."""
    run = overview.active_run
    round_number = run.round_number if run else 0
    pending_count = len(run.pending_clients) if run else 0
    is_connected = overview.is_broker_connected
    version_number = status.served_version_number
    return [
        _build_gauge("cefhri_broker_connected", "1 while the coordinator reaches its broker.", is_connected),
        _build_gauge("cefhri_model_version", "The version that cells are to serve.", version_number),
        _build_gauge("cefhri_model_pinned", "1 while that version is pinned.", status.is_pinned),
        _build_gauge("cefhri_night_round", "The open round, from 1; 0 between nights.", round_number),
        _build_gauge("cefhri_night_waiting_cells", "Cells that the open round waits for.", pending_count),
    ]


def _build_last_run_gauges(report: RunReport | None) -> list[Metric]:
    """Build the gauges for the last run and its promotion gate. All are 0 before the first run."""
    end_time_s = report.end_time_s if report else 0
    duration_s = report.end_time_s - report.start_time_s if report else 0
    noted_count = len(report.notes) if report else 0
    evaluation = PairedEvaluation.from_sum(report.evaluations.values() if report else [])
    candidate_count = evaluation.candidate_correct_count
    baseline_count = evaluation.baseline_correct_count
    return [
        _build_gauge("cefhri_last_night_end_timestamp_seconds", "When the last night ended.", end_time_s),
        _build_gauge("cefhri_last_night_duration_seconds", "How long it took.", duration_s),
        _build_gauge("cefhri_last_night_noted_cells", "Cells that it left out or bounded.", noted_count),
        _build_gauge("cefhri_gate_clips", "Held-out clips in its gate.", evaluation.clip_count),
        _build_gauge("cefhri_gate_candidate_correct", "Of those, the candidate's.", candidate_count),
        _build_gauge("cefhri_gate_served_correct", "Of those, the served model's.", baseline_count),
    ]


def _build_client_gauges(clients: Mapping[str, ClientOverview]) -> Iterator[Metric]:
    """Yield the number of clients in each state, and then each of `_CLIENT_GAUGES`."""
    state_counts = GaugeMetricFamily("cefhri_cells", "Enrolled cells, by state.", labels=["state"])
    for state in get_args(ClientState):
        state_counts.add_metric([state], sum(client.state == state for client in clients.values()))
    yield state_counts
    for gauge in _CLIENT_GAUGES:
        family = GaugeMetricFamily(gauge.name, gauge.help_text, labels=["cell"])
        for client_id, client in clients.items():
            value = gauge.get_value(client)
            if value is not None:
                family.add_metric([client_id], value)
        yield family
