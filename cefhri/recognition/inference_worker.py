"""The thread that runs a `Recognizer` for all of a cell's cameras."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Generic, get_args

from cefhri.config.cell import CellConfig
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.recognition.camera_pipeline import CameraPipeline, Context, QueuedFrame
from cefhri.recognition.recognizer import Recognizer
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.model_store import ModelStore
from cefhri.storage.stored_framing import has_only_close_ups
from edge_models.export.build_cache import ensure_graph_built
from edge_models.model_artifact import Model
from edge_models.schema import Framing

# The longest wait without frames before the worker checks for a new model version and for stale cameras.
POLL_INTERVAL_S = 0.25

log = logging.getLogger(__name__)


class InferenceWorker(Generic[Context]):
    """Batches the cameras' queued frames through a recognizer, and follows the store's current model.

    A batch has at most one frame from each camera, and no frame is delayed to fill it. The constructor starts
    the thread.

    Attributes:
        recognizer: For reading its status. Only the worker's thread may run it.
    """

    def __init__(
        self,
        model_store: ModelStore,
        cell_config: CellConfig,
        pipelines: Sequence[CameraPipeline[Context]],
        clip_store: ClipStore | None = None,
    ) -> None:
        """If the labelled clips of `clip_store` are close-ups, the cameras start with whole frames."""
        self._clip_store = clip_store
        self._cell_config = cell_config
        self._model_store = model_store
        self._pipelines = pipelines
        self._last_seen_tag, model = model_store.load_current()
        self.recognizer = Recognizer(model, cell_config, camera_count=len(pipelines))
        self._build_graphs(model)
        self._adopt_model(model)
        self._wake_event = threading.Event()
        for pipeline in pipelines:
            pipeline.on_frame_queued = self._wake_event.set
            pipeline.recorder.group_dims = self.recognizer.engine.group_dims
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_loop, name="inference", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        """Whether the thread is running. An unexpected exception ends it."""
        return self._thread.is_alive()

    def close(self) -> None:
        """Stop the thread, and wait until it has ended the active segments."""
        self._is_closing = True
        self._wake_event.set()
        self._thread.join()

    def _build_graphs(self, model: Model) -> None:
        """Build the graph of each framing that a camera may change to, so that no frame waits for it."""
        settings = {pipeline.tracking_options.framing for pipeline in self._pipelines}
        for framing in get_args(Framing):
            if model.family.follows_people and settings & {"auto", framing}:
                ensure_graph_built(model, self.recognizer.engine.precision, framing)

    def _adopt_model(self, model: Model) -> None:
        """Load what `model` needs, and then change the recognizer and the cameras' framing to it."""
        expects_close_up = self._detect_close_up(model)
        classifiers = [
            pipeline.prepare_framing(model, expects_close_up=expects_close_up) for pipeline in self._pipelines
        ]
        for classifier in classifiers:
            self.recognizer.load_engine(classifier.framing)
        self.recognizer.swap_model(model)
        for pipeline, classifier in zip(self._pipelines, classifiers, strict=True):
            pipeline.select_framing(classifier)

    def _detect_close_up(self, model: Model) -> bool:
        """Return whether `model` knows both framings, and the cell's labelled clips are close-ups."""
        # Another cell's crops must not take a bench camera off whole frames: its hands may go undetected.
        if not (self._clip_store and 0 < model.crop_fraction < 1):
            return False
        try:
            return has_only_close_ups(self._clip_store, model.manifest, self._cell_config)
        except EXPECTED_ERRORS as error:
            log.warning("The framing is chosen without the stored clips. %s", format_error(error))
            return False

    def _run_loop(self) -> None:
        """Process batches until `close` is called."""
        while not self._is_closing:
            self._wake_event.clear()
            batch = self._collect_batch()
            if batch:
                self._process_batch(batch)
            for camera_index, pipeline in enumerate(self._pipelines):
                if camera_index not in batch and pipeline.is_stale:
                    pipeline.end_segment()
            self._swap_model_if_changed()
            if not batch and not self._is_closing:
                self._wake_event.wait(POLL_INTERVAL_S)
        for pipeline in self._pipelines:
            pipeline.end_segment()

    def _collect_batch(self) -> dict[int, QueuedFrame[Context]]:
        """Pop the oldest frame of each camera that has one, by camera index."""
        batch = {}
        for camera_index, pipeline in enumerate(self._pipelines):
            queued_frame = pipeline.pop_frame()
            if queued_frame is not None:
                batch[camera_index] = queued_frame
        return batch

    def _process_batch(self, batch: Mapping[int, QueuedFrame[Context]]) -> None:
        """Run the recognizer on `batch`, and publish each camera's prediction."""
        inputs = {
            camera_index: self._pipelines[camera_index].start_inference(queued_frame)
            for camera_index, queued_frame in batch.items()
        }
        predictions = self.recognizer.predict_batch(inputs)
        for camera_index, queued_frame in batch.items():
            self._pipelines[camera_index].publish_prediction(queued_frame, predictions[camera_index])

    def _swap_model_if_changed(self) -> None:
        """Swap to the store's current model if its tag has changed. A failure keeps the running model."""
        current_tag = self._model_store.get_current_tag()
        if current_tag == self._last_seen_tag:
            return
        # Set before loading, so that a version which fails to load is reported only once.
        self._last_seen_tag = current_tag
        try:
            self._last_seen_tag, model = self._model_store.load_current()
            for pipeline in self._pipelines:
                pipeline.prepare_for_swap()
            self._adopt_model(model)
            log.info("Changing to model version %d.", model.manifest.version)
        except EXPECTED_ERRORS as error:
            log.error("%s The running version is kept.", format_error(error))
