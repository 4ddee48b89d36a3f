"""A model version: a manifest, and the tensors that are not read from the backbone."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.numpy

from edge_models.artifact_io import ArtifactFormat, report_corruption
from edge_models.errors import ModelError
from edge_models.families import ModelFamily
from edge_models.heads import Head, find_idle_index
from edge_models.schema import FORMAT_VERSION, IDLE, Manifest, Tensors
from edge_models.tensor_names import (
    HEAD_BIAS,
    HEAD_CROP_FRACTION,
    HEAD_FUSION_WEIGHTS,
    HEAD_MEAN_SQUARE,
    HEAD_WEIGHT,
    is_head_tensor,
    is_lstm_tensor,
)

MANIFEST_FILENAME = "manifest.json"
_MODEL_FORMAT = ArtifactFormat(Manifest, MANIFEST_FILENAME, FORMAT_VERSION)


@dataclass(frozen=True)
class Model:
    """One version of an action recognizer, as NumPy arrays. It holds no frozen backbone weights."""

    manifest: Manifest
    tensors: Tensors

    @property
    def family(self) -> ModelFamily:
        """The model family of the manifest."""
        return self.manifest.family

    @property
    def label_names(self) -> list[str]:
        """The action names, in the order of the head's scores."""
        return [action.name for action in self.manifest.labels]

    @cached_property
    def idle_label(self) -> str:
        """The name of the action whose id or name is `idle`, or `idle` if there is none."""
        idle_index = find_idle_index(self.manifest.labels)
        return IDLE if idle_index is None else self.label_names[idle_index]

    @cached_property
    def adapter_tensors(self) -> Tensors:
        """Every tensor outside the head: adapters, and any prompts and fine-tuned backbone tensors."""
        return {name: array for name, array in self.tensors.items() if not is_head_tensor(name)}

    @cached_property
    def adapter_sha256(self) -> str:
        """The hash of `adapter_tensors`. Compatible models with equal hashes compute equal descriptors."""
        return hashlib.sha256(safetensors.numpy.save(self.adapter_tensors)).hexdigest()

    @property
    def linear_head_tensors(self) -> Tensors:
        """The weight and bias of the head's linear layer.

        With a closed-form head these are the zero-shot tensors, which are the same in every version.
        """
        return {name: self.tensors[name] for name in (HEAD_WEIGHT, HEAD_BIAS)}

    @property
    def lstm_tensors(self) -> Tensors:
        """The tensors of the head's LSTM layers, if it has any."""
        return {name: array for name, array in self.tensors.items() if is_lstm_tensor(name)}

    @property
    def descriptor_dim(self) -> int:
        """The length of the descriptors that the head takes."""
        return self._head_class.get_descriptor_dim(self.tensors)

    @cached_property
    def head(self) -> Head:
        """The head that scores this model's descriptors."""
        return self._head_class.from_tensors(self.tensors, self.manifest)

    @property
    def is_trained(self) -> bool:
        """Whether the head has been fitted to clips, in closed form or by gradient descent."""
        return HEAD_FUSION_WEIGHTS in self.tensors or bool(np.any(self.tensors.get(HEAD_MEAN_SQUARE, 0)))

    @property
    def crop_fraction(self) -> float:
        """The fraction of the training clips that were crops of a person, and not whole frames."""
        return float(np.sum(self.tensors.get(HEAD_CROP_FRACTION, 0)))

    @property
    def is_blank(self) -> bool:
        """Whether the model is untrained and has no zero-shot head, so that every label scores the same."""
        return not self.is_trained and not self.tensors[HEAD_WEIGHT].any()

    @property
    def _head_class(self) -> type[Head]:
        head_class: type[Head] = self.family.import_head_class()
        return head_class

    def get_linear_head_shapes(self, descriptor_dim: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes that `linear_head_tensors` must have for descriptors of `descriptor_dim`."""
        label_count = len(self.manifest.labels)
        input_dim = self._head_class.get_linear_input_dim(self.manifest.architecture, descriptor_dim)
        return {HEAD_WEIGHT: (label_count, input_dim), HEAD_BIAS: (label_count,)}

    def validate_head(self) -> None:
        """Check that the head gives each label a finite score.

        Raises:
            ValueError: It does not. The message is a clause for the caller to put in a sentence.
        """
        try:
            scores = self.head.compute_scores(np.zeros((1, self.descriptor_dim), np.float32))
        except (KeyError, IndexError, ValueError) as error:
            raise ValueError("its head lacks a tensor, or has one of the wrong shape") from error
        if scores.shape != (1, len(self.label_names)) or not np.isfinite(scores).all():
            raise ValueError("its head does not give each label a score")

    def save(self, directory: Path) -> None:
        """Write the model atomically to `directory`, which must not exist yet."""
        _MODEL_FORMAT.save(directory, self.manifest, self.tensors)

    @classmethod
    def load(cls, directory: Path) -> "Model":
        """Read a model from `directory`, which may be a link such as a cell's `models/current`.

        Raises:
            ModelError: `directory` holds no model, a corrupted one, or one of a newer format.
        """
        if not (directory / MANIFEST_FILENAME).is_file():
            raise ModelError(
                f"{directory} is not a model: it has no {MANIFEST_FILENAME}.",
                hint="Give a cell's models/current, or DIR/model from `cefhri simulate --out DIR`.",
            )
        model = cls(*_MODEL_FORMAT.load(directory))
        with report_corruption(directory):
            model.validate_head()
        return model
