"""The initial tensors, examples and loss of a training round, for each model family."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np

from cefhri.federation.trainer_interface import InterruptCheck
from cefhri.storage.clip import Clip
from cefhri.training.cross_validation import is_validation_clip
from cefhri.training.feature_extractor import FeatureExtractor
from cefhri.training.model_assembly import get_label_indices
from edge_models import families
from edge_models.errors import DatasetError
from edge_models.heads import LdaHead
from edge_models.model_artifact import Model
from edge_models.nn.causal import CausalNetwork
from edge_models.nn.network import ClipInputs, Network
from edge_models.nn.recurrent import LstmNetwork
from edge_models.nn.windowed import WindowedNetwork
from edge_models.schema import ADAPTED_FEATURE_GROUPS, FEATURE_GROUPS, Array, Tensors
from edge_models.tensor_names import HEAD_BIAS, HEAD_LEARNED_MASK
from edge_models.training.loop import ExampleT, Objective
from edge_models.training.objectives import (
    CausalLoss,
    LstmLoss,
    TrainingExample,
    WindowedLoss,
    compute_feature_moments,
)
from fl_coordinator.protocol.tensor_names import CLASS_PRESENCE

# In training, the feature groups that adapters affect have this fusion weight. The other groups have 0,
# since they would leave the adapters no error to reduce.
TRAINING_FUSION_WEIGHT = 2.0
# Added to each class's example count, so that the log prior of an absent class is finite.
CLASS_COUNT_SMOOTHING = 0.1
MIN_TRAINING_EXAMPLES = 2


@dataclass(frozen=True)
class TrainingSetup(Generic[ExampleT]):
    """The inputs of the training loop for one round.

    Attributes:
        initial_tensors: The parameters that training starts from.
        examples: One for each clip that is trained on.
        objective: Computes the loss of a batch.
        get_auxiliary_tensors: Called after training. Returns what the coordinator needs besides the deltas.
    """

    initial_tensors: Tensors
    examples: Sequence[ExampleT]
    objective: Objective[ExampleT]
    get_auxiliary_tensors: Callable[[], Tensors] = lambda: {}


def create_training_setup(
    network: Network,
    model: Model,
    clips: Sequence[Clip],
    extractor: FeatureExtractor,
    check_interrupt: InterruptCheck,
) -> TrainingSetup[Any]:
    """Create the setup for training `model` on the labelled `clips`, according to the network's family."""
    return _SETUP_FACTORIES[network.family](network, model, clips, extractor, check_interrupt)


def _create_causal_setup(
    network: CausalNetwork,
    model: Model,
    clips: Sequence[Clip],
    extractor: FeatureExtractor,
    check_interrupt: InterruptCheck,
) -> TrainingSetup[TrainingExample[ClipInputs]]:
    """Set up adapter training on frozen features, under a linear head derived from the LDA head.

    Validation clips, and clips of classes that the head has not learned, are excluded.

    Raises:
        DatasetError: Fewer than `MIN_TRAINING_EXAMPLES` clips remain.
    """
    examples = [
        TrainingExample(
            functools.partial(extractor.compute_frozen_features, network, clip),
            label_index,
            extractor.count_context_frames(clip),
            extractor.get_framing(clip),
        )
        for clip, label_index in zip(clips, get_label_indices(model, clips), strict=True)
        if not is_validation_clip(clip.original_id) and model.tensors[HEAD_LEARNED_MASK][label_index]
    ]
    if len(examples) < MIN_TRAINING_EXAMPLES:
        raise DatasetError(
            f"The cell has {len(examples)} labelled clips to train the adapters on, "
            f"and needs {MIN_TRAINING_EXAMPLES}.",
            hint="Label more.",
        )
    fusion_weights = TRAINING_FUSION_WEIGHT * np.isin(FEATURE_GROUPS, ADAPTED_FEATURE_GROUPS)
    linear_head = LdaHead(model.tensors).to_linear_head(fusion_weights)
    # Logit adjustment: with the cell's class prior in the bias, the adapters need not learn its label skew.
    class_counts = np.bincount(
        [example.label_index for example in examples], minlength=len(model.label_names)
    )
    linear_head[HEAD_BIAS] += np.log(class_counts + CLASS_COUNT_SMOOTHING)
    objective = CausalLoss(network, network.frozen_stage_count, check_interrupt)
    return TrainingSetup(model.adapter_tensors | linear_head, examples, objective)


def _create_windowed_setup(
    network: WindowedNetwork,
    model: Model,
    clips: Sequence[Clip],
    extractor: FeatureExtractor,
    check_interrupt: InterruptCheck,
) -> TrainingSetup[TrainingExample[Array]]:
    """Set up training on decoded frames. It also reports batch norm statistics and class presence."""
    label_indices = get_label_indices(model, clips)
    examples = [
        TrainingExample(functools.partial(extractor.load_frames, clip), label_index)
        for clip, label_index in zip(clips, label_indices, strict=True)
    ]
    objective = WindowedLoss(network, len(examples), check_interrupt)
    class_presence = _encode_class_presence(model, label_indices)
    return TrainingSetup(
        model.adapter_tensors | model.linear_head_tensors,
        examples,
        objective,
        get_auxiliary_tensors=lambda: objective.compute_batch_norm_statistics() | class_presence,
    )


def _create_lstm_setup(
    network: LstmNetwork,
    model: Model,
    clips: Sequence[Clip],
    extractor: FeatureExtractor,
    check_interrupt: InterruptCheck,
) -> TrainingSetup[TrainingExample[Array]]:
    """Set up LSTM training on precomputed features. It also reports their moments and class presence."""
    label_indices = get_label_indices(model, clips)
    examples = []
    for clip, label_index in zip(clips, label_indices, strict=True):
        check_interrupt()
        frame_features = extractor.compute_frame_features(network, clip)
        # The features stay in memory, so loading an example only takes a view.
        # An example loads lazily. These features are in memory already, so its loader returns a view.
        examples.append(TrainingExample(frame_features.view, label_index))
    local_moments = compute_feature_moments([example.load_inputs() for example in examples])
    # Standardizing with local moments would remove the cell's label skew from the features, so they are
    # used only in the first round, before the plant's moments exist.
    initial_tensors = model.tensors if model.is_trained else model.tensors | local_moments
    class_presence = _encode_class_presence(model, label_indices)
    return TrainingSetup(
        initial_tensors,
        examples,
        LstmLoss(network, check_interrupt),
        get_auxiliary_tensors=lambda: local_moments | class_presence,
    )


def _encode_class_presence(model: Model, label_indices: Sequence[int]) -> Tensors:
    """Return the tensor that is 1 for each class of `model` in `label_indices`, and 0 for the others."""
    return {CLASS_PRESENCE: np.isin(np.arange(len(model.label_names)), label_indices).astype(np.float32)}


# Each factory takes the network class of its family.
_SETUP_FACTORIES: dict[families.ModelFamily, Callable[..., TrainingSetup[Any]]] = {
    families.CAUSAL: _create_causal_setup,
    families.LSTM: _create_lstm_setup,
    families.WINDOWED: _create_windowed_setup,
}
