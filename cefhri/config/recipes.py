"""The presets that `night.recipe` selects. Each pairs a model architecture with its training settings."""

from typing import Any, NamedTuple

from edge_models.schema import Architecture
from edge_models.tensor_names import ADAPTER_PREFIX, BACKBONE_PREFIX, HEAD_BIAS, HEAD_WEIGHT, LSTM_PREFIX
from fl_coordinator.protocol.messages import LocalTrainingConfig
from fl_coordinator.strategies.recipe import Recipe

MAX_ROUNDS = 500
MAX_EPOCHS = 100
DISTILLATION_EPOCHS = 20
"""The default number of epochs for distilling a backbone."""

_CAUSAL_SAMPLE_RATE_HZ = 5.0
# The paper samples 8 frames with a stride of 4 from video at 30 frames per second.
_PAPER_SAMPLE_RATE_HZ = 7.5


class RecipePreset(NamedTuple):
    """The training settings, architecture and frame rate that a recipe name stands for."""

    recipe: Recipe
    architecture: Architecture
    sample_rate_hz: float


def _create_causal_preset(round_count: int) -> RecipePreset:
    """Create a preset for the causal model: a closed-form head and up to `round_count` adapter rounds."""
    training = LocalTrainingConfig(trainable_patterns=(f"{ADAPTER_PREFIX}*",))
    return RecipePreset(Recipe(training, round_count), Architecture(), _CAUSAL_SAMPLE_RATE_HZ)


def _create_windowed_preset(adapter_blocks: int | None = 0, **architecture_fields: Any) -> RecipePreset:
    """Create a preset for a windowed model with the CEFHRI paper's hyperparameters."""
    training = LocalTrainingConfig(
        trainable_patterns=("*",), head_mode="trained", epochs=8, batch_size=8, learning_rate=1e-3
    )
    architecture = Architecture(causal=False, adapter_blocks=adapter_blocks, **architecture_fields)
    return RecipePreset(Recipe(training, round_count=40), architecture, _PAPER_SAMPLE_RATE_HZ)


def _create_windowed_adapter_preset(**architecture_fields: Any) -> RecipePreset:
    """Create a windowed preset that trains an adapter in every block, and the backbone's final norm."""
    return _create_windowed_preset(
        adapter_blocks=None, tuned=(f"{BACKBONE_PREFIX}norm.*",), **architecture_fields
    )


def _create_lstm_preset() -> RecipePreset:
    """Create the preset for an LSTM head on a frozen backbone.

    The layer sizes, rounds, epochs and batch size are the active-learning paper's. It gives no learning rate.
    """
    training = LocalTrainingConfig(
        trainable_patterns=(f"{LSTM_PREFIX}*", HEAD_WEIGHT, HEAD_BIAS),
        head_mode="trained",
        epochs=50,
        batch_size=32,
        learning_rate=0.1,
    )
    architecture = Architecture(adapter_blocks=0, lstm=(100, 20))
    return RecipePreset(Recipe(training, round_count=50), architecture, _CAUSAL_SAMPLE_RATE_HZ)


RECIPES = {
    "default": _create_causal_preset(round_count=6),
    "head": _create_causal_preset(round_count=0),
    "paper": _create_windowed_adapter_preset(),
    "adaptformer": _create_windowed_adapter_preset(adapter="adaptformer"),
    "sequential": _create_windowed_adapter_preset(adapter="sequential", adapter_scale=1),
    "full": _create_windowed_preset(tuned=(f"{BACKBONE_PREFIX}*",)),
    "scratch": _create_windowed_preset(tuned=(f"{BACKBONE_PREFIX}*",), pretrained=False),
    "linear": _create_windowed_preset(),
    "bias": _create_windowed_preset(tuned=(f"{BACKBONE_PREFIX}*.bias",)),
    "prompt": _create_windowed_preset(prompts=8),
    "lstm": _create_lstm_preset(),
}
