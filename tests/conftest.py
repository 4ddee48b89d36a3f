"""Fixtures that the tests of every package share."""

import gc
import os
import random
from contextlib import suppress

import pytest
from filelock import FileLock

from cefhri.config.settings import load_config
from cefhri.federation.credentials import initialize_plant
from dev_support import checkpoints
from dev_support.browser import launch_chromium
from dev_support.people import RectangleDetector
from dev_support.synthetic import COLORS, write_config, write_dataset
from edge_models.errors import CefhriError
from edge_models.export import build_cache
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.export.build_worker import build_entry
from edge_models.inference import framing_policy
from edge_models.inference.engine import InferenceEngine
from edge_models.tracking.options import DEFAULT_DETECTOR
from fl_coordinator.transport.broker import MosquittoBroker
from fl_coordinator.transport.network import find_free_port

REAL_DETECTOR_MESSAGE = (
    f"Only a test marked `slow` may load {DEFAULT_DETECTOR}. Set `cell.framing` to `frame`, or use the "
    "`rectangle_detector` fixture."
)


def pytest_collection_finish():
    # Otherwise each garbage collection traverses everything that PyTorch and transformers have imported.
    gc.freeze()


def pytest_unconfigure():
    # Otherwise Triton reports the frozen objects as leaks.
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a test that is not `slow` before it, or a fixture of any scope, downloads the real detector."""
    locate_checkpoint = build_cache.locate_checkpoint

    def locate_permitted_checkpoint(source, *arguments):
        if source == DEFAULT_DETECTOR and not item.get_closest_marker("slow"):
            pytest.fail(REAL_DETECTOR_MESSAGE)
        return locate_checkpoint(source, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(build_cache, "locate_checkpoint", locate_permitted_checkpoint)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def detector_build_guard(request, session_directory):
    """Fails a session without `slow` tests if a child process has built a detector in the shared cache."""
    yield
    if not any(item.get_closest_marker("slow") for item in request.session.items):
        entries = list(session_directory.glob(f"cache/{build_cache.DETECTOR_KIND}-*"))
        assert not entries, f"A child process of any test built the detector. {REAL_DETECTOR_MESSAGE}"


@pytest.fixture(autouse=True)
def in_process_base_model_builds(monkeypatch):
    """Builds a test's own base models in this process, which saves a child's seconds of imports for each."""
    run_build_worker = build_cache._run_build_worker

    def build_in_process(kind, output_directory, worker_input, variant=""):
        if kind == build_cache.BASE_MODEL_KIND:
            # After an error the child process runs, so that the test gets the error that a user would.
            with suppress(CefhriError, OSError):
                return build_entry(kind, output_directory, worker_input, variant)
        return run_build_worker(kind, output_directory, worker_input, variant)

    monkeypatch.setattr(build_cache, "_run_build_worker", build_in_process)


@pytest.fixture
def rectangle_detector(monkeypatch):
    """A `RectangleDetector` that replaces the built-in detector in this process."""
    detector = RectangleDetector()
    monkeypatch.setattr(framing_policy, "get_shared_detector", lambda source, runtime: detector)
    return detector


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory, worker_id):
    """A temporary directory that all xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory if worker_id == "master" else base_directory.parent


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory, session_directory, worker_id):
    """Gives all xdist workers one temporary build cache, and each worker its own ROS domain."""
    worker_index = 0 if worker_id == "master" else int(worker_id.removeprefix("gw"))
    os.environ["CEFHRI_CACHE"] = str(session_directory / "cache")
    os.environ["ROS_LOG_DIR"] = str(tmp_path_factory.mktemp("ros_logs"))
    os.environ["ROS_DOMAIN_ID"] = str(random.randrange(1 + worker_index, 100, 8))
    os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"


def write_shared_checkpoint(write_checkpoint, directory):
    """Write a checkpoint once for all workers. Its path is part of the build cache's keys."""
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            directory.mkdir()
            write_checkpoint(directory)
    return directory


@pytest.fixture(scope="session")
def backbone(session_directory):
    """The directory of a tiny random X-CLIP checkpoint."""
    return write_shared_checkpoint(checkpoints.write_xclip, session_directory / "backbone")


@pytest.fixture(scope="session")
def videomae(session_directory):
    """The directory of a tiny random VideoMAE checkpoint."""
    return write_shared_checkpoint(checkpoints.write_videomae, session_directory / "videomae")


@pytest.fixture(scope="session")
def dinov2(session_directory):
    """The directory of a tiny random DINOv2 checkpoint."""
    return write_shared_checkpoint(checkpoints.write_dinov2, session_directory / "dinov2")


@pytest.fixture(scope="session")
def base_model(backbone, tmp_path_factory, isolated_environment):
    """The untrained model of the default recipe on `backbone`."""
    config_path = write_config(tmp_path_factory.mktemp("base_model"), backbone)
    return load_or_build_base_model(load_config(config_path).model_spec)


@pytest.fixture(scope="session")
def engine(base_model):
    """A single-stream inference engine for models that are compatible with `base_model`."""
    return InferenceEngine(base_model)


@pytest.fixture(scope="session")
def train_dir(tmp_path_factory):
    """A training set with 12 videos of each colour."""
    return write_dataset(tmp_path_factory.mktemp("train"), clips_per_label=12, first_seed=0)


@pytest.fixture(scope="session")
def val_dir(tmp_path_factory):
    """A validation set with 4 videos of each colour."""
    return write_dataset(tmp_path_factory.mktemp("val"), clips_per_label=4, first_seed=1000)


@pytest.fixture
def config_path(tmp_path, backbone):
    """A config file with a free broker port, whose training runs have two rounds and may start at once."""
    night = {"rounds": 2, "settle_s": 0, "window": "any"}
    return write_config(tmp_path, backbone, broker={"port": find_free_port()}, night=night)


@pytest.fixture
def config(config_path):
    """The parsed `config_path`."""
    return load_config(config_path)


@pytest.fixture
def paper_config(config, videomae):
    """`config` with the paper's recipe on VideoMAE, the paper's type of backbone."""
    return config.adapt_to_dataset(
        COLORS, model={"backbone": str(videomae)}, night={"recipe": "paper", "epochs": 3}
    )


@pytest.fixture
def broker(config):
    """A running Mosquitto for the plant of `config`."""
    with MosquittoBroker(initialize_plant(config, []), config.broker.port) as running_broker:
        yield running_broker


@pytest.fixture(scope="module")
def browser():
    """A running Chromium."""
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def browser_page(browser):
    """A tablet-sized page that fails the test on a script error or a Content Security Policy violation."""
    errors = []

    def record_policy_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with browser.new_context(viewport={"width": 1024, "height": 768}, has_touch=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_policy_violation)
        yield page
        assert not errors
