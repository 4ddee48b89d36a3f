"""Drawing the worker's surroundings: the room, the workstation and the robot arm."""

import math

import cv2
import numpy as np

from cefhri.demo.canvas import Canvas, Color, scale_color, to_unit_vector
from cefhri.demo.poses import BENCH_HEIGHT, CRATE_POSITION, FIXTURE_POSITION
from cefhri.demo.worker import draw_gear
from edge_models.schema import Array

WIDTH = 640
HEIGHT = 480

# The colours of the wall, the floor and the robot, for each style of room.
_PALETTES = (
    ((196, 198, 194), (142, 142, 138), (238, 128, 28)),
    ((176, 192, 206), (128, 146, 134), (236, 200, 36)),
    ((208, 198, 176), (160, 150, 138), (60, 124, 200)),
)
_STEEL_COLOR = (92, 96, 104)
_JOINT_COLOR = (52, 54, 60)
_WINDOW_COLOR = (222, 234, 242)
_CARTON_COLOR = (178, 142, 98)
_MARKING_COLOR = (214, 190, 70)
_CRATE_COLOR = (44, 84, 160)
_BENCH_TOP_COLOR = (186, 160, 120)
# The length, radius, mean angle from the x axis and amplitude of each link of the robot.
_ROBOT_LINKS = ((0.42, 0.05, 1.5, 0.35), (0.36, 0.038, 0.1, 0.45), (0.12, 0.026, -1.2, 0.5))


def render_room(room_index: int) -> Array:
    """Render the empty room `room_index` as uint8 RGB [HEIGHT, WIDTH, 3]."""
    rng = np.random.default_rng(room_index)
    wall_color, floor_color, _ = _PALETTES[room_index % len(_PALETTES)]
    floor_depth = rng.uniform(190, 230)
    image = np.full((HEIGHT, WIDTH, 3), wall_color, np.uint8)
    # The origin is where the wall meets the floor, and the unit is a pixel.
    canvas = Canvas(image, (0, HEIGHT - floor_depth), 1)
    canvas.draw_rectangle(0, -floor_depth, WIDTH, floor_depth, floor_color)
    canvas.draw_rectangle(0, 0, WIDTH, 9, scale_color(wall_color, 0.6))
    for x in np.arange(rng.uniform(0, 90), WIDTH, 130):
        canvas.draw_rectangle(x, 9, 1, HEIGHT, scale_color(wall_color, 0.85))
        canvas.draw_rectangle(x + 18, 165, 94, 58, _STEEL_COLOR)
        for pane_offset in (21, 67):
            canvas.draw_rectangle(x + pane_offset, 168, 42, 52, _WINDOW_COLOR)
        near_x = WIDTH / 2 + 2.2 * (x - WIDTH / 2)
        joint = [(x, 0), (near_x, -floor_depth), (near_x + 1, -floor_depth)]
        canvas.draw_polygon(joint, scale_color(floor_color, 0.85))
    canvas.draw_rectangle(0, 24 - floor_depth, WIDTH, 6, _MARKING_COLOR)
    _draw_shelves(canvas, rng.uniform(10, WIDTH - 140), rng)

    lighting = cv2.resize(rng.normal(1, 0.05, (4, 5)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    texture = cv2.resize(rng.normal(0, 0.015, (HEIGHT // 4, WIDTH // 4)), (WIDTH, HEIGHT))
    lit_image: Array = (image * (lighting + texture)[..., None]).clip(0, 255).astype(np.uint8)
    return lit_image


def get_robot_color(room_index: int) -> Color:
    """Return the colour of the robot in the room `room_index`."""
    return _PALETTES[room_index % len(_PALETTES)][2]


def draw_workstation(canvas: Canvas) -> None:
    """Draw the bench, its fixture and a crate of parts, in the coordinates of the worker's poses."""
    canvas.draw_shadow((0.52, 0.02), (0.36, 0.05))
    for x in (0.34, 0.74):
        canvas.draw_rectangle(x, 0.04, 0.022, BENCH_HEIGHT - 0.06, _STEEL_COLOR)
    canvas.draw_rectangle(0.31, BENCH_HEIGHT - 0.035, 0.48, 0.035, _BENCH_TOP_COLOR)
    canvas.draw_rectangle(FIXTURE_POSITION[0] - 0.06, BENCH_HEIGHT, 0.12, 0.03, _JOINT_COLOR)
    crate_x, crate_y = CRATE_POSITION
    for offset in (0.02, 0.1):
        draw_gear(canvas, (crate_x + offset, crate_y - 0.04))
    canvas.draw_rectangle(crate_x - 0.05, 0.01, 0.24, crate_y - 0.06, _CRATE_COLOR)
    canvas.draw_rectangle(crate_x - 0.06, crate_y - 0.07, 0.26, 0.02, scale_color(_CRATE_COLOR, 0.7))


def draw_robot(canvas: Canvas, color: Color, phases_rad: Array) -> None:
    """Draw a robot arm on a pedestal at the origin. `phases_rad` [3] has the phase of each link's cycle."""
    canvas.draw_shadow((0.05, 0), (0.3, 0.05))
    canvas.draw_rectangle(-0.16, 0, 0.32, 0.03, _JOINT_COLOR)
    canvas.draw_rectangle(-0.12, 0.03, 0.24, 0.17, _STEEL_COLOR)
    canvas.draw_polygon([(-0.1, 0.2), (0.1, 0.2), (0.06, 0.31), (-0.06, 0.31)], scale_color(color, 0.8))
    joint = np.array([0, 0.3])
    for (length, radius, mean_rad, amplitude_rad), phase_rad in zip(_ROBOT_LINKS, phases_rad, strict=True):
        axis = to_unit_vector(mean_rad + amplitude_rad * math.sin(phase_rad))
        normal = np.array([-axis[1], axis[0]])
        end = joint + length * axis
        for offset, brightness in ((-radius, 0.75), (-radius / 3, 1)):
            corners = [point + side * normal for point in (joint, end) for side in (offset, radius)]
            canvas.draw_polygon(corners, scale_color(color, brightness))
        canvas.draw_ellipse(joint, 1.25 * radius, _JOINT_COLOR)
        canvas.draw_ellipse(joint, 0.6 * radius, _STEEL_COLOR)
        joint = end
    fingers = [
        joint + reach * axis + side * normal
        for reach, side in ((0.07, 0.035), (0, 0.035), (0, -0.035), (0.07, -0.035))
    ]
    canvas.draw_limb(fingers, 0.01, _JOINT_COLOR)


def _draw_shelves(canvas: Canvas, left: float, rng: np.random.Generator) -> None:
    """Draw a rack of cartons against the wall, in pixel units."""
    for bottom in (2, 44, 86):
        canvas.draw_rectangle(left, bottom, 130, 3, _STEEL_COLOR)
        for offset in (7, 48, 89):
            width, height, brightness = rng.uniform((20, 14, 0.8), (36, 32, 1.15))
            canvas.draw_rectangle(
                left + offset, bottom + 4, width, height, scale_color(_CARTON_COLOR, brightness)
            )
    for offset in (0, 128):
        canvas.draw_rectangle(left + offset, -6, 3, 132, _STEEL_COLOR)
