"""Background computation of embeddings for the clips that the recognizer has not processed."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.storage.clip_store import ClipStore
from cefhri.storage.embeddings import compute_clip_embedding
from cefhri.storage.model_store import ModelStore
from edge_models.errors import CefhriError
from edge_models.schema import Array, RuntimeConfig
from edge_models.video.person_clips import ClipFrames, load_stored_clip

if TYPE_CHECKING:
    from edge_models.inference.stream import StreamingRecognizer

# The worker runs, and holds a model in memory, only for this long after an operator's last request.
IDLE_TIMEOUT_S = 600.0
SCAN_INTERVAL_S = 10.0
RETRY_DELAY_S = 600.0
JOIN_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class EmbeddingWorker:
    """Embeds clips on one background thread while an operator is using the page."""

    def __init__(self, clip_store: ClipStore, model_store: ModelStore, runtime: RuntimeConfig) -> None:
        self._clip_store = clip_store
        self._model_store = model_store
        self._runtime = runtime.model_copy(update={"threads": 1})
        self._unreadable_clip_ids: set[int] = set()
        self._deadline_s = float("-inf")
        self._next_scan_s = float("-inf")
        self._thread = threading.Thread()

    def notify_activity(self) -> None:
        """Extend the idle timeout and, if a scan for clips without embeddings is due, start one."""
        now_s = time.monotonic()
        self._deadline_s = now_s + IDLE_TIMEOUT_S
        if now_s >= self._next_scan_s and not self._thread.is_alive():
            self._next_scan_s = now_s + SCAN_INTERVAL_S
            self._thread = threading.Thread(target=self._run_scan, name="embedding-worker", daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Stop after the current clip, and wait up to `JOIN_TIMEOUT_S` for that."""
        self._deadline_s = float("-inf")
        self._next_scan_s = float("inf")
        if self._thread.is_alive():
            self._thread.join(JOIN_TIMEOUT_S)

    def _run_scan(self) -> None:
        """Embed the clips that lack an embedding. After an expected error, log it and delay the next scan."""
        try:
            compatibility_hash = self._model_store.base_model.manifest.compatibility_hash
            clip_ids = [
                clip_id
                for clip_id in self._clip_store.embeddings.list_unembedded_clip_ids(compatibility_hash)
                if clip_id not in self._unreadable_clip_ids
            ]
            if clip_ids:
                self._embed_clips(clip_ids)
        except EXPECTED_ERRORS as error:
            self._next_scan_s = time.monotonic() + RETRY_DELAY_S
            log.warning("Some clips get no suggested label. %s", format_error(error))

    def _embed_clips(self, clip_ids: list[int]) -> None:
        """Run the served model on each clip and store its embedding, until the idle timeout expires."""
        # Imported here because most pages never need an inference engine.
        from edge_models.inference.engine_pool import EnginePool
        from edge_models.inference.stream import StreamingRecognizer

        model = self._model_store.load_current().model
        manifest = model.manifest
        engines = EnginePool(model, self._runtime, max_people=1)
        for clip in self._clip_store.get_clips(clip_ids):
            if time.monotonic() > self._deadline_s:
                return
            video_path = self._clip_store.get_video_path(clip.id)
            # A family that does not follow people has no graph for crops, and reads them as whole frames.
            framing = clip.framing if manifest.family.follows_people else "frame"
            try:
                frames = load_stored_clip(video_path, manifest.preprocessing, framing)
            except CefhriError:
                self._unreadable_clip_ids.add(clip.id)
                continue
            engine = engines.get_engine(framing)
            descriptors = _compute_descriptors(StreamingRecognizer(engine, model), frames)
            context_frame_count = round(clip.context_duration_s * manifest.preprocessing.sample_rate_hz)
            embedding = compute_clip_embedding(
                descriptors, manifest.compatibility_hash, engine.group_dims, context_frame_count
            )
            self._clip_store.embeddings.save_embedding(clip.id, embedding)


def _compute_descriptors(recognizer: "StreamingRecognizer", frames: ClipFrames) -> list[Array]:
    """Return a descriptor for each of `frames`, from a `recognizer` whose temporal state is empty."""
    predictions = (
        recognizer.predict_batch({0: pixels}, {0: window})[0]
        for pixels, window in zip(frames.pixels, frames.list_windows(), strict=True)
    )
    return [prediction.descriptor for prediction in predictions if prediction.descriptor is not None]
