"""Models and networks that are built in this process, without the build cache."""

from dataclasses import replace

import numpy as np

from cefhri.config.recipes import RECIPES
from cefhri.training.cross_validation import ClipDescriptors, compute_statistics, cross_validate
from dev_support.synthetic import COLORS
from edge_models.datasets import create_actions
from edge_models.nn.factory import build_network, create_base_model
from edge_models.schema import FEATURE_GROUPS, ModelSpec
from edge_models.video.motion import estimate_clip_motion
from fl_coordinator.lda.calibration import fit_calibration
from fl_coordinator.lda.solver import solve_lda


def make_base_model(backbone, recipe="paper", labels=COLORS, image_size=None):
    """Create the untrained model of the named `recipe` on `backbone`."""
    preset = RECIPES[recipe]
    model_spec = ModelSpec(
        actions=create_actions(labels),
        backbone=str(backbone),
        sample_rate_hz=preset.sample_rate_hz,
        image_size=image_size,
        architecture=preset.architecture,
    )
    return create_base_model(model_spec)


def randomize_model(model, version, seed=0):
    """Return a copy of `model` as `version`, with random adapters and a random head, as if trained."""
    rng = np.random.default_rng(seed)
    tensors = {
        name: rng.normal(0, 0.3, array.shape).astype(np.float32) for name, array in model.tensors.items()
    }
    return replace(model, manifest=model.manifest.model_copy(update={"version": version}), tensors=tensors)


def make_solved_model(base_model, version, crop_fraction, group_dims):
    """Return `base_model` as `version`, with an LDA head that is solved from random descriptors.

    `crop_fraction` of the clips count as crops. `group_dims` is that of an engine for `base_model`.
    """
    rng = np.random.default_rng(version)
    class_count = len(base_model.label_names)
    dims_by_group = dict(zip(FEATURE_GROUPS, group_dims, strict=True))
    clips = [
        ClipDescriptors(
            index,
            index % class_count,
            rng.normal(size=(2, base_model.descriptor_dim)),
            is_crop=index < crop_fraction * 4 * class_count,
        )
        for index in range(4 * class_count)
    ]
    statistics = compute_statistics(clips, dims_by_group, class_count)
    validation_result = cross_validate(clips, statistics, base_model.linear_head_tensors)
    calibration = fit_calibration(validation_result, [False] * len(group_dims))
    tensors = base_model.tensors | solve_lda(statistics) | calibration.tensors
    return replace(
        base_model, manifest=base_model.manifest.model_copy(update={"version": version}), tensors=tensors
    )


def load_network(model):
    """Build the PyTorch network of `model`, with its adapters and its linear head."""
    network = build_network(model.manifest)
    network.set_parameters(model.adapter_tensors | model.linear_head_tensors)
    return network


def make_network_inputs(network, frames):
    """Return a clip's frames and their motion as batches of one, for a causal `network`."""
    motion = estimate_clip_motion(frames, network.tower.embedding.grid)
    return network.to_batch(frames), network.to_batch(motion)
