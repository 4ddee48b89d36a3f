"""A captioning or question answering model on disk: a directory with card.json and all its weights."""

from pathlib import Path

import torch

from cefhri.grounding.nn.network import GroundingNetwork
from cefhri.grounding.schema import FORMAT_VERSION, GroundingManifest, GroundingTask
from edge_models.artifact_io import ArtifactFormat, report_corruption
from edge_models.backbones.licence import warn_if_noncommercial
from edge_models.errors import ModelError

CARD_FILENAME = "card.json"
_FORMAT = ArtifactFormat(
    metadata_type=GroundingManifest,
    metadata_filename=CARD_FILENAME,
    format_version=FORMAT_VERSION,
    json_indent=1,
)


def save_network(network: GroundingNetwork, directory: Path) -> None:
    """Write `network` atomically to `directory`, which must not exist yet."""
    _FORMAT.save(directory, network.card, network.get_parameter_arrays(network.state_dict()))


def load_network(directory: Path, task: GroundingTask, device: torch.device) -> GroundingNetwork:
    """Load the model for `task` that is in `directory` or in one of its subdirectories.

    Raises:
        ModelError: There is not exactly one such model, or it is corrupted or of a newer format.
    """
    model_directory, card = _find_model(directory, task)
    network = GroundingNetwork(card)
    tensors = _FORMAT.load_tensors(model_directory)
    with report_corruption(model_directory):
        network.set_parameters({name: tensors[name] for name in network.state_dict()})
    warn_if_noncommercial(card.backbone_manifest.backbone)
    return network.to(device)


def _find_model(directory: Path, task: GroundingTask) -> tuple[Path, GroundingManifest]:
    """Return the directory and card of the only model for `task` in `directory` or its visible children."""
    card_paths = [directory / CARD_FILENAME, *sorted(directory.glob(f"[!.]*/{CARD_FILENAME}"))]
    cards = {path.parent: _FORMAT.load_metadata(path.parent) for path in card_paths if path.is_file()}
    matches = [model_directory for model_directory, card in cards.items() if card.task == task]
    if not matches:
        raise ModelError(
            f"{directory} holds no model for {task}.", hint="Make one with `cefhri grounding train`."
        )
    if len(matches) > 1:
        raise ModelError(
            f"{directory} holds several models for {task}.", hint=f"Give one: {', '.join(map(str, matches))}."
        )
    return matches[0], cards[matches[0]]
