"""Starting, killing and restarting the processes of a plant."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from cefhri.config.settings import Config
from dev_support.fault_injection import workers
from dev_support.fault_injection.audit import is_current_model_intact
from dev_support.fault_injection.audit_log import AuditLog
from dev_support.fault_injection.tcp_proxy import TcpProxy
from dev_support.fault_injection.workers import COORDINATOR_NAME
from dev_support.fault_injection.wrappers import AdjustableClock, PendingChunkFault
from edge_models.export.build_cache import load_or_build_base_model
from fl_coordinator.storage.registry import ModelRegistry

# A plant that makes no progress for this long has hung.
HANG_TIMEOUT_S = 150.0
_POLL_INTERVAL_S = 0.02


class PlantSupervisor:
    """Runs a coordinator and `cells` as processes.

    Like a service manager, it restarts any process that has been killed; it does so within its waits. Each
    cell reaches the broker through a proxy of its own.

    Attributes:
        model_checks: For each time that a cell was killed, whether its current model was intact.
        proxies: The proxy of each cell.
        pending_faults: For each process, the fault that it applies to its next chunk.
        clocks: The system clock of each process.
    """

    def __init__(self, config: Config, cells: Sequence[str], audit_log: AuditLog) -> None:
        self.registry = ModelRegistry(config.registry_path)
        self.model_checks: list[bool] = []
        self._config = config
        self._cells = cells
        self._audit_log = audit_log
        self.base_model = load_or_build_base_model(config.model_spec)
        # A fork server imports PyTorch once, and not at every restart.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([workers.__name__, "torch._dynamo"])
        _, broker_port = config.broker.address
        self.proxies = {cell: TcpProxy(broker_port) for cell in cells}
        self.pending_faults = {name: PendingChunkFault() for name in (COORDINATOR_NAME, *cells)}
        self.clocks = {name: AdjustableClock() for name in self.pending_faults}
        self._stopped_names: set[str] = set()
        self._cell_configs: dict[str, Config] = {}
        self._processes: dict[str, BaseProcess] = {}

    def wait_until(self, condition: Callable[[], bool], timeout_s: float = HANG_TIMEOUT_S) -> bool:
        """Keep all processes running until `condition()` is true. Return False on timeout.

        Raises:
            RuntimeError: A process has exited without having been killed.
        """
        deadline_s = time.monotonic() + timeout_s
        while True:
            self._start_missing_processes()
            if condition():
                return True
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_INTERVAL_S)

    def run_for(self, duration_s: float) -> None:
        """Keep all processes running for `duration_s`."""
        self.wait_until(lambda: False, duration_s)

    def wait_for_run_end(self) -> bool:
        """Wait until the registry records another training run. Return False on timeout."""
        initial_counts = self.registry.count_runs_by_outcome()
        return self.wait_until(lambda: self.registry.count_runs_by_outcome() != initial_counts)

    @contextmanager
    def stop_processes(self, *names: str) -> Iterator[None]:
        """Kill the named processes, and restart them only after the context."""
        self.kill_processes(*names)
        self._stopped_names.update(names)
        try:
            yield
        finally:
            self._stopped_names.difference_update(names)

    @contextmanager
    def replace_config(self, config: Config, *cells: str) -> Iterator[None]:
        """Restart `cells` with `config`, and again with the plant's config after the context."""
        self.kill_processes(*cells)
        self._cell_configs.update(dict.fromkeys(cells, config))
        try:
            yield
        finally:
            self.kill_processes(*cells)
            self._cell_configs.clear()

    def reopen_registry(self) -> None:
        """Open `registry` again, after its file has been replaced."""
        self.registry.close()
        self.registry = ModelRegistry(self._config.registry_path)

    def close(self) -> None:
        """Kill all processes, check the cells' models once more, and close the proxies."""
        try:
            self.kill_processes(*self._processes)
        finally:
            for proxy in self.proxies.values():
                proxy.close()

    def kill_processes(self, *names: str) -> None:
        """Send SIGKILL to those of the named processes that have been started, and then reap them."""
        started_names = [name for name in names if name in self._processes]
        for name in started_names:
            self._processes[name].kill()
        for name in started_names:
            self._reap_process(name)

    def kill_broker(self) -> bool:
        """Send SIGKILL to the broker, which is the coordinator's child. Return False if it is not running."""
        pid = self._processes[COORDINATOR_NAME].pid
        with suppress(OSError):
            for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                # A zombie's command line is empty.
                if Path(f"/proc/{child_pid}/cmdline").read_bytes():
                    os.kill(int(child_pid), signal.SIGKILL)
                    return True
        return False

    def _reap_process(self, name: str) -> None:
        """Join the process `name`, which must have been killed. If it is a cell, check its model."""
        process = self._processes.pop(name)
        process.join()
        if process.exitcode != -signal.SIGKILL:
            raise RuntimeError(f"Process {name!r} exited with status {process.exitcode}; expected SIGKILL.")
        # A cell with another config serves another base model.
        if name != COORDINATOR_NAME and name not in self._cell_configs:
            is_intact = is_current_model_intact(self._config, name, self.base_model, self.registry)
            self.model_checks.append(is_intact)

    def _start_missing_processes(self) -> None:
        """Reap the processes that have exited, and start every process that is not running."""
        for name in (COORDINATOR_NAME, *self._cells):
            if name in self._processes and not self._processes[name].is_alive():
                self._reap_process(name)
            if name not in self._processes and name not in self._stopped_names:
                process = self._create_process(name)
                process.start()
                self._processes[name] = process

    def _create_process(self, name: str) -> BaseProcess:
        """Create the worker process of the coordinator, or of the cell `name`."""
        hooks = (self._audit_log, self.pending_faults[name], self.clocks[name])
        if name == COORDINATOR_NAME:
            return self._context.Process(target=workers.run_coordinator, args=(self._config, *hooks))
        proxied_config = self._cell_configs.get(name, self._config).with_overrides(
            broker={"port": self.proxies[name].port}
        )
        return self._context.Process(target=workers.run_cell, args=(proxied_config, name, *hooks))
