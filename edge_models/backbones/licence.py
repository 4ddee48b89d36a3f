"""Reading a checkpoint's licence, and the warning about one that forbids commercial use."""

import functools
import logging
import re
from pathlib import Path

import yaml
from huggingface_hub import RepoCard

from edge_models.backbones.checkpoint import CONFIG_FILENAME, MODEL_CARD_FILENAME, read_json
from edge_models.errors import ModelError
from edge_models.schema import BackboneInfo

_NONCOMMERCIAL_PATTERN = re.compile(r"\bnc\b|non-?commercial|research", re.IGNORECASE)
_EMPTY_MODEL_CARD = "---\n{}\n---\n"

log = logging.getLogger(__name__)


def read_licence(directory: Path) -> str:
    """Return the licence from the model card in `directory`, or else from the config, or an empty string.

    Raises:
        ModelError: The model card's header or the config is damaged.
    """
    path = directory / MODEL_CARD_FILENAME
    try:
        text = path.read_text("utf-8-sig") if path.exists() else _EMPTY_MODEL_CARD
        normalized_text = "".join(f"{line.rstrip()}\n" for line in text.splitlines())
        card = RepoCard(normalized_text).data.to_dict()
    except (ValueError, yaml.YAMLError) as error:
        raise ModelError(
            f"The header of {path}, which names the licence, is damaged.", hint="Fix its YAML."
        ) from error
    licence = (
        card.get("license_name")
        or card.get("license")
        or read_json(directory / CONFIG_FILENAME).get("licence")
    )
    return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence or "")


def is_noncommercial(licence: str) -> bool:
    """Return whether the name `licence` indicates non-commercial or research-only terms."""
    return bool(_NONCOMMERCIAL_PATTERN.search(licence))


@functools.cache
def warn_if_noncommercial(backbone: BackboneInfo) -> None:
    """Log a warning, once in a process, if the licence of `backbone` is non-commercial or research-only."""
    if is_noncommercial(backbone.licence):
        log.warning(
            "The backbone %s is licensed %s, which does not allow commercial use of it or of a model made "
            "from it. For a plant, use X-CLIP or DINOv2.",
            backbone.source,
            backbone.licence,
        )
