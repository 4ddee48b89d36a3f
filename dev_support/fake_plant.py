"""A test plant: a real coordinator and real federated clients, whose trainers return scripted results."""

import time
from concurrent.futures import Executor, Future
from datetime import datetime, timezone

import numpy as np

from cefhri.federation.client import FederatedClient
from cefhri.federation.credentials import ClientCredentials, enroll_local_cell, initialize_plant
from cefhri.federation.trainer_interface import Inventory, TaskResult
from cefhri.simulation.in_memory_broker import InMemoryBroker
from fl_coordinator.lda.calibration import IN_DOMAIN_LOSS, LOSS, OOD_MOMENTS, get_result_shapes
from fl_coordinator.lda.statistics import SufficientStatistics
from fl_coordinator.monitoring.overview import PlantOverview
from fl_coordinator.pki.authority import CertificateAuthority
from fl_coordinator.promotion_gate import EVALUATION_TENSOR, PairedEvaluation
from fl_coordinator.protocol.messages import Label, LocalTrainingConfig
from fl_coordinator.serialization.tensors import unpack_tensors
from fl_coordinator.server.coordinator import Coordinator
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.strategies.recipe import Recipe

LABELS = tuple(Label(id=name, name=name) for name in "abc")
NOON = datetime(2030, 1, 15, 12, tzinfo=timezone.utc).timestamp()
BASE_MODEL_TAG = "v0000-zero"
COORDINATOR_NODE = ""
"""The coordinator's name among a plant's nodes. No client can have it."""

_REAL_TIMEOUT_S = 60


def make_statistics(labels, scale=1):
    """Return the encoded statistics of one clip for each class index in `labels`.

    The only feature group is "x", and a clip's descriptor is `scale * [label, 9]`.
    """
    clips = [({"x": scale * np.array([[label, 9.0]])}, label) for label in labels]
    return SufficientStatistics.from_clips(clips, len(LABELS)).encode()


def make_validation_result(clip_count, loss, in_domain_loss=None):
    """Return a cross-validation result with these mean losses. `in_domain_loss` defaults to `loss`."""
    means = {LOSS: loss, IN_DOMAIN_LOSS: loss if in_domain_loss is None else in_domain_loss, OOD_MOMENTS: 1}
    return {
        name: np.full(shape, clip_count * means[name], np.float32)
        for name, shape in get_result_shapes(1).items()
    }


def make_evaluation(improved_count=0, regressed_count=0, clip_count=10):
    """Return the tensors of a paired evaluation in which both models get all the other clips right."""
    evaluation = PairedEvaluation(
        clip_count=clip_count,
        both_correct_count=clip_count - improved_count - regressed_count,
        improved_count=improved_count,
        regressed_count=regressed_count,
        brier_score_delta=regressed_count - improved_count,
    )
    return evaluation.to_tensors()


class FakeTrainer(Executor):
    """A `Trainer` with scripted results, which is also its client's executor.

    Its model has one trainable scalar, "w", to which each training round adds `delta`. Its clips cycle
    through the class indices in `labels`.

    Attributes:
        label_revision: Reported as the digest of the labels. Change it to trigger another run.
        inventory_fields: Replace those of its `Inventory`. An exception is raised instead.
        rejection_reason: If set, the client rejects each new version for this reason.
        stalled_phases: The phases whose tasks do not complete.
        results: By phase, the tensors to return or an exception to raise.
        validation_losses: The loss of each cross-validation in a run, unless `results` has a "check".
        tasks: Every task that it has run.
        client: The `FederatedClient` that it serves.
    """

    def __init__(self, directory, clip_count=10, delta=1.0, labels=(0, 1)):
        self.state_directory = directory
        self.compatibility_hash = "usual"
        self.clip_count = clip_count
        self.label_revision = "1"
        self.installed_tag = BASE_MODEL_TAG
        self.inventory_fields = {}
        self.rejection_reason = None
        self.stalled_phases = ()
        self.results = {
            "head": make_statistics([labels[index % len(labels)] for index in range(clip_count)]),
            "train": {"w": np.float32([delta])},
            "score": make_evaluation(improved_count=5),
        }
        self.validation_losses = [0.5, 0.4, 0.3, 0.2]
        self.tasks = []
        self.client = None
        self.pending_jobs = []

    @property
    def phases(self):
        """The phase of each task in `tasks`."""
        return [task.phase for task in self.tasks]

    def get_installed_tag(self):
        """Return `installed_tag`."""
        return self.installed_tag

    def get_inventory(self):
        """Return an inventory in which all clips have the label "a"."""
        if isinstance(self.inventory_fields, Exception):
            raise self.inventory_fields
        inventory = Inventory(self.clip_count, self.label_revision, {"a": self.clip_count})
        return inventory._replace(**self.inventory_fields)

    def run_task(self, task, tensors, check_interrupt):
        """Record `task`, and return or raise the scripted result of its phase."""
        self.tasks.append(task)
        if task.phase == "check" and "check" not in self.results:
            result = make_validation_result(self.clip_count, self._get_validation_loss(task.run_id))
        else:
            result = self.results[task.phase]
        if isinstance(result, Exception):
            raise result
        clip_count = int(result[EVALUATION_TENSOR][0]) if EVALUATION_TENSOR in result else self.clip_count
        return TaskResult(clip_count, result)

    def can_install_immediately(self, version):
        """Return True."""
        return True

    def evaluate_version(self, version, tensors, check_interrupt):
        """Return `rejection_reason`."""
        return self.rejection_reason

    def install_version(self, version, tensors):
        """Set `installed_tag`."""
        self.installed_tag = version.tag if version else BASE_MODEL_TAG

    def submit(self, job):
        """Queue `job` for `run_pending_jobs`, and return its future."""
        future = Future()
        self.pending_jobs.append((future, job))
        return future

    def run_pending_jobs(self):
        """Run the queued jobs, unless the client is paused or its task is in one of `stalled_phases`."""
        task = self.client.active_task
        if task and task.phase in self.stalled_phases:
            return
        while self.pending_jobs and not self.client.is_paused:
            future, job = self.pending_jobs.pop(0)
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

    def _get_validation_loss(self, run_id):
        """Return the scripted loss of the run's latest cross-validation. A repeated task counts once."""
        task_ids = {task.id for task in self.tasks if task.run_id == run_id and task.phase == "check"}
        return self.validation_losses[len(task_ids) - 1]


class FakePlant:
    """A plant on an in-memory broker, with a simulated clock. Call `restart_coordinator` to start it.

    Attributes:
        bus: The in-memory broker. Its `now_s` is the plant's monotonic clock.
        epoch: The Unix time at which that clock was 0. Change it to move the wall clock.
        trainers: Each client's `FakeTrainer`, by name.
        registry: A connection of its own to the coordinator's registry, as a command would have.
    """

    def __init__(self, config):
        self.config = config
        self.bus = InMemoryBroker()
        self.epoch = time.time()
        self.trainers = {}
        self.authority = initialize_plant(config, [])
        self.registry = ModelRegistry(config.registry_path)
        self.coordinator = None
        self._plan_settings = {}

    @property
    def reports(self):
        """All reports in the registry, oldest first."""
        return list(self.registry.iter_reports())[::-1]

    @property
    def served_tensors(self):
        """The tensors of the served version."""
        return unpack_tensors(self.coordinator.served_model.packed_tensors)

    @property
    def served_weight(self):
        """The served version's scalar "w", rounded to four decimals."""
        return round(self.served_tensors["w"].item(), 4)

    @property
    def status(self):
        """The coordinator's current status snapshot."""
        return self.coordinator.get_status(self.bus.now_s)

    @property
    def overview(self):
        """What the page and `cefhri status` would show."""
        return PlantOverview.from_status(self.status, LABELS, None)

    def restart_coordinator(self, **plan_settings):
        """Start the coordinator as after a kill. `make_plan` gets these settings on top of earlier ones."""
        self._plan_settings |= plan_settings
        self.stop_node(COORDINATOR_NODE)
        self.coordinator = self._start_node(COORDINATOR_NODE, self._create_coordinator)

    def add_client(self, name, **trainer_arguments):
        """Enrol and start a client, and return its `FakeTrainer`."""
        enroll_local_cell(self.config, self.authority, name)
        self.trainers[name] = FakeTrainer(self.config.get_cell_directory(name), **trainer_arguments)
        return self.start_client(name)

    def clone_client(self, original_name, name, **trainer_arguments):
        """Start a client that uses the credentials of `original_name`, and return its `FakeTrainer`."""
        self.trainers[name] = FakeTrainer(self.config.get_cell_directory(name), **trainer_arguments)
        return self.start_client(name, ClientCredentials(self.config, original_name))

    def start_client(self, name, credentials=None):
        """Start an added client as after a kill, and return its `FakeTrainer`."""
        self.stop_node(name)
        credentials = credentials or ClientCredentials(self.config, name)
        trainer = self.trainers[name]
        trainer.pending_jobs.clear()
        trainer.client = self._start_node(
            name,
            lambda transport: FederatedClient(credentials, trainer, transport, executor=trainer),
            credentials.connection_settings,
        )
        return trainer

    def stop_node(self, name):
        """Kill a client, or with `COORDINATOR_NODE` the coordinator, if it is running."""
        self.bus.handlers.pop(name, None)

    def step(self):
        """Tick every running node, deliver its messages, and run the trainers' pending jobs."""
        self._deliver_messages()
        for name in self.trainers.keys() & self.bus.handlers.keys():
            self.trainers[name].run_pending_jobs()

    def run_for(self, duration_s=60):
        """Step for `duration_s` of simulated time, and return the outcomes of the runs that ended."""
        report_count = len(self.reports)
        end_s = self.bus.now_s + duration_s
        self.wait_until(lambda: self.bus.now_s >= end_s, duration_s + 10)
        return [report.outcome for report in self.reports[report_count:]]

    def run_training(self, timeout_s=1000):
        """Step until the next run has ended and the clients have its result, and return its report."""
        previous_report = self.coordinator.last_report
        self.wait_until(lambda: self.coordinator.last_report != previous_report, timeout_s)
        self.wait_until(lambda: self.coordinator.is_model_delivered(self.bus.now_s))
        return self.coordinator.last_report

    def wait_until(self, condition, timeout_s=1000):
        """Step until `condition()` is true. Fail after `timeout_s` of simulated time or a real minute."""
        deadline_s = self.bus.now_s + timeout_s
        real_deadline_s = time.monotonic() + _REAL_TIMEOUT_S
        while not condition():
            assert self.bus.now_s < deadline_s, f"Timed out after {timeout_s} s of simulated time."
            assert time.monotonic() < real_deadline_s, f"Timed out after {_REAL_TIMEOUT_S} s of real time."
            self.step()

    def wait_for_progress(self, condition):
        """Step until a run is in progress and `condition` is true of its `RunProgress`."""

        def is_reached():
            progress = self.status.active_run
            return progress is not None and condition(progress)

        self.wait_until(is_reached)

    def wait_for_phase(self, phase):
        """Step until a round of `phase` is open."""
        self.wait_for_progress(lambda progress: progress.phase == phase)

    def _create_coordinator(self, transport):
        """Return a coordinator with database connections of its own."""
        return Coordinator(
            make_plan(**self._plan_settings),
            ModelRegistry(self.config.registry_path),
            CertificateAuthority(self.config.authority_path, self.config.plant),
            transport,
            clock=lambda: self.epoch + self.bus.now_s,
            on_members_changed=self._on_members_changed,
        )

    def _start_node(self, name, create_handler, connection_settings=None):
        """Connect the handler that `create_handler(transport)` returns, and return it."""
        handler = create_handler(self.bus.create_transport(name))
        self.bus.handlers[name] = handler
        handler.handle_connect(self.bus.now_s)
        return handler

    def _deliver_messages(self):
        """Tick the nodes, deliver their messages, and advance the clock."""
        self.bus.step()

    def _on_members_changed(self):
        """Do nothing: the in-memory broker has no ACL to reload."""


def make_plan(
    *,
    round_count=1,
    aggregator="fedavg",
    head="solved",
    clients_per_round=None,
    bound_updates=False,
    round_timeout_s=300,
    **plan_fields,
):
    """Return a plan for `LABELS` that trains the scalar "w". `head` is the recipe's `head_mode`."""
    recipe = Recipe(LocalTrainingConfig(trainable_patterns=("w",), head_mode=head), round_count=0)
    recipe = recipe.with_overrides(
        round_count, aggregator=aggregator, clients_per_round=clients_per_round, bound_updates=bound_updates
    )
    return TrainingPlan(LABELS, recipe, round_timeout_s=round_timeout_s, **plan_fields)
