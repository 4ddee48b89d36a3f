"""Measure the labelling page in Chromium, over a store of synthetic clips. Prints one line of JSON.

A clip's latency runs from the key press that annotates the previous clip to the first animation frame in
which the browser shows the new one.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from playwright.sync_api import Page

from cefhri.config.settings import DEFAULT_CELL, Config, load_config
from cefhri.demo import workcell
from cefhri.labelling.page import serve_page
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.embeddings import ClipEmbedding, compute_clip_embedding
from dev_support.browser import PASSWORD, launch_chromium, log_in
from edge_models.inference.engine import InferenceEngine
from edge_models.inference.stream import StreamingRecognizer
from edge_models.model_artifact import Model
from edge_models.video.encoding import encode_mp4
from edge_models.video.resizing import resize_frame
from fl_coordinator.web.password import PasswordFile

TEMPLATE_COUNT = 12
FRAME_RATE_HZ = 5
# A clip's frames include its context frames.
FRAME_COUNT = 24
CONTEXT_FRAME_COUNT = 8
LABELLED_FRACTION = 0.05
EMBEDDING_NOISE_STD = 0.3
# The shortcuts of three actions, and of "skip".
ANNOTATION_KEYS = "123s"
# The delay before each key press, by JSON key.
KEY_DELAYS_S = {"a_key_a_second": 1.0, "without_a_pause": 0.0}

_VISIBLE_CLIP_SELECTOR = "body[aria-busy=false] #stage video"
# Presses `key`, and resolves to the milliseconds until the page shows another clip.
_TIME_KEY_PRESS_SCRIPT = """(key) => new Promise((resolve) => {
  const stage = document.getElementById("stage");
  const startMs = performance.now();
  const previousClipId = stage.dataset.clip;
  const pollClipId = () => {
    if (stage.dataset.clip === previousClipId) requestAnimationFrame(pollClipId);
    else resolve(performance.now() - startMs);
  };
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  requestAnimationFrame(pollClipId);
})"""


class ClipTemplate(NamedTuple):
    """A rendered clip, of which the store gets many copies."""

    action: str
    mp4: bytes
    embedding: ClipEmbedding


def render_template(engine: InferenceEngine, model: Model, action: str, seed: int) -> ClipTemplate:
    """Render and encode a clip of `action`, and compute its embedding."""
    manifest = model.manifest
    frames = [
        resize_frame(frame, manifest.preprocessing.size)
        for frame in workcell.render_frames(action, FRAME_COUNT, seed)
    ]
    recognizer = StreamingRecognizer(engine, model)
    predictions = [recognizer.predict_step(frame) for frame in frames]
    descriptors = [prediction.descriptor for prediction in predictions if prediction.descriptor is not None]
    embedding = compute_clip_embedding(
        descriptors, manifest.compatibility_hash, engine.group_dims, CONTEXT_FRAME_COUNT
    )
    return ClipTemplate(action, encode_mp4(frames, FRAME_RATE_HZ), embedding)


def populate_cell(config: Config, clip_count: int) -> None:
    """Set the page's password, and store `clip_count` copies of a few clips, each with a noisy embedding."""
    clip_store = open_clip_store(config, DEFAULT_CELL)
    PasswordFile(clip_store.directory).set_password(PASSWORD)
    model = open_model_store(config, DEFAULT_CELL).base_model
    engine = InferenceEngine(model, config.cell)
    templates = [
        render_template(engine, model, action, seed)
        for seed, action in zip(range(TEMPLATE_COUNT), itertools.cycle(workcell.ACTIONS))
    ]
    rng = np.random.default_rng(0)
    for action, mp4, embedding in itertools.islice(itertools.cycle(templates), clip_count):
        noisy_vector = embedding.vector * rng.normal(1, EMBEDDING_NOISE_STD, embedding.vector.shape)
        clip_store.add_clip(
            mp4,
            duration_s=(FRAME_COUNT - CONTEXT_FRAME_COUNT) / FRAME_RATE_HZ,
            context_duration_s=CONTEXT_FRAME_COUNT / FRAME_RATE_HZ,
            label=action if rng.random() < LABELLED_FRACTION else None,
            embedding=embedding._replace(vector=noisy_vector),
        )


def measure_annotation_latency(page: Page, annotation_count: int, delay_s: float) -> dict[str, float]:
    """Annotate `annotation_count` clips, each `delay_s` after it appears, and summarize the latencies."""
    latencies_ms = []
    for key in itertools.islice(itertools.cycle(ANNOTATION_KEYS), annotation_count):
        page.wait_for_selector(_VISIBLE_CLIP_SELECTOR)
        time.sleep(delay_s)
        latencies_ms.append(page.evaluate(_TIME_KEY_PRESS_SCRIPT, key))
    return {"median_ms": float(np.median(latencies_ms)), "worst_ms": max(latencies_ms)}


def measure_page(config: Config, annotation_count: int) -> dict[str, Any]:
    """Serve the page, and time its startup, a reload, and annotations at each of `KEY_DELAYS_S`."""
    metrics: dict[str, Any] = {}
    with launch_chromium() as browser:
        page = browser.new_page()
        server_start_s = time.perf_counter()
        with serve_page(config, DEFAULT_CELL, port=0) as url:
            log_in(page, url)
            page.wait_for_selector(_VISIBLE_CLIP_SELECTOR)
            metrics["from_start_to_first_clip_s"] = time.perf_counter() - server_start_s

            reload_start_s = time.perf_counter()
            page.reload()
            page.wait_for_selector(_VISIBLE_CLIP_SELECTOR)
            metrics["reload_ms"] = 1000 * (time.perf_counter() - reload_start_s)

            for name, delay_s in KEY_DELAYS_S.items():
                metrics[name] = measure_annotation_latency(page, annotation_count, delay_s)
    return metrics


def main() -> None:
    """Populate a cell in a temporary directory, measure its page, and print the metrics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=10_000, help="the number of clips in the store")
    parser.add_argument("--answers", type=int, default=50, help="the number of key presses at each pace")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as data_directory:
        config = (
            load_config()
            .adapt_to_dataset(workcell.ACTIONS, cell={"framing": "frame"})
            .with_overrides(data_dir=Path(data_directory))
        )
        populate_cell(config, arguments.clips)
        print(json.dumps({"clips": arguments.clips, **measure_page(config, arguments.answers)}))


if __name__ == "__main__":
    main()
