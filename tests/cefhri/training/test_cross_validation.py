"""The LDA head and its cross-validation, on synthetic descriptors whose discriminative features are known."""

from typing import NamedTuple

import numpy as np
import pytest

from cefhri.training.cross_validation import (
    ClipDescriptors,
    compute_statistics,
    cross_validate,
    is_validation_clip,
)
from edge_models.heads import LdaHead, OpenSetHead, softmax
from edge_models.schema import FEATURE_GROUPS, Array
from edge_models.tensor_names import HEAD_BIAS, HEAD_FUSION_WEIGHTS, HEAD_OOD_MEAN, HEAD_WEIGHT
from fl_coordinator.aggregation.aggregators import compute_weighted_sum
from fl_coordinator.lda.calibration import fit_calibration
from fl_coordinator.lda.solver import solve_lda
from fl_coordinator.lda.statistics import SufficientStatistics

GROUP_DIMS = dict(zip(FEATURE_GROUPS, (20, 10, 20, 20), strict=True))
DESCRIPTOR_DIM = sum(GROUP_DIMS.values())
FLOW_COLUMNS = slice(20, 29)
EMPTY_SCENE_COLUMN = 29
CLASS_COUNT = 5
IDLE_INDEX = 4
UNSEEN_ACTION = 5
UNSEEN_ROOMS = range(10, 40)
# The actions of each client. Client i records in room i.
ONE_ACTION_PER_CLIENT = [[0], [1], [2], [3]] * 2
ALL_ACTIONS = [0, 1, 2, 3]


class Evaluation(NamedTuple):
    top_scores: Array
    accuracy: float


class SyntheticPlant:
    """Generates descriptors, and fits a head to them as a training run does.

    Each of `flow`, `appearance`, `room` and `zero_shot` is the size of that effect on a descriptor, in
    standard deviations of the noise.
    """

    def __init__(self, seed, flow=0.0, appearance=0.0, room=0.0, zero_shot=0.0):
        self.rng = np.random.default_rng(seed)
        self.action_means = appearance * self.rng.normal(size=(6, DESCRIPTOR_DIM))
        self.action_means[:, FLOW_COLUMNS] = flow * self.rng.normal(size=(6, 9))
        self.action_means[:, :6] += zero_shot * np.eye(6)
        self.room_offsets = room * self.rng.normal(size=(40, DESCRIPTOR_DIM))
        self.room_offsets[:, :6] = 0
        self.room_offsets[:, FLOW_COLUMNS] = 0
        self.zero_shot_head = {
            HEAD_WEIGHT: 2 * np.eye(CLASS_COUNT, DESCRIPTOR_DIM),
            HEAD_BIAS: np.zeros(CLASS_COUNT),
        }

    def sample_descriptors(self, action, room, count=1):
        noise = self.rng.normal(size=(count, DESCRIPTOR_DIM))
        descriptors = self.action_means[action] + self.room_offsets[room] + noise
        descriptors[:, EMPTY_SCENE_COLUMN] = 0
        return descriptors

    def fit_head(
        self, actions_by_client, clips_per_action=12, initial_calibration=None, has_validation_clips=True
    ):
        """Solve and calibrate a head, and set `calibration`, `tensors` and `head`."""
        clips_by_client = [
            [
                ClipDescriptors(
                    clip_id,
                    action,
                    self.sample_descriptors(action, room),
                    is_validation=has_validation_clips and is_validation_clip(clip_id),
                )
                for clip_id, action in enumerate(actions * clips_per_action)
            ]
            for room, actions in enumerate(actions_by_client)
        ]
        pooled_statistics = SufficientStatistics.from_sum(
            compute_statistics(clips, GROUP_DIMS, CLASS_COUNT) for clips in clips_by_client
        )
        results = compute_weighted_sum(
            (cross_validate(clips, pooled_statistics, self.zero_shot_head), 1) for clips in clips_by_client
        )
        is_domain_invariant = [group == "flow" for group in FEATURE_GROUPS]
        self.calibration = fit_calibration(results, is_domain_invariant, initial_calibration)
        self.tensors = solve_lda(pooled_statistics) | self.zero_shot_head | self.calibration.tensors
        self.head = OpenSetHead(self.tensors, IDLE_INDEX)

    def evaluate_head(self, rooms):
        """Score the head on 800 new descriptors from `rooms`."""
        actions = np.tile(ALL_ACTIONS, 200)
        descriptors = [self.sample_descriptors(action, self.rng.choice(rooms)) for action in actions]
        scores = self.head.compute_scores(np.vstack(descriptors))
        return Evaluation(scores.max(axis=1), np.mean(scores.argmax(axis=1) == actions))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("effect", [{"flow": 1.2}, {"zero_shot": 3}])
def test_with_one_action_per_room_the_head_relies_on_domain_invariant_features(seed, effect):
    plant = SyntheticPlant(seed, room=4, **effect)
    plant.fit_head(ONE_ACTION_PER_CLIENT)
    assert plant.evaluate_head(UNSEEN_ROOMS).accuracy > 0.8


def test_a_head_that_is_accurate_only_in_domain_is_detected():
    plant = SyntheticPlant(0, room=4, flow=0.3)
    plant.fit_head(ONE_ACTION_PER_CLIENT)
    assert plant.calibration.has_domain_shortcut
    assert (plant.tensors[HEAD_FUSION_WEIGHTS] > 0).tolist() == [False, True, False, False, True]


def test_adapters_that_have_memorized_the_rooms_gain_no_fusion_weight():
    plant = SyntheticPlant(0, room=4, flow=1)
    plant.fit_head(ONE_ACTION_PER_CLIENT)
    # As after training: the rooms of one action are now alike, so leaving a client out reveals nothing.
    plant.room_offsets[4:8] = plant.room_offsets[:4]
    plant.fit_head(ONE_ACTION_PER_CLIENT, initial_calibration=plant.calibration)
    assert plant.evaluate_head(UNSEEN_ROOMS).accuracy > 0.8
    plant.fit_head(ONE_ACTION_PER_CLIENT)
    assert plant.evaluate_head(UNSEEN_ROOMS).accuracy < 0.7


@pytest.mark.parametrize("seed", range(3))
def test_clients_with_every_action_may_rely_on_appearance_however_their_rooms_differ(seed):
    plant = SyntheticPlant(seed, appearance=1, room=6)
    plant.fit_head([ALL_ACTIONS, ALL_ACTIONS])
    assert not plant.calibration.has_domain_shortcut
    assert plant.evaluate_head([0, 1]).accuracy > 0.95


@pytest.mark.parametrize("appearance", [0.15, 0.25, 1])
def test_the_mean_top_score_is_near_the_accuracy(appearance):
    plant = SyntheticPlant(0, appearance=appearance)
    plant.fit_head([ALL_ACTIONS, ALL_ACTIONS], clips_per_action=30)
    top_scores, accuracy = plant.evaluate_head([0])
    assert top_scores.mean() == pytest.approx(accuracy, abs=0.08)


def test_an_unseen_action_is_unknown_an_empty_scene_is_idle_and_a_static_pose_is_its_action():
    plant = SyntheticPlant(0, appearance=2)
    plant.fit_head([ALL_ACTIONS])
    unseen_action = plant.sample_descriptors(UNSEEN_ACTION, 0, 50)
    static_pose = plant.sample_descriptors(2, 0, 50)
    static_pose[:, EMPTY_SCENE_COLUMN] = 1
    empty_scene = plant.sample_descriptors(UNSEEN_ACTION, 0, 50)
    empty_scene[:, EMPTY_SCENE_COLUMN] = 1
    assert np.mean(plant.head.compute_scores(unseen_action).max(axis=1) < 0.5) > 0.9
    assert (plant.head.compute_scores(empty_scene)[:, IDLE_INDEX] > 0.5).all()
    assert (plant.head.compute_scores(static_pose).argmax(axis=1) == 2).all()


def test_the_linear_head_for_training_gives_the_probabilities_of_the_fused_groups():
    plant = SyntheticPlant(0, appearance=0.3)
    plant.fit_head([ALL_ACTIONS])
    head = LdaHead(plant.tensors)
    descriptors = plant.sample_descriptors(1, 0, 5)
    fusion_weights = np.array([2, 0, 1, 3])
    linear_head = head.to_linear_head(fusion_weights)
    expected = softmax(fusion_weights @ head.compute_outputs(descriptors).logits[:, :-1])
    actual = softmax(descriptors @ linear_head[HEAD_WEIGHT].T + linear_head[HEAD_BIAS])
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_head_with_adapters_and_no_validation_clips_is_calibrated_on_all_clips():
    plant = SyntheticPlant(0, appearance=1)
    plant.fit_head([ALL_ACTIONS])
    initial_calibration = plant.calibration
    plant.fit_head([ALL_ACTIONS], initial_calibration=initial_calibration, has_validation_clips=False)
    assert plant.calibration.validation_loss is None
    assert plant.calibration.tensors[HEAD_OOD_MEAN] == pytest.approx(
        initial_calibration.tensors[HEAD_OOD_MEAN], abs=0.3
    )
