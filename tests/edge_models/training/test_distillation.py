"""Distilling a smaller backbone, and transferring its adapters to the teacher."""

import numpy as np
import pytest
import torch

from dev_support.models import load_network, make_base_model, randomize_model
from edge_models.backbones.loading import Checkpoint
from edge_models.datasets import load_unlabelled_directory
from edge_models.errors import InvalidArgumentError, ModelError
from edge_models.schema import Action, ModelSpec, RuntimeConfig
from edge_models.training.distillation import DistillationPlan, distill_backbone, transfer_to_teacher


@pytest.fixture
def make_student(val_dir, tmp_path):
    """A function that distils a checkpoint on two videos, and returns the student's directory."""

    def distill(teacher, dropped_block_count, *, epochs=0, drop_first_blocks=False):
        model_spec = ModelSpec(actions=(Action.from_name("any"),), backbone=str(teacher))
        plan = DistillationPlan(dropped_block_count, epochs, drop_first_blocks)
        videos = load_unlabelled_directory(val_dir)[:2]
        student_directory = tmp_path / f"student_of_{teacher.name}"
        distill_backbone(model_spec, plan, videos, student_directory, RuntimeConfig())
        return student_directory

    return distill


def load_weights(directory):
    return Checkpoint(str(directory)).load_weights()


@pytest.mark.parametrize("backbone_fixture", ["backbone", "videomae", "dinov2"])
def test_distillation_changes_every_weight_except_the_final_norm(backbone_fixture, request, make_student):
    teacher = request.getfixturevalue(backbone_fixture)
    teacher_weights = load_weights(teacher)
    student_weights = load_weights(make_student(teacher, 1, epochs=3))
    assert student_weights.keys() < teacher_weights.keys()
    unchanged_names = {
        name
        for name, tensor in student_weights.items()
        if name.endswith("weight") and torch.equal(tensor, teacher_weights[name])
    }
    assert unchanged_names == {"norm.weight"}


@pytest.mark.parametrize(("drop_first_blocks", "teacher_indices"), [(False, (0, 1, 2)), (True, (2, 3, 4))])
def test_last_or_first_blocks_are_dropped(backbone, make_student, drop_first_blocks, teacher_indices):
    student_weights = load_weights(make_student(backbone, 2, drop_first_blocks=drop_first_blocks))
    teacher_weights = load_weights(backbone)
    for index, teacher_index in enumerate(teacher_indices):
        expected = teacher_weights[f"blocks.{teacher_index}.fc1.weight"]
        assert torch.equal(student_weights[f"blocks.{index}.fc1.weight"], expected)
    assert not any("text" in name or name.startswith("blocks.3") for name in student_weights)


def test_adapters_transfer_to_the_last_blocks_of_the_teacher(backbone, make_student):
    model = randomize_model(make_base_model(make_student(backbone, 2)), version=1)
    network = load_network(transfer_to_teacher(model, str(backbone)))
    assert (len(network.tower.blocks), list(network.adapters)) == (5, ["2", "3", "4"])
    for index in range(3):
        expected = model.tensors[f"adapters.{index}.up"]
        np.testing.assert_array_equal(network.adapters[str(index + 2)].up, expected)


def test_dropping_every_block_is_rejected(videomae, make_student):
    with pytest.raises(InvalidArgumentError, match="has 5 blocks"):
        make_student(videomae, 5)


def test_invalid_transfer_is_rejected_with_the_cause(videomae, dinov2, make_student):
    student = make_student(videomae, 1)
    for model, teacher, expected_message in [
        (make_base_model(videomae), videomae, "not trained on a backbone from"),
        (make_base_model(student), dinov2, "not distilled from"),
        (make_base_model(student, "bias"), videomae, "does not plug"),
        (make_base_model(make_student(dinov2, 1), "default"), dinov2, "does not plug"),
    ]:
        with pytest.raises(ModelError, match=expected_message):
            transfer_to_teacher(model, str(teacher))
