"""The HTTP routes of the operator's labelling page."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from cefhri.config.settings import Config
from cefhri.errors import EXPECTED_ERRORS, format_error
from cefhri.labelling.annotation_queue import AnnotationQueue, ClipSuggestion
from cefhri.labelling.annotation_service import AnnotationEdit, AnnotationService, EditResult
from cefhri.labelling.embedding_worker import EmbeddingWorker
from cefhri.labelling.label_files import ExportFormat, export_labels, import_labels
from cefhri.storage.cell import open_clip_store, open_model_store
from cefhri.storage.clip import SKIP_ANNOTATION, ClipState
from edge_models.errors import InvalidArgumentError
from edge_models.schema import FrozenModel, find_action
from edge_models.video.person_clips import read_geometry
from fl_coordinator.web.server import serve_app
from fl_coordinator.web.site import Site

MAX_CLIPS_PER_RESPONSE = 48
# SQLite's largest integer.
_MAX_CLIP_ID = 2**63 - 1
_CLIP_STATES_BY_VIEW = {
    "labelled": ClipState.LABELLED,
    "model": ClipState.PSEUDO_LABELLED,
    "skipped": ClipState.SKIPPED,
}
_MEDIA_TYPES = {"csv": "text/csv", "json": "application/json", "xml": "application/xml"}

_ClipId = Annotated[int, Field(ge=1, le=_MAX_CLIP_ID)]
_Seconds = Annotated[float, Field(ge=0, le=1e6)]


class LiveFrame(NamedTuple):
    """A camera frame as JPEG, with the `label`, `score` and `version` of its prediction if there is one."""

    jpeg: bytes
    prediction: dict[str, object] | None


class LiveView(Protocol):
    """The source of the page's live camera view."""

    def get_latest_frame(self, camera_index: int) -> LiveFrame | None:
        """Return a camera's latest frame, or None while it produces no predictions."""


class _AnnotateRequest(FrozenModel):
    answers: dict[_ClipId, AnnotationEdit] = Field(min_length=1, max_length=1000)


class _TrimRequest(FrozenModel):
    clip: _ClipId
    answer: AnnotationEdit
    start_s: _Seconds
    end_s: _Seconds


class _UndoRequest(FrozenModel):
    token: str


@contextmanager
def serve_page(
    config: Config, cell: str, port: int | None = None, live_view: LiveView | None = None
) -> Iterator[str]:
    """Serve the labelling page of `cell` on a background thread, and yield its URL.

    `port` overrides `cell.page.port`. Without `live_view`, the page shows no camera.
    """
    settings = config.cell.page
    if port is None:
        port = settings.port
    with (
        closing(LabellingPage(config, cell, live_view)) as page,
        serve_app(
            page.site.app, settings.host, port, config.get_cell_directory(cell), settings.certificate
        ) as url,
    ):
        yield url


class LabellingPage:
    """The web application of one cell. The names of its handlers' parameters are those of the HTTP API."""

    def __init__(self, config: Config, cell: str, live_view: LiveView | None) -> None:
        self._config = config
        self._live_view = live_view
        self._store = open_clip_store(config, cell)
        model_store = open_model_store(config, cell)
        self._annotation_service = AnnotationService(self._store, model_store.base_model.manifest)
        self._queue = AnnotationQueue(self._store, model_store, config.cell.strategy)
        self._embedding_worker = EmbeddingWorker(self._store, model_store, config.cell)
        self.site = Site(
            cell, self._store.directory, f"cefhri password --cell {cell}", [Path(__file__).parent]
        )
        self.site.register_error_handler(EXPECTED_ERRORS, format_error)
        app = self.site.app
        app.get("/")(self._render_page)
        app.get("/api/clips")(self._list_clips)
        app.get("/api/revisions")(self._get_revisions)
        app.get("/api/video")(self._get_video)
        app.get("/api/geometry")(self._get_geometry)
        app.get("/api/live")(self._get_live_frame)
        app.get("/api/labels.{suffix}")(self._export_labels)
        app.post("/api/labels")(self._import_labels)
        app.post("/api/answer")(self._annotate_clips)
        app.post("/api/trim")(self._trim_clip)
        app.post("/api/undo")(self._undo_change)

    def close(self) -> None:
        """Stop the background computation of embeddings."""
        self._embedding_worker.close()

    def _render_page(self) -> Response:
        """Return the page's HTML."""
        cameras = self._config.cell.effective_cameras if self._live_view else ()
        return self.site.render_template(
            "labelling.html",
            actions=self._config.actions,
            camera_names=[camera.name for camera in cameras],
            frame_duration_s=1 / self._config.model_spec.sample_rate_hz,
        )

    def _list_clips(
        self,
        request: Request,
        view: Literal["next", "labelled", "model", "skipped"] = "next",
        count: Annotated[int, Query(ge=1, le=MAX_CLIPS_PER_RESPONSE)] = 6,
        before: Annotated[_ClipId, Query()] = _MAX_CLIP_ID,
        action: str | None = None,
    ) -> dict[str, Any]:
        """Return up to `count` clips of `view`, and the number of labelled clips of each action.

        The view "next" is the annotation queue. The others list clips newest first, with ids below `before`
        and, if `action` is given, with that label or pseudo-label.
        """
        self._embedding_worker.notify_activity()
        if view == "next":
            suggestions = self._queue.lease_clips(count, self.site.get_session_token(request))
        else:
            state = _CLIP_STATES_BY_VIEW[view]
            clips = self._store.list_clips_page(state, limit=count, before_id=before, action_id=action)
            suggestions = self._queue.suggest_labels(clips)
        return {"clips": _serialize_clips(suggestions), "labelled": self._store.count_clips_by_label()}

    def _get_revisions(self, clip: Annotated[list[_ClipId], Query()]) -> dict[int, int]:
        """Return the revision of each clip that still exists among those with the ids `clip`."""
        return {stored_clip.id: stored_clip.size_bytes for stored_clip in self._store.get_clips(clip)}

    def _get_video(self, clip: Annotated[_ClipId, Query()]) -> Response:
        """Return the MP4 file of the clip with the id `clip`."""
        self._store.require_clips([clip])
        return Response(self._store.get_video_path(clip).read_bytes(), media_type="video/mp4")

    def _get_geometry(self, clip: Annotated[_ClipId, Query()]) -> dict[str, Any]:
        """Return the windows and boxes of the clip with the id `clip`; see `Geometry` in static/api.js."""
        (stored_clip,) = self._store.require_clips([clip])
        if stored_clip.framing != "people":
            raise InvalidArgumentError(f"Clip {clip} has whole frames, and therefore no boxes.")
        windows, boxes, rate_hz = read_geometry(self._store.get_video_path(clip))
        return {"windows": windows.tolist(), "boxes": boxes.tolist(), "rate_hz": rate_hz}

    def _get_live_frame(self, camera: Annotated[int, Query(ge=0)] = 0) -> Response:
        """Return the latest frame of the camera with the index `camera`, or status 204 if there is none."""
        if not self._live_view or camera >= len(self._config.cell.effective_cameras):
            raise InvalidArgumentError(f"This page has no camera with the index {camera}.")
        frame = self._live_view.get_latest_frame(camera)
        if frame is None:
            return Response(status_code=204)
        # In a header, so that the frame and its prediction arrive together.
        headers = {"Decision": json.dumps(frame.prediction)}
        return Response(frame.jpeg, headers=headers, media_type="image/jpeg")

    def _export_labels(self, suffix: ExportFormat) -> Response:
        """Return the exported labels as a download."""
        headers = {
            "Content-Disposition": f'attachment; filename="{self._store.directory.name}-labels.{suffix}"'
        }
        content = export_labels(self._store, self._config, suffix)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[suffix])

    async def _import_labels(self, request: Request, name: str, replace: bool = False) -> dict[str, str]:
        """Import the request's body as a label file called `name`, and return the summary."""
        content = await request.body()
        result = await run_in_threadpool(
            import_labels, self._store, self._config, name, content, replace=replace
        )
        return {"text": result.summary}

    def _annotate_clips(self, body: _AnnotateRequest) -> dict[str, Any]:
        """Label or skip clips."""
        edits = {
            clip_id: edit if edit.new == SKIP_ANNOTATION else self._resolve_label(edit)
            for clip_id, edit in body.answers.items()
        }
        return _serialize_edit_result(self._annotation_service.annotate_clips(edits))

    def _trim_clip(self, body: _TrimRequest) -> dict[str, Any]:
        """Label a span of a clip as a new clip."""
        edit = self._resolve_label(body.answer)
        result = self._annotation_service.trim_clip(body.clip, edit, body.start_s, body.end_s)
        return _serialize_edit_result(result)

    def _undo_change(self, body: _UndoRequest) -> dict[str, Any]:
        """Undo an edit, and return the reverted clips."""
        clips = self._store.get_clips(self._annotation_service.undo_change(body.token))
        return {"clips": _serialize_clips(self._queue.suggest_labels(clips))}

    def _resolve_label(self, edit: AnnotationEdit) -> AnnotationEdit:
        """Return `edit` with its new label as an action id; raise InvalidArgumentError if it is unknown."""
        return edit._replace(new=find_action(self._config.actions, edit.new).id)


def _serialize_edit_result(result: EditResult) -> dict[str, Any]:
    """Return `result` with the keys of the HTTP API."""
    return {"token": result.undo_token, "passed": result.conflicting_ids}


def _serialize_clips(suggestions: Iterable[ClipSuggestion]) -> list[dict[str, Any]]:
    """Return each clip and its suggestion with the keys of the HTTP API; see `Clip` in static/api.js."""
    return [
        {
            "id": clip.id,
            "revision": clip.size_bytes,
            "recorded_at": clip.recorded_at,
            "start_s": clip.context_duration_s,
            "end_s": clip.context_duration_s + clip.duration_s,
            "framing": clip.framing,
            "answer": clip.annotation,
            "model_label": clip.pseudo_label,
            "suggestion": action_id,
        }
        for clip, action_id in suggestions
    ]
