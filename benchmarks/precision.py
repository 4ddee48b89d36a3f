"""Count the clips for which each reduced precision predicts the same label as float32. Prints a line of JSON.

int8 is the graph that a CPU serves. fp16 is the network as it is exported for a GPU, run by PyTorch, since
ONNX Runtime's CPU provider would widen it to float32. As on a GPU, its linear layers accumulate in float32.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from cefhri.config.cell import CellConfig
from cefhri.recognition.recognizer import CameraInput, Recognizer
from edge_models.datasets import create_actions, load_labelled_directory
from edge_models.evaluation.clips import predict_clip_class
from edge_models.export.build_cache import load_or_build_base_model
from edge_models.export.onnx_export import convert_precision
from edge_models.inference.scene_recognizer import SceneInput
from edge_models.model_artifact import Model
from edge_models.nn.causal import CausalNetwork
from edge_models.schema import Array, ModelSpec, Precision, find_action, get_first_scored_index
from edge_models.video.motion import estimate_clip_motion
from edge_models.video.reader import load_clip


class ClipScorer(Protocol):
    """A model in one precision."""

    def compute_scores(self, frames: Array) -> Array:
        """Return the scores [time, labels] at each of a clip's uint8 RGB `frames` [time, size, size, 3]."""


class RecognizerScorer:
    """The product's recognizer on the CPU, with no frame skipped as static."""

    def __init__(self, model: Model, precision: Precision) -> None:
        cell_config = CellConfig(device="cpu", precision=precision, skip_still=False, framing="frame")
        self._recognizer = Recognizer(model, cell_config)

    def compute_scores(self, frames: Array) -> Array:
        """Run `frames` as a new stream, and return the scores at each, [time, labels]."""
        self._recognizer.reset()
        predictions = [
            self._recognizer.predict_batch({0: CameraInput(SceneInput(frame))})[0] for frame in frames
        ]
        return np.array([list(prediction.scores.values()) for prediction in predictions])


class EmulatedFp16Scorer:
    """The causal network in PyTorch on the CPU, with the rounding of a GPU's float16 graph.

    Attributes:
        max_activation: The largest magnitude in any backbone layer's input or output so far. The largest
            finite float16 is 65,504.
    """

    def __init__(self, model: Model) -> None:
        self.max_activation = 0.0
        self._model = model
        self._network = CausalNetwork(model.manifest)
        self._network.set_parameters(model.adapter_tensors)
        convert_precision(self._network, model, "fp16")
        for layer in self._network.tower.modules():
            if isinstance(layer, nn.Linear) and layer.weight.dtype == torch.float16:
                _enable_fp32_accumulation(layer)
            layer.register_forward_hook(self._update_max_activation)

    def compute_scores(self, frames: Array) -> Array:
        """Run `frames` as one clip, and return the scores at each, [time, labels]."""
        motion = estimate_clip_motion(frames, self._model.manifest.preprocessing.grid)
        network = self._network
        descriptors = network.compute_descriptors(network.to_batch(frames), network.to_batch(motion))
        return self._model.head.compute_scores(descriptors[0].numpy())

    def _update_max_activation(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """Include a layer's first input and its output in `max_activation`. This is a forward hook."""
        magnitudes = [self.max_activation, inputs[0].abs().max().item(), output.abs().max().item()]
        # Unlike the built-in max, NumPy's propagates NaN.
        self.max_activation = float(np.max(magnitudes))


def main() -> None:
    """Compare the precisions on each dataset, and print the results."""
    arguments = _parse_arguments()
    if arguments.model:
        model = Model.load(arguments.model)
    else:
        actions = create_actions(video.label for video in load_labelled_directory(arguments.data[0]))
        model = load_or_build_base_model(ModelSpec(actions=actions))
    scorers: dict[str, ClipScorer] = {
        "fp32": RecognizerScorer(model, "fp32"),
        "int8": RecognizerScorer(model, "int8"),
    }
    fp16_scorer = EmulatedFp16Scorer(model) if arguments.fp16 else None
    if fp16_scorer is not None:
        scorers["fp16"] = fp16_scorer
    results: dict[str, Any] = {
        str(dataset_directory): compare_precisions(model, scorers, dataset_directory)
        for dataset_directory in arguments.data
    }
    if fp16_scorer is not None:
        results["fp16_largest"] = fp16_scorer.max_activation
    print(json.dumps(results))


def compare_precisions(
    model: Model, scorers: Mapping[str, ClipScorer], dataset_directory: Path
) -> dict[str, Any]:
    """Count the clips that each precision classifies correctly, and those where it agrees with fp32."""
    actions = model.manifest.labels
    true_classes = []
    predicted_classes: dict[str, list[int]] = {precision: [] for precision in scorers}
    for video in load_labelled_directory(dataset_directory):
        frames = load_clip(video.path, model.manifest.preprocessing)
        first_scored_frame = get_first_scored_index(len(frames))
        true_classes.append(actions.index(find_action(actions, video.label)))
        for precision, scorer in scorers.items():
            scores = scorer.compute_scores(frames)[first_scored_frame:]
            predicted_classes[precision].append(predict_clip_class(scores))
    return {
        "clips": len(true_classes),
        "correct": _count_matches(predicted_classes, true_classes),
        "as_fp32": _count_matches(predicted_classes, predicted_classes["fp32"]),
    }


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="a dataset with one directory for each action")
    parser.add_argument(
        "--model", type=Path, help="a model directory (default: zero-shot, with the first dataset's actions)"
    )
    parser.add_argument("--fp16", action="store_true", help="also compare emulated fp16")
    return parser.parse_args()


def _count_matches(predicted_classes: Mapping[str, list[int]], expected_classes: list[int]) -> dict[str, int]:
    """Count, for each precision, the clips whose predicted class is the expected one."""
    return {
        precision: int(np.equal(classes, expected_classes).sum())
        for precision, classes in predicted_classes.items()
    }


def _enable_fp32_accumulation(layer: nn.Linear) -> None:
    """Make a float16 `layer` compute in float32 with its rounded weights, and round its output to float16."""
    layer.float()
    layer.register_forward_pre_hook(lambda _layer, inputs: inputs[0].float())
    layer.register_forward_hook(lambda _layer, _inputs, output: output.half())


if __name__ == "__main__":
    main()
