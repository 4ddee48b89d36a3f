"""Drawing the worker, with the proportions and the shading that the person detector needs.

One unit of the canvas is the worker's height, and its origin is on the floor between the feet.
"""

import math
from typing import NamedTuple

import numpy as np

from cefhri.demo.canvas import Canvas, Color, scale_color, to_unit_vector
from cefhri.demo.poses import Point, Pose, locate_middle_joint
from edge_models.schema import Array

_SKIN_COLORS = ((232, 184, 152), (205, 148, 112), (170, 116, 84), (128, 86, 62))
_HAIR_COLORS = ((30, 24, 22), (66, 44, 30), (110, 80, 48))
_HELMET_COLORS = (None, None, (240, 240, 235), (240, 200, 40))
_SHIRT_COLORS = ((52, 84, 150), (168, 52, 48), (58, 112, 78), (66, 70, 80), (222, 222, 216), (96, 140, 188))
_TROUSER_COLORS = ((44, 58, 96), (46, 46, 52), (68, 90, 128), (98, 84, 62))
_SHOE_COLOR = (44, 36, 32)
_GEAR_COLOR = (225, 190, 60)
_SCREWDRIVER_SHAFT_COLOR = (215, 215, 225)
_SCREWDRIVER_HANDLE_COLOR = (235, 45, 35)
_HIP_HEIGHT = 0.52
_LEG_BONE_LENGTH = 0.24
_ARM_BONE_LENGTH = 0.178
# The limbs on the far side are in the body's shadow.
_FAR_SIDE_BRIGHTNESS = 0.85


class Appearance(NamedTuple):
    """The worker's colours and clothes. `helmet` is None for a bare head."""

    skin: Color
    hair: Color
    helmet: Color | None
    shirt: Color
    trousers: Color
    has_long_sleeves: bool


def sample_appearance(rng: np.random.Generator) -> Appearance:
    """Return a random appearance."""
    return Appearance(
        skin=_SKIN_COLORS[rng.integers(len(_SKIN_COLORS))],
        hair=_HAIR_COLORS[rng.integers(len(_HAIR_COLORS))],
        helmet=_HELMET_COLORS[rng.integers(len(_HELMET_COLORS))],
        shirt=_SHIRT_COLORS[rng.integers(len(_SHIRT_COLORS))],
        trousers=_TROUSER_COLORS[rng.integers(len(_TROUSER_COLORS))],
        has_long_sleeves=rng.random() < 0.4,
    )


def draw_worker(canvas: Canvas, appearance: Appearance, pose: Pose) -> None:
    """Draw the worker in three-quarter view, with any part or tool, from the far side to the near side."""
    hips = np.array([-0.14 * pose.lean_rad, _HIP_HEIGHT - pose.crouch])
    up = to_unit_vector(math.pi / 2 - pose.lean_rad)
    forward = to_unit_vector(-pose.lean_rad)
    shoulders = hips + 0.28 * up
    # A worker who leans towards the bench also turns to it, which foreshortens the shoulders.
    shoulder_offset = 0.08 * max(0.3, 1 - 1.6 * abs(pose.lean_rad)) * forward

    canvas.draw_shadow((-0.04, 0.01), (0.28, 0.05))
    _draw_arm(canvas, appearance, shoulders + shoulder_offset, pose.far_hand, _FAR_SIDE_BRIGHTNESS)
    far_trousers = scale_color(appearance.trousers, _FAR_SIDE_BRIGHTNESS)
    _draw_leg(canvas, hips + 0.03 * forward, np.array([pose.stride, 0.06]), far_trousers)
    _draw_leg(canvas, hips - 0.03 * forward, np.array([-pose.stride, 0.04]), appearance.trousers)
    canvas.draw_limb([hips, hips + 0.03 * up], 0.082, appearance.trousers)
    canvas.draw_limb([shoulders, shoulders + 0.1 * up], (0.03, 0.025), scale_color(appearance.skin, 0.85))
    _draw_torso(canvas, appearance.shirt, hips, up, shoulder_offset)
    _draw_head(canvas, appearance, shoulders + 0.135 * up + 0.012 * forward, pose.lean_rad)
    if pose.part:
        draw_gear(canvas, pose.part)
    if pose.screwdriver_tip:
        hand, tip = np.array([pose.near_hand, pose.screwdriver_tip])
        canvas.draw_limb([hand, tip], 0.007, _SCREWDRIVER_SHAFT_COLOR)
        canvas.draw_limb([hand, (hand + tip) / 2], 0.017, _SCREWDRIVER_HANDLE_COLOR)
    _draw_arm(canvas, appearance, shoulders - shoulder_offset, pose.near_hand, 1.05)


def draw_gear(canvas: Canvas, center: Point) -> None:
    """Draw a gear with eight teeth, which is the part that the worker handles."""
    for angle_rad in np.linspace(0, math.tau, 8, endpoint=False):
        canvas.draw_ellipse(center + 0.04 * to_unit_vector(angle_rad), 0.01, scale_color(_GEAR_COLOR, 0.8))
    canvas.draw_ellipse(center, 0.036, _GEAR_COLOR)
    canvas.draw_ellipse(center, 0.011, scale_color(_GEAR_COLOR, 0.3))


def _draw_torso(canvas: Canvas, shirt: Color, hips: Array, up: Array, shoulder_offset: Array) -> None:
    """Draw the shirt, with its hem and creases."""
    forward = np.array([up[1], -up[0]])
    shoulders = hips + 0.28 * up
    canvas.draw_limb(
        [shoulders - shoulder_offset, shoulders + 0.02 * up, shoulders + shoulder_offset], 0.033, shirt
    )
    hem = [hips + 0.02 * up + side * 0.082 * forward for side in (-1, 1)]
    chest = [hips + 0.2 * up + side * 0.078 * forward for side in (-1, 1)]
    canvas.draw_polygon(hem + chest, scale_color(shirt, 0.7))
    canvas.draw_limb([hips + 0.095 * up, hips + 0.225 * up], (0.076, 0.088), shirt)
    for height, side in ((0.05, 0.02), (0.09, -0.025), (0.15, -0.01)):
        start = hips + height * up + (side - 0.04) * forward
        end = start + 0.07 * forward + 0.03 * up
        canvas.draw_polygon([start, start + 0.008 * up, end], scale_color(shirt, 0.66))


def _draw_leg(canvas: Canvas, hip: Array, foot: Array, trousers: Color) -> None:
    """Draw a leg and its shoe."""
    knee, ankle = locate_middle_joint(hip, foot, _LEG_BONE_LENGTH, bend_sign=1)
    canvas.draw_limb(ankle + np.array([(-0.008, -0.017), (0.066, -0.028)]), (0.024, 0.015), _SHOE_COLOR)
    calf = 0.65 * knee + 0.35 * ankle
    canvas.draw_limb([hip, knee, calf, ankle + (0, 0.015)], (0.055, 0.038, 0.037, 0.025), trousers)


def _draw_arm(
    canvas: Canvas, appearance: Appearance, shoulder: Array, target: Point, brightness: float
) -> None:
    """Draw an arm whose hand reaches for `target`."""
    elbow, hand = locate_middle_joint(shoulder, np.array(target), _ARM_BONE_LENGTH, bend_sign=-1)
    wrist = 0.8 * hand + 0.2 * elbow
    skin = scale_color(appearance.skin, brightness)
    shirt = scale_color(appearance.shirt, brightness)
    fingertips = 1.15 * hand - 0.15 * elbow
    canvas.draw_limb([shoulder, elbow, wrist, hand, fingertips], (0.029, 0.025, 0.016, 0.021, 0.012), skin)
    if appearance.has_long_sleeves:
        canvas.draw_limb([shoulder, elbow, 0.8 * wrist + 0.2 * elbow], (0.035, 0.029, 0.022), shirt)
    else:
        canvas.draw_limb([shoulder, 0.45 * shoulder + 0.55 * elbow], (0.035, 0.031), shirt)


def _draw_head(canvas: Canvas, appearance: Appearance, center: Array, lean_rad: float) -> None:
    """Draw the head, with a face and hair or a helmet."""
    axes = np.array([to_unit_vector(-0.7 * lean_rad), to_unit_vector(math.pi / 2 - 0.7 * lean_rad)])

    def locate_points(*offsets: Point) -> Array:
        """Convert `offsets` along the head's own axes to canvas coordinates."""
        points: Array = center + np.array(offsets) @ axes
        return points

    skin, hair = appearance.skin, appearance.hair
    canvas.draw_limb(locate_points((-0.006, 0.016), (-0.012, -0.004)), (0.05, 0.04), hair)
    canvas.draw_limb(locate_points((0.01, 0.004), (0.016, -0.034)), (0.04, 0.029), skin)
    canvas.draw_limb(locate_points((-0.022, 0.028), (0.018, 0.043)), (0.027, 0.02), hair)
    canvas.draw_limb(locate_points((0.04, -0.002), (0.048, -0.018)), (0.004, 0.008), skin)
    canvas.draw_ellipse(locate_points((-0.025, -0.008))[0], (0.007, 0.012), scale_color(skin, 0.8))
    for eye in locate_points((0.013, 0.003), (0.039, 0.003)):
        canvas.draw_ellipse(eye, (0.007, 0.003), scale_color(skin, 0.35))
    canvas.draw_ellipse(locate_points((0.028, -0.037))[0], (0.01, 0.002), scale_color(skin, 0.55))
    if appearance.helmet:
        dome = [
            (0.056 * math.cos(angle), 0.024 + 0.052 * math.sin(angle)) for angle in np.linspace(0, math.pi, 9)
        ]
        canvas.draw_polygon(locate_points(*dome), scale_color(appearance.helmet, 0.9))
        canvas.draw_limb(locate_points((-0.054, 0.022), (0.07, 0.026)), 0.006, appearance.helmet)
