"""The plant's page: its cells, labels, training runs and model versions. The coordinator has no video."""

import functools
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated

from fastapi import Form, Response

from fl_coordinator.monitoring.overview import PlantOverview
from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.protocol.limits import MIN_CLIP_COUNT
from fl_coordinator.server.plan import TrainingPlan
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RunReport
from fl_coordinator.web import charts
from fl_coordinator.web.site import Site, redirect_to

# The page shows this many of the latest runs, and as many of the latest versions.
MAX_RUNS_SHOWN = 60


@dataclass(frozen=True)
class RunSummary:
    """The part of a run's report that the page shows. A large plant's complete report takes megabytes."""

    report: RunReport
    """Without its rounds, input digests and evaluations."""
    notes: dict[str, str]
    evaluation: PairedEvaluation
    """The sum of all clients' evaluations."""
    uploaded_bytes: int
    """The size of all updates that were aggregated."""

    @classmethod
    def from_report(cls, report: RunReport) -> "RunSummary":
        """Reduce the rounds and evaluations of `report` to their totals."""
        updates = [update for round_record in report.rounds for update in round_record.updates.values()]
        return cls(
            report=report.model_copy(update={"rounds": (), "input_digests": {}, "evaluations": {}}),
            notes=report.notes,
            evaluation=PairedEvaluation.from_sum(report.evaluations.values()),
            uploaded_bytes=sum(update.size_bytes for update in updates),
        )

    @property
    def candidate_accuracy(self) -> float | None:
        """The candidate's accuracy on the held-out clips, or None if there were none."""
        clip_count = self.evaluation.clip_count
        return self.evaluation.candidate_correct_count / clip_count if clip_count else None

    @property
    def baseline_accuracy(self) -> float | None:
        """The previously served version's accuracy on the held-out clips, or None if there were none."""
        clip_count = self.evaluation.clip_count
        return self.evaluation.baseline_correct_count / clip_count if clip_count else None


class PlantPage:
    """The routes of the plant's page, on `site`.

    Requests are handled on other threads than the coordinator's, so each opens its own connection to the
    registry. `get_overview` is called on those threads too. A `time_zone` of None is the machine's.
    """

    def __init__(
        self,
        plant: str,
        plan: TrainingPlan,
        registry_path: Path,
        get_overview: Callable[[], PlantOverview],
        time_zone: tzinfo | None,
    ) -> None:
        self._plan = plan
        self._registry_path = registry_path
        self._get_overview = get_overview
        self._time_zone = time_zone
        # A recorded report never changes. The cache holds all runs and versions that the page shows.
        self._get_summary = functools.lru_cache(maxsize=2 * MAX_RUNS_SHOWN + 1)(self._load_summary)
        self.site = Site(plant, registry_path.parent, "cefhri password")
        self.site.templates.filters["format_time"] = self._format_time
        self.site.templates.globals |= {"charts": charts, "min_clip_count": MIN_CLIP_COUNT}
        self.site.app.get("/")(self.render_page)
        self.site.app.post("/rollback")(self.roll_back_version)

    def render_page(self) -> Response:
        """Handle GET /: render the page, with runs from oldest to newest and versions the other way."""
        with closing(ModelRegistry(self._registry_path)) as registry:
            selection = registry.get_selection()
            run_numbers = registry.list_run_numbers(limit=MAX_RUNS_SHOWN)
            promoted_run_numbers = registry.list_run_numbers("promoted", limit=MAX_RUNS_SHOWN)
        window = self._plan.window
        return self.site.render_template(
            "plant.html",
            overview=self._get_overview(),
            selection=selection,
            runs=[self._get_summary(number) for number in reversed(run_numbers)],
            promoted_runs=[self._get_summary(number) for number in promoted_run_numbers],
            labels=self._plan.labels,
            window=window.get_current_or_next(time.time()) if window else None,
        )

    def roll_back_version(self, version: Annotated[int, Form(ge=0, lt=1 << 31)]) -> Response:
        """Handle POST /rollback: select the version with the number `version`, and reload the page."""
        with closing(ModelRegistry(self._registry_path)) as registry:
            registry.roll_back_version(version)
        return redirect_to("/")

    def _load_summary(self, run_number: int) -> RunSummary:
        """Read a run's report from the registry, and summarize it."""
        with closing(ModelRegistry(self._registry_path)) as registry:
            return RunSummary.from_report(registry.get_report(run_number))

    def _format_time(self, timestamp_s: float, time_format: str = "%Y-%m-%d %H:%M") -> str:
        """Format a Unix time in the plant's time zone."""
        return datetime.fromtimestamp(timestamp_s, self._time_zone).strftime(time_format)
