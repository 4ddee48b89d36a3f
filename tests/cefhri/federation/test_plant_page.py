"""The plant's page, served by a real coordinator service, in Chromium."""

from contextlib import closing

from playwright.sync_api import expect

from cefhri.federation.coordinator_service import start_coordinator_service
from cefhri.federation.credentials import initialize_plant
from dev_support.browser import HTML_LIKE_NAME, PASSWORD, log_in
from fl_coordinator.monitoring.overview import ActionOverview, ClientOverview, PlantOverview, RunOverview
from fl_coordinator.promotion_gate import PairedEvaluation
from fl_coordinator.protocol.messages import BlobReference, ModelVersion, WeightsReference
from fl_coordinator.storage.registry import ModelRegistry
from fl_coordinator.storage.reports import RoundRecord, RunReport, UpdateRecord
from fl_coordinator.web.password import PasswordFile

OVERVIEW = PlantOverview(
    clients={
        "press": ClientOverview(state="working", clip_count=20, version=1, error_message=HTML_LIKE_NAME)
    },
    actions={"green": ActionOverview(clip_count=20, client_count=1)},
    active_run=RunOverview(
        start_time_s=0, phase="train", round_number=3, max_rounds=9, pending_clients=("press",)
    ),
)


def record_promotion(registry, version_number, correct_count):
    """Record a run that uploaded `version_number` MB, and got `correct_count` of 20 test clips right."""
    weights = WeightsReference(compatibility_hash="b", labels=(), blob=BlobReference.from_bytes(b"tensors"))
    updates = {"press": UpdateRecord(sha256="", size_bytes=version_number * 10**6, clip_count=20, weight=20)}
    evaluation = PairedEvaluation(clip_count=20, both_correct_count=10, improved_count=correct_count - 10)
    report = RunReport(
        outcome="promoted",
        detail=f"Version {version_number} was promoted. {HTML_LIKE_NAME}",
        rounds=(
            RoundRecord(task_id="t", phase="head", updates=updates, notes={"lathe": "It was left out."}),
        ),
        evaluations={"press": evaluation},
        baseline_version=version_number - 1,
        version=ModelVersion(number=version_number, weights=weights),
    )
    registry.record_run(report, b"tensors")


def test_page_shows_clients_runs_and_labels_and_rolls_back(browser_page, config):
    config = config.with_overrides(actions=[HTML_LIKE_NAME, "green"])
    initialize_plant(config, ["press"])
    PasswordFile(config.coordinator_directory).set_password(PASSWORD)
    with (
        start_coordinator_service(config) as service,
        closing(ModelRegistry(config.registry_path)) as registry,
    ):
        with service.serve_page() as url:
            page = log_in(browser_page, url)
            expect(page.locator("#last")).to_contain_text("No night has run yet")
            record_promotion(registry, 1, correct_count=14)
            record_promotion(registry, 2, correct_count=18)
            service.overview = OVERVIEW
            expect(page.locator("#current")).to_contain_text("Round 3 of at most 9")
            expect(page.locator("#last")).to_contain_text("lathe: It was left out.")
            expect(page.locator("#cells")).to_contain_text(HTML_LIKE_NAME)
            expect(page.locator("#actions tr", has_text="no labels")).to_contain_text(HTML_LIKE_NAME)
            accuracy_titles = page.locator("#accuracy circle.candidate title").all_text_contents()
            assert [title[:3] for title in accuracy_titles] == ["70%", "90%"]
            assert page.locator("#bytes rect title").all_text_contents() == ["1.0 MB", "2.0 MB"]
            assert page.evaluate("window.ran") is None
            assert page.locator("img, video").count() == 0

            page.once("dialog", lambda dialog: dialog.dismiss())
            page.tap("button[value='1']")
            assert registry.get_selection().number == 2
            page.once("dialog", lambda dialog: dialog.accept())
            page.tap("button[value='1']")
            expect(page.locator("#current")).to_contain_text("version 1")
            assert registry.get_selection().is_manual
            page.wait_for_load_state()
        expect(page.locator("#stale")).to_be_visible()
