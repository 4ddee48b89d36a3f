"""Synthetic video of a worker beside a moving robot. It demonstrates the system, not its real accuracy."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from cefhri.demo import poses
from cefhri.demo.canvas import Canvas
from cefhri.demo.room import HEIGHT, WIDTH, draw_robot, draw_workstation, get_robot_color, render_room
from cefhri.demo.worker import draw_worker, sample_appearance
from edge_models.schema import IDLE, Array
from edge_models.video.encoding import encode_mp4

MOVING_ACTIONS = (poses.PICK, poses.PLACE, poses.SCREW, poses.WAVE)
ACTIONS = (*MOVING_ACTIONS, IDLE)
FRAME_RATE_HZ = 5.0
CLIP_FRAME_COUNT = 10
ROOM_COUNT = 3
ROOM_PATTERN = r"room(\d+)"
"""A regular expression that extracts the room's index from the file name of a dataset's clip."""
# With this many, each of three cells holds out one clip of every action for the promotion gate.
_TRAIN_CLIPS_PER_ACTION = 15
# The clip counts are multiples of `ROOM_COUNT`, so a clip's index in the dataset is a seed for its room.
_VAL_CLIPS_PER_ACTION = 6

# The camera's video repeats each action, because otherwise every recorded clip would span two.
LIVE_REPEAT_COUNT = 3
_LIVE_IDLE_FRAME_COUNT = 40
# Each is in radians a frame.
_GESTURE_PHASE_STEP = 1.9
_GAIT_PHASE_STEP = 1.1
# In body heights a frame.
_WALKING_SPEED = 0.12
_BLUR_SIGMA = 0.7
_NOISE_SIGMA = 0.8

_render_cached_room = functools.lru_cache(ROOM_COUNT)(render_room)


class _SceneRenderer:
    """Renders consecutive frames of one scene.

    `seed` modulo `ROOM_COUNT` selects the room. `seed` also selects the worker's appearance, the positions,
    the exposure and the robot's movement, none of which depends on the action.
    """

    def __init__(self, seed: int) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._frame_index = 0
        self._appearance = sample_appearance(rng)
        self._worker_height = rng.uniform(0.4, 0.5) * HEIGHT
        self._direction = int(rng.choice((-1, 1)))
        self._worker_x = WIDTH / 2 - self._direction * rng.uniform(70, 180)
        self._floor_y = rng.uniform(0.76, 0.88) * HEIGHT
        self._gesture_phase_rad = rng.uniform(0, math.tau)
        self._robot_origin = (WIDTH / 2 + self._direction * rng.uniform(170, 230), self._floor_y - 15)
        self._robot_color = get_robot_color(seed % ROOM_COUNT)
        self._robot_phases_rad = rng.uniform(0, math.tau, 3)
        self._robot_phase_steps = rng.uniform(0.25, 0.6, 3)
        # A live window begins anywhere in an action's cycle, so the training clips must too.
        self._start_progress = rng.random()
        room = _render_cached_room(seed % ROOM_COUNT)
        self._background = cv2.convertScaleAbs(room, alpha=rng.uniform(0.88, 1.08))
        draw_workstation(self._create_worker_canvas(self._background))

    def render_action(self, action: str, frame_count: int) -> Iterator[Array]:
        """Yield one repetition of `action`. For `IDLE`, the robot moves alone."""
        for progress in (self._start_progress + np.arange(frame_count) / frame_count) % 1:
            phase_rad = self._gesture_phase_rad + _GESTURE_PHASE_STEP * self._frame_index
            yield self._render_frame(
                None if action == IDLE else poses.compute_action_pose(action, progress, phase_rad)
            )

    def render_walk(self, *, is_leaving: bool) -> Iterator[Array]:
        """Yield the worker's walk between the bench and the edge of the frame that is behind the worker."""
        edge_distance = WIDTH / 2 + self._direction * (self._worker_x - WIDTH / 2)
        distances = np.arange(0, edge_distance / self._worker_height + 0.3, _WALKING_SPEED)
        for distance in distances if is_leaving else distances[::-1]:
            pose = poses.compute_walking_pose(_GAIT_PHASE_STEP * self._frame_index)
            yield self._render_frame(pose, distance, is_turned=is_leaving)

    def _render_frame(
        self, pose: poses.Pose | None, distance: float = 0, *, is_turned: bool = False
    ) -> Array:
        """Render the next frame. The worker is `distance` body heights from the bench, or absent."""
        frame = self._background.copy()
        robot_canvas = Canvas(frame, self._robot_origin, self._worker_height, -self._direction)
        robot_phases_rad = self._robot_phases_rad + self._robot_phase_steps * self._frame_index
        draw_robot(robot_canvas, self._robot_color, robot_phases_rad)
        if pose is not None:
            draw_worker(
                self._create_worker_canvas(frame, distance, is_turned=is_turned), self._appearance, pose
            )
        self._frame_index += 1
        noise = _generate_noise()[self._rng.integers(HEIGHT) :][:HEIGHT]
        return cv2.add(cv2.GaussianBlur(frame, (3, 3), _BLUR_SIGMA), noise, dtype=cv2.CV_8U)

    def _create_worker_canvas(self, image: Array, distance: float = 0, *, is_turned: bool = False) -> Canvas:
        """Return the canvas of a worker at `distance` from the bench, facing it unless `is_turned`."""
        origin = (self._worker_x - self._direction * distance * self._worker_height, self._floor_y)
        return Canvas(image, origin, self._worker_height, -self._direction if is_turned else self._direction)


def list_dataset_clips(train_directory: Path, val_directory: Path) -> list[tuple[Path, str]]:
    """Return the path and the action of each clip of a small dataset, without rendering any.

    A clip's index in the list is the seed that renders the room in its file name. Only the validation set has
    `IDLE` clips, because a scene without a person is idle without training.
    """
    splits = (
        (train_directory, MOVING_ACTIONS, _TRAIN_CLIPS_PER_ACTION),
        (val_directory, ACTIONS, _VAL_CLIPS_PER_ACTION),
    )
    return [
        (directory / action / f"room{index % ROOM_COUNT}_{index}.mp4", action)
        for directory, actions, clip_count in splits
        for action in actions
        for index in range(clip_count)
    ]


def write_clip(path: Path, action: str, seed: int) -> None:
    """Render a clip of `action`, and write it to `path` as MP4."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_mp4(render_frames(action, CLIP_FRAME_COUNT, seed), FRAME_RATE_HZ))


def render_frames(action: str, frame_count: int, seed: int) -> list[Array]:
    """Render `action` as uint8 RGB frames [HEIGHT, WIDTH, 3]. `seed` selects the room, worker and layout."""
    return list(_SceneRenderer(seed).render_action(action, frame_count))


def render_camera_loop(seed: int, *, starts_idle: bool) -> Iterator[Array]:
    """Yield a video to loop: the worker performs every action, leaves the robot alone, and returns."""
    renderer = _SceneRenderer(seed)
    steps = [
        renderer.render_action(MOVING_ACTIONS[(seed + index) % len(MOVING_ACTIONS)], CLIP_FRAME_COUNT)
        for index in range(len(MOVING_ACTIONS))
        for _ in range(LIVE_REPEAT_COUNT)
    ]
    steps.append(renderer.render_walk(is_leaving=True))
    absence = [renderer.render_action(IDLE, _LIVE_IDLE_FRAME_COUNT), renderer.render_walk(is_leaving=False)]
    for step in absence + steps if starts_idle else steps + absence:
        yield from step


@functools.cache
def _generate_noise() -> Array:
    """Return sensor noise, int8 [2 * HEIGHT, WIDTH, 3]. Slicing it is cheaper than sampling each frame."""
    luminance = np.random.default_rng(0).normal(0, _NOISE_SIGMA, (2 * HEIGHT, WIDTH, 1))
    return luminance.round().astype(np.int8).repeat(3, axis=2)
