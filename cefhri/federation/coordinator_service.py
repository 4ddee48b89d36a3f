"""The coordinator's process: its state machine, broker, MQTT connection, overview file, metrics and page."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cefhri.config.settings import Config
from cefhri.errors import EXPECTED_ERRORS, describe_error, format_error
from cefhri.federation.credentials import write_private_file
from cefhri.federation.shared_settings import build_shared_settings
from cefhri.storage.process_lock import acquire_process_lock, is_process_lock_held
from edge_models.utils.files import atomic_write
from fl_coordinator.errors import CoordinatorError, NetworkError, ProtocolError
from fl_coordinator.monitoring.metrics import MetricsCollector, serve_metrics
from fl_coordinator.monitoring.overview import PlantOverview
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.protocol.interfaces import MessageHandler, Transport
from fl_coordinator.protocol.limits import LOOPBACK_HOST
from fl_coordinator.server.coordinator import Coordinator
from fl_coordinator.server.observer import RunObserver
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.storage.database import get_marker_path
from fl_coordinator.storage.members import MemberStore
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.mqtt_connection import ConnectionSettings, MqttConnection

OVERVIEW_INTERVAL_S = 1.0
_BROKER_HINT = "Start it, or check `broker` in the config."


@dataclass(frozen=True)
class ServiceHooks:
    """Extension points for benchmarks and tests, which observe rounds and inject faults."""

    wrap_transport: Callable[[Transport], Transport] | None = None
    """Wraps what the coordinator sends through, to alter outgoing messages or the chunk size."""
    wrap_handler: Callable[[MessageHandler], MessageHandler] | None = None
    """Wraps the coordinator as the connection sees it, to drop, duplicate or corrupt incoming messages."""
    observers: Sequence[RunObserver] = ()
    clock: Callable[[], float] = time.time
    """Returns the coordinator's Unix time."""


_NO_HOOKS = ServiceHooks()


class CoordinatorService:
    """A coordinator and its resources, which `exit_stack` releases. Use `start_coordinator_service`.

    Attributes:
        broker: The coordinator's own broker, or None if the config names an external one.
        overview: The latest overview. Any thread may read it.
    """

    def __init__(
        self,
        config: Config,
        plan: TrainingPlan,
        registry_path: Path,
        hooks: ServiceHooks,
        exit_stack: ExitStack,
    ) -> None:
        self.broker: MosquittoBroker | None = None
        self.overview = PlantOverview()
        self._config = config
        self._credentials_path = config.coordinator_directory / "credentials.pem"
        self._next_overview_s = 0.0
        self._metrics = MetricsCollector()
        self._authority = open_authority(config)

        exit_stack.enter_context(
            acquire_process_lock(config.registry_path, f"A coordinator for {config.plant}")
        )
        self._registry = ModelRegistry(registry_path)
        self._registry.verify_integrity()
        self._count_runs = functools.lru_cache(maxsize=1)(
            lambda *last_run_numbers: self._registry.count_runs_by_outcome()
        )
        _get_overview_path(config).unlink(missing_ok=True)
        # A leftover overview would count as evidence of a registry, which this service may not have opened.
        exit_stack.callback(_get_overview_path(config).unlink, missing_ok=True)
        if config.metrics.port:
            exit_stack.enter_context(serve_metrics(self._metrics, config.metrics.host, config.metrics.port))
        self._refresh_credentials()
        if not config.broker.external:
            host, port = config.broker.address
            self.broker = exit_stack.enter_context(MosquittoBroker(self._authority, port, host))

        self.connection = exit_stack.enter_context(
            MqttConnection(self._get_connection_settings(), _BROKER_HINT)
        )
        transport = hooks.wrap_transport(self.connection) if hooks.wrap_transport else self.connection
        self.coordinator = Coordinator(
            plan,
            self._registry,
            self._authority,
            transport,
            clock=hooks.clock,
            on_members_changed=self._refresh_credentials,
            observers=hooks.observers,
        )
        self._handler = hooks.wrap_handler(self.coordinator) if hooks.wrap_handler else self.coordinator

    def run_until(self, should_stop: Callable[[], object]) -> None:
        """Run the event loop until `should_stop()` is true, keeping the broker and the overview up."""
        while not should_stop():
            self.connection.process_events(self._handler)
            now_s = time.monotonic()
            if now_s >= self._next_overview_s:
                self._next_overview_s = now_s + OVERVIEW_INTERVAL_S
                broker_error = self._supervise_broker()
                # The coordinator reports a full disk itself.
                with suppress(OSError):
                    self._publish_overview(broker_error or self.connection.error, now_s)

    @contextmanager
    def serve_page(self) -> Iterator[str]:
        """Serve the plant's page from a thread, and yield its URL."""
        # Imported here, since the other commands start faster without FastAPI and uvicorn.
        from fl_coordinator.web.plant import PlantPage
        from fl_coordinator.web.server import serve_app

        config = self._config
        site = PlantPage(
            config.plant,
            self.coordinator.plan,
            config.registry_path,
            lambda: self.overview,
            config.night.tzinfo,
        ).site
        site.register_error_handler(EXPECTED_ERRORS, format_error)
        page_config = config.page
        with serve_app(
            site.app,
            page_config.host,
            page_config.port,
            config.coordinator_directory,
            page_config.certificate,
        ) as url:
            yield url

    def _get_connection_settings(self) -> ConnectionSettings:
        """Return the settings for the external broker or, over loopback, for the coordinator's own."""
        broker_config = self._config.broker
        host, port = broker_config.address
        ca_path = broker_config.ca_file
        if not broker_config.external:
            host = LOOPBACK_HOST
            ca_path = self._credentials_path
        return ConnectionSettings(host, port, self._config.plant, self._credentials_path, ca_path)

    def _supervise_broker(self) -> NetworkError | None:
        """Restart the coordinator's own broker if it has stopped. Return the error if that fails."""
        try:
            if self.broker:
                self.broker.restart_if_stopped()
        except (CoordinatorError, OSError) as error:
            return NetworkError(*describe_error(error))
        return None

    def _publish_overview(self, connection_error: NetworkError | None, now_s: float) -> None:
        """Update the metrics and, if the overview has changed, its file and `overview`."""
        status = self.coordinator.get_status(now_s)
        overview = PlantOverview.from_status(status, self.coordinator.plan.labels, connection_error)
        # The runs are counted again only when another has been recorded.
        run_counts = self._count_runs(*self._registry.list_run_numbers(limit=1))
        self._metrics.update_snapshot(status, overview, run_counts)
        if overview != self.overview:
            with atomic_write(_get_overview_path(self._config)) as temporary_path:
                temporary_path.write_bytes(overview.encode())
            self.overview = overview

    def _refresh_credentials(self) -> None:
        """Reload the broker's ACL, and reissue the broker's and the coordinator's certificates.

        The coordinator calls this when the members change, and hourly, so these certificates never expire.
        """
        if self.broker:
            self.broker.reload_config()
        write_private_file(self._credentials_path, self._authority.issue_credentials())


@contextmanager
def start_coordinator_service(
    config: Config,
    plan: TrainingPlan | None = None,
    registry_path: Path | None = None,
    *,
    hooks: ServiceHooks = _NO_HOOKS,
) -> Iterator[CoordinatorService]:
    """Start the plant's coordinator service, and stop it on exit. It works only within its `run_until`.

    `plan` and `registry_path` default to those of `config`.

    Raises:
        CredentialsError: If the plant has not been set up on this machine.
        StorageError: If its coordinator is already running.
        NetworkError: If the broker or the metrics server cannot be started.
    """
    plan = replace(plan or config.build_plan(), settings=build_shared_settings(config))
    with ExitStack() as exit_stack:
        yield CoordinatorService(config, plan, registry_path or config.registry_path, hooks, exit_stack)


def has_coordinator_files(config: Config) -> bool:
    """Return whether the plant was set up on this machine, even if one of its databases has been lost."""
    paths = (config.authority_path, get_marker_path(config.authority_path), config.registry_path)
    return any(path.exists() for path in paths)


def open_authority(config: Config) -> CertificateAuthority:
    """Open and verify the plant's certificate authority.

    Raises:
        CredentialsError: If the plant was not set up on this machine.
        CorruptedDatabaseError: If it was, and the authority's database is missing or corrupted.
    """
    if has_coordinator_files(config):
        with closing(MemberStore(config.authority_path)) as member_store:
            member_store.verify_integrity()
    return CertificateAuthority(config.authority_path, config.plant)


def open_registry(config: Config) -> ModelRegistry:
    """Open the plant's registry. Raise CredentialsError unless the plant was set up on this machine."""
    open_authority(config).close()
    return ModelRegistry(config.registry_path)


def is_coordinator_running(config: Config) -> bool:
    """Return whether a process on this machine is running the plant's coordinator."""
    return is_process_lock_held(config.registry_path)


def read_live_overview(config: Config) -> PlantOverview | None:
    """Read the overview of the coordinator on this machine, or return None if none is running.

    The overview is empty if the coordinator has not yet written a readable one.
    """
    if not is_coordinator_running(config):
        return None
    try:
        return PlantOverview.decode(_get_overview_path(config).read_bytes())
    except (FileNotFoundError, ProtocolError):
        return PlantOverview()


def _get_overview_path(config: Config) -> Path:
    """Return the path of the file in which a running coordinator keeps its overview."""
    return config.coordinator_directory / "overview.json"
