"""The worker's movements. Positions are in body heights, from the floor under the worker: x forward, y up."""

import math
from typing import NamedTuple

import numpy as np

from edge_models.schema import Array

PICK = "picking up a part"
PLACE = "placing a part"
SCREW = "using a screwdriver"
WAVE = "waving a hand"

BENCH_HEIGHT = 0.5
FIXTURE_POSITION = (0.43, BENCH_HEIGHT + 0.04)
CRATE_POSITION = (0.3, 0.25)
_RESTING_HAND = (-0.09, 0.45)
_RESTING_FAR_HAND = (0.13, 0.46)

Point = tuple[float, float]


class Pose(NamedTuple):
    """The worker's pose in one frame.

    Attributes:
        near_hand: The target of the hand that is nearer to the camera.
        far_hand: The target of the other hand.
        lean_rad: The torso's forward angle from the vertical.
        crouch: How far the hips are lowered.
        stride: How far each foot is from the midpoint of the two.
        part: The position of the part, or None if there is none.
        screwdriver_tip: The tip of the screwdriver in the near hand, or None if there is none.
    """

    near_hand: Point = _RESTING_HAND
    far_hand: Point = _RESTING_FAR_HAND
    lean_rad: float = 0.0
    crouch: float = 0.0
    stride: float = 0.075
    part: Point | None = None
    screwdriver_tip: Point | None = None


def compute_action_pose(action: str, progress: float, phase_rad: float) -> Pose:
    """Return the pose of `action` at `progress`, from 0 to 1. `phase_rad` drives its periodic movements.

    Raises:
        ValueError: `action` has no animation.
    """
    oscillation = math.sin(phase_rad)
    if action == PICK:
        depth = float(np.interp(progress, (0, 0.4, 0.55, 1), (0.25, 1, 1, 0.2)))
        hand = _interpolate_path([(0.1, 0.58), (CRATE_POSITION[0], CRATE_POSITION[1] + 0.04)], depth)
        part = (hand[0] + 0.03, hand[1] - 0.03) if progress > 0.5 else None
        return Pose(hand, (hand[0] + 0.06, hand[1] + 0.02), 0.8 * depth, 0.09 * depth, 0.1, part)
    if action == PLACE:
        release = (FIXTURE_POSITION[0] - 0.05, FIXTURE_POSITION[1] + 0.025)
        hand = _interpolate_path([(0.1, 0.68), (0.28, 0.76), release, release, (0.16, 0.6)], progress)
        part_x, part_y = hand if progress < 0.7 else release
        lean_rad = 0.8 * max(0, hand[0] - 0.1)
        return Pose(hand, (hand[0] + 0.07, hand[1] + 0.02), lean_rad, part=(part_x + 0.05, part_y))
    if action == SCREW:
        tip = (FIXTURE_POSITION[0] - 0.04, FIXTURE_POSITION[1] + 0.03)
        # The worker stands upright and pumps the screwdriver, so that no frame looks like placing a part.
        hand = (0.3, 0.76 + 0.06 * oscillation)
        return Pose(hand, (0.16, 0.6), 0.02 * oscillation, 0.01, 0.09, FIXTURE_POSITION, tip)
    if action == WAVE:
        hand = (0.22 + 0.1 * oscillation, 1.03 - 0.04 * oscillation)
        return Pose(far_hand=hand, lean_rad=-0.03 + 0.015 * oscillation)
    raise ValueError(f"The action {action!r} has no animation.")


def compute_walking_pose(phase_rad: float) -> Pose:
    """Return the pose at `phase_rad` of the gait cycle."""
    swing = math.sin(phase_rad)
    return Pose((-0.04 + 0.1 * swing, 0.46), (0.08 - 0.1 * swing, 0.46), 0.05, 0.02 * swing**2, 0.16 * swing)


def locate_middle_joint(root: Array, end: Array, bone_length: float, bend_sign: int) -> tuple[Array, Array]:
    """Solve the inverse kinematics of two equal bones, and return the middle joint and the reached end.

    With a `bend_sign` of 1, the middle joint is counterclockwise of the line from `root` to `end`.
    """
    distance = float(np.linalg.norm(end - root))
    axis = (end - root) / distance
    half_reach = min(distance / 2, bone_length)
    offset = bend_sign * math.sqrt(bone_length**2 - half_reach**2) * np.array([-axis[1], axis[0]])
    return root + half_reach * axis + offset, root + 2 * half_reach * axis


def _interpolate_path(waypoints: list[Point], progress: float) -> Point:
    """Return the position at `progress`, from 0 to 1, along `waypoints` that are evenly spaced in time."""
    times = np.linspace(0, 1, len(waypoints))
    x, y = (float(np.interp(progress, times, coordinates)) for coordinates in np.transpose(waypoints))
    return x, y
